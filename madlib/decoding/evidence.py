"""What a rule may know at the first token. Live decoding and replay build it from the same stored columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np

from madlib.distortion import BRANCHES
from madlib.extraction import Weights

TOP_TOKENS = 20


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a rule with a third parameter is given. It describes the first token, and is read-only.

    - `choices`: `("yes", "no")`, the options' letters, or `()`.
    - `choice_logits[branch]`: for each choice, the logsumexp over its one-token spellings.
    - `entropy[branch]`: in nats, over the whole vocabulary.
    - `tokens`, `texts`: the union of the four branches' 20 likeliest tokens, by ascending id.
    - `probabilities[branch]`: of each of those tokens, then of all the rest as one.
    - `text_weights`: the `Weights` from self-assessment with neither stream.
    - `streams`: those of `"video"` and `"audio"` that the model was given.
    - `question`: a dict with the `prompt` and, in a run, the `id`, the `group` and the filled cells of its row.
      Those of a table's file are text. The answer is left out, and so is any column that is called target or has
      answer, label, truth, correct, gold, solution or expected in its name. A copy under another name is not.
    """

    choices: tuple[str, ...]
    choice_logits: Mapping[str, np.ndarray]
    entropy: Mapping[str, float]
    tokens: np.ndarray = field(repr=False)
    texts: tuple[str, ...] = field(repr=False)
    probabilities: Mapping[str, np.ndarray] = field(repr=False)
    text_weights: Weights
    streams: tuple[str, ...]
    question: dict[str, Any]

    def answer_logits(self, branch: str) -> np.ndarray:
        """The branch's `choice_logits`. With fewer than two choices, the log-probabilities of `tokens` stand in."""
        if len(self.choices) > 1:
            return self.choice_logits[branch]
        with np.errstate(divide="ignore"):
            return np.log(self.probabilities[branch][:-1])


def evidence_columns(logits: np.ndarray, choice_tokens: Sequence[list[int]]) -> dict[str, Any]:
    """From the first token's logits, [branch, vocab]. They are float32, as a run stores them."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    odds = np.exp(shifted)
    total = odds.sum(axis=1, dtype=np.float64)
    entropy = np.log(total) - (odds * shifted).sum(axis=1, dtype=np.float64) / total

    tokens = np.unique(np.argpartition(logits, -TOP_TOKENS, axis=1)[:, -TOP_TOKENS:])
    top = odds[:, tokens]
    odds[:, tokens] = 0
    probabilities = np.column_stack([top, odds.sum(axis=1, dtype=np.float64)]) / total[:, None]
    return {
        "choice_logits": choice_logits(logits, choice_tokens),
        "entropy": entropy.astype(np.float32),
        "top_tokens": tokens.tolist(),
        "top_probabilities": list(probabilities.astype(np.float32)),
    }


def choice_logits(logits: Any, choice_tokens: Sequence[list[int]]) -> list[Any]:
    """[..., vocab] gives [choice, ...]: the logsumexp over each choice's spellings."""
    return [np.logaddexp.reduce(logits[..., tokens], axis=-1).tolist() for tokens in choice_tokens]


def make_evidence(
    columns: Mapping[str, Any],
    choices: Sequence[str],
    text_weights: Weights,
    question: Mapping[str, Any],
    branches: Sequence[str] = BRANCHES,
) -> Evidence:
    """`columns` has those of `evidence_columns`, with `top_texts` and `streams`."""

    def by_branch(values: Any) -> Mapping[str, Any]:
        return MappingProxyType(dict(zip(branches, values, strict=True)))

    by_choice = _read_only(list(columns["choice_logits"]), float).reshape(-1, len(branches))
    return Evidence(
        choices=tuple(choices),
        choice_logits=by_branch(by_choice.T),
        entropy=by_branch(columns["entropy"].tolist()),
        tokens=_read_only(columns["top_tokens"], int),
        texts=tuple(columns["top_texts"]),
        probabilities=by_branch(_read_only(list(columns["top_probabilities"]), float)),
        text_weights=text_weights,
        streams=tuple(columns["streams"]),
        question=dict(question),
    )


def _read_only(values: Any, dtype: type) -> np.ndarray:
    """A run gives the same evidence to every rule, so none may change it."""
    array: np.ndarray = np.array(values, dtype)
    array.flags.writeable = False
    return array
