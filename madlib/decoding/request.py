"""One question about one clip: all that a method can compute with."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from madlib.adapters.adapter import Adapter, PreparedClip
from madlib.adapters.branch import Branch
from madlib.adapters.prompt import BranchPrompt
from madlib.common.errors import InputError
from madlib.decoding.evidence import Evidence, evidence_columns, make_evidence
from madlib.decoding.logits import Logits
from madlib.decoding.together import forward
from madlib.distortion import BRANCHES
from madlib.extraction import QUERIES, Weights, assessment_prompt, modality_weights
from madlib.options import History

NOT_FINITE = "The model's logits are not finite. Load it as bfloat16 or float32, and check its weights."

WordLogits = dict[tuple[str, str, str], list[float]]  # by branch, question and query


class Request:
    """One question about one clip, as a method is given it. Nothing is computed until it is asked for, and only once.

    It has the `question`, what the model was `given` of the clip, and the model's `tokenizer` and `model_type`. Below,
    `tokens` is the answer so far, and logits are float32 tensors on the model's device.
    """

    def __init__(
        self,
        adapter: Adapter,
        clip: PreparedClip,
        question: str,
        history: History = (),
        query: str = QUERIES[0],
        choices: Sequence[str] = (),
        row: Mapping[str, Any] | None = None,
        text_only: WordLogits | None = None,
    ) -> None:
        self.adapter, self.tokenizer = adapter, adapter.tokenizer
        self.model_type = adapter.model_type
        self.question = question
        self.choices = tuple(choices)
        self.clip, self.given = clip, clip.given
        self.missing_modality = adapter.missing_modality
        self.evidence_reads = 0  # a run must know whether an answer may depend on its question's row
        self._history, self._query = history, query
        self._row = row or {"prompt": question}
        self._plain_branches: dict[BranchPrompt, Branch] = {}
        self._first_logits: dict[BranchPrompt, Tensor] = {}
        self._word_logits: WordLogits = {}
        self._text_only = {} if text_only is None else text_only  # the same for every clip, so a run shares it
        self._columns: dict[tuple[str, ...], dict[str, Any]] = {}

    @property
    def weights(self) -> Weights:
        """Eq. 6: the model's self-assessment, given both streams."""
        return modality_weights(self.modality_logits("av", [self._query])[0], self.missing_modality)

    @property
    def text_weights(self) -> Weights:
        """Eq. 6, given neither stream."""
        return modality_weights(self.modality_logits("t", [self._query])[0], self.missing_modality)

    @property
    def layer_count(self) -> int:
        """How many layers the decoder has."""
        return self.adapter.layer_count

    @property
    def kv_layer_count(self) -> int:
        """How many make keys and values of their own. After those, a position's state reaches no other position."""
        return self.adapter.decoder.kv_layer_count

    def evidence(self, distortion: str = "removal", branches: Collection[str] = BRANCHES) -> Evidence:
        """What a rule is given. With fewer `branches`, the others are not run for it, and may be absent from it."""
        self.evidence_reads += 1
        has_all = set(branches) == set(BRANCHES) or (distortion, *BRANCHES) in self._columns
        ordered = BRANCHES if has_all else sorted(set(branches))
        columns = self.stored_evidence(distortion, ordered)
        return make_evidence(columns, self.choices, self.text_weights, self._row, ordered)

    def plain_logits(self, tokens: Sequence[int]) -> Iterator[Logits]:
        """Plain decoding, as `Method.logits` yields it."""
        while True:
            logits = self.branch_logits(tokens, ["av"])
            yield Logits(logits["av"], logits)

    def branch_logits(
        self, tokens: Sequence[int] = (), branches: Collection[str] = BRANCHES, distortion: str = "removal"
    ) -> dict[str, Tensor]:
        """The next token's logits in these branches, [vocab] each, from one packed forward."""
        wanted = {self.clip.prompt(branch, distortion) for branch in branches}
        # Without audio, av and v are one prompt, so either gives both.
        prompts = {name: prompt for name in BRANCHES if (prompt := self.clip.prompt(name, distortion)) in wanted}
        known = {} if tokens else self._first_logits
        if lacking := [prompt for prompt in dict.fromkeys(prompts.values()) if prompt not in known]:
            for prompt in set(lacking) - self._plain_branches.keys():
                self._plain_branches[prompt] = self._branch(prompt, self.question)
            logits = self.forward([self._plain_branches[prompt] for prompt in lacking], tokens)
            known.update(zip(lacking, logits, strict=True))
        # The first token's are kept, and the caller may edit them.
        return {name: known[prompt] if tokens else known[prompt].clone() for name, prompt in prompts.items()}

    def branch(
        self, name: str, distortion: str = "removal", question: str | None = None, **hooks: Callable[..., Any]
    ) -> Branch:
        """A new sequence on the KV cache of `av`, `v`, `a` or `t`, with hooks or another question. See `Branch`."""
        return self._branch(self.clip.prompt(name, distortion), question or self.question, **hooks)

    def last_position(self, name: str, distortion: str = "removal", **hooks: Callable[..., Any]) -> Branch:
        """As `branch`, with hooks that get only the last position.

        If `branch_logits` or the evidence has run the question, as in a recording, only that position runs again.
        """
        branch = self.branch(name, distortion, None, **hooks)
        branch.only_last = True
        return branch

    def forward(self, branches: Sequence[Branch], tokens: Sequence[int] = ()) -> Tensor:
        """The next token's logits, [branch, vocab], from one packed forward over the tokens that each has not run.

        In each layer, the branches' hooks are called in the order of the list.
        """
        are_branches = isinstance(branches, Sequence) and all(isinstance(each, Branch) for each in branches)
        if not are_branches or not branches or len(set(branches)) < len(branches):
            raise InputError("forward takes a list of what request.branch returns, with each in it once.")
        return forward(self.adapter.decoder, branches, tokens)

    def uncached_forward(self, branch: Branch, tokens: Sequence[int] = (), start: int = 0) -> Tensor:
        """The next token's logits, [vocab], from a whole pass, so that hooks reach the media's positions too.

        If the hooks change nothing before the position `start`, those rows may be taken from the KV cache.
        """
        return self.adapter.decoder.uncached_forward(branch, tokens, start)

    def output_head(self, states: Tensor, norm: bool = False) -> Tensor:
        """Any layer's states, [..., width], as logits. `norm` adds the final norm, and any soft-capping."""
        return self.adapter.output_head(states, norm)

    def modality_logits(self, branch: str, queries: Sequence[str]) -> list[list[float]]:
        """The logits that Eq. 6 takes, for each wording of the query."""
        known = self._text_only if branch == "t" else self._word_logits
        if lacking := [query for query in queries if (branch, self.question, query) not in known]:
            asked = [self.branch(branch, question=assessment_prompt(self.question, query)) for query in lacking]
            word_logits = self.forward(asked)[:, self.adapter.modality_tokens].tolist()
            if not all(math.isfinite(logit) for logits in word_logits for logit in logits):
                raise InputError(NOT_FINITE)
            known.update(zip([(branch, self.question, query) for query in lacking], word_logits, strict=True))
        return [known[branch, self.question, query] for query in queries]

    def for_another_answer(self) -> "Request":
        """A request that shares all that this one computes, and can be answered at the same time."""
        twin = copy(self)
        twin._plain_branches = {}
        return twin

    def first_logits(self, distortion: str, branches: Sequence[str] = BRANCHES) -> np.ndarray:
        """The first token's logits as an array, [branch, vocab]."""
        by_branch = self.branch_logits((), branches, distortion)
        logits = torch.stack([by_branch[branch] for branch in branches]).cpu().numpy()
        if not np.isfinite(logits).all():
            raise InputError(NOT_FINITE)
        return logits

    def stored_evidence(self, distortion: str, branches: Sequence[str] = BRANCHES) -> dict[str, Any]:
        """The evidence as the columns that a run stores."""
        if (key := (distortion, *branches)) not in self._columns:
            columns = evidence_columns(self.first_logits(distortion, branches), self.choice_tokens)
            texts = self.adapter.token_texts(columns["top_tokens"])
            self._columns[key] = columns | {"top_texts": texts, "streams": self.given.streams}
        return self._columns[key]

    @property
    def choice_tokens(self) -> list[list[int]]:
        """The one-token spellings of each of the `choices`."""
        return [self.adapter.choice_tokens(choice) for choice in self.choices]

    def _branch(self, prompt: BranchPrompt, question: str, **hooks: Callable[..., Any]) -> Branch:
        return Branch(prompt, prompt.question_tokens(question, self._history), **hooks)
