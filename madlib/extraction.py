"""Modality weights from self-assessment (Eq. 6): the model says which modality a question needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# The paper's modality query, then the four wordings of its robustness check. Each is followed by ": ".
QUERIES = (
    "To answer this question, which modality is needed (audio, video, or both)",
    "Identify which modality is required to answer the question (audio, video, or both)",
    "Given this question, select the necessary modality for reasoning (audio, video, or both)",
    "Which modality does this question require (audio, video, or both)",
    "State the modality relevant for answering this question (audio, video, both)",
)
MODALITY_WORDS = ("both", "video", "audio")  # in the order of Weights


class Weights(NamedTuple):
    """How much a question needs both streams, the video and the audio."""

    av: float
    v: float
    a: float

    @property
    def winner(self) -> str:
        """The branch with the largest weight; the earlier one in a tie."""
        return self._fields[self.one_hot.index(True)]

    @property
    def one_hot(self) -> "Weights":
        """1 for the winner and 0 for the others. Like every built-in rule, it also works on arrays of weights."""
        av, v, a = self
        return Weights((av >= v) & (av >= a), (v > av) & (v >= a), (a > av) & (a > v))


def assessment_prompt(question: str, query: str = QUERIES[0]) -> str:
    """The user text that the model is given beside both streams."""
    return f"Question: {question}\n{query}: "


def modality_weights(word_logits: Sequence[float], missing_modality: str | None = None) -> Weights:
    """Eq. 6: the softmax of the next-token logits of MODALITY_WORDS.

    A model with no encoder for "audio" or for "video" may still ask for it. That weight would add the language prior
    instead of removing it, so its word is left out.
    """
    named = zip(MODALITY_WORDS, word_logits, strict=True)
    logits = [-math.inf if word == missing_modality else logit for word, logit in named]
    odds = [math.exp(logit - max(logits)) for logit in logits]
    return Weights(*(value / sum(odds) for value in odds))
