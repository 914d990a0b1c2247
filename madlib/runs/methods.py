"""A method as one run decodes with it: whether it is replayed, and under what key its generated answers are kept."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from madlib.benchmarks.question import evidence_row
from madlib.decoding.evidence import Evidence
from madlib.decoding.method import Method
from madlib.methods import LinearMethod, MethodLike, as_method
from madlib.methods.gated import GatedMethod
from madlib.runs.digests import digest
from madlib.runs.versions import version


class AnswerKey(NamedTuple):
    key: str  # the question's
    method: str
    gamma: float | None
    version: str | None  # None for a built-in method that is given by name


class RunMethod:
    def __init__(self, method: MethodLike, gamma: float | None, settings: Mapping[str, Any]) -> None:
        self.is_built_in = isinstance(method, str)
        alpha = settings["alphas"].get(method) if isinstance(method, str) else None
        self.method = as_method(method, gamma=gamma, alpha=alpha, plausibility=settings["plausibility"])
        self.name, self.gamma = self.method.name, self.method.gamma
        # Gamma is a part of the key in its own right, however it was given.
        self.version = version(method.with_options(gamma=1.0)) if isinstance(method, Method) else None

        if getattr(self.method, "distortion", "") is None:
            self.method = self.method.with_options(distortion=settings["distortion"])

        self.replayed: LinearMethod | None = None  # the method, if its one-token answers come from the stored logits
        self.rule: LinearMethod | None = None  # the method, if it is a function of the user's
        self.gated: GatedMethod | None = None  # the method, if those behind a shut gate do
        fits_the_logits = getattr(self.method, "distortion", "") == settings["distortion"] and not settings["sampling"]
        if isinstance(self.method, LinearMethod):
            if fits_the_logits and self.method.replayable:
                self.replayed = self.method
            if not isinstance(method, str | Method):
                self.rule = self.method
        elif isinstance(self.method, GatedMethod) and fits_the_logits and not self.method.plausibility:
            self.gated = self.method

    def generates(self, max_tokens: Any) -> Any:
        """Whether an answer of this length, or each of an array, must be generated."""
        return (max_tokens > 1) | (self.replayed is None)

    def is_shut(self, max_tokens: int, evidence: Evidence | None) -> bool:
        """Whether a shut gate lets this answer be replayed after all, as plain decoding's."""
        return bool(self.gated and evidence and max_tokens == 1 and not self.gated.gate(evidence))

    def answer_key(self, question_key: str, coefficients: Sequence[float] = ()) -> AnswerKey:
        """A rule's answer depends only on its coefficients, so they are its version for that question."""
        answer_version = digest(*coefficients) if self.rule else self.version
        return AnswerKey(question_key, self.name, self.gamma, answer_version)

    def row_answer_key(self, question: Mapping[str, Any]) -> AnswerKey:
        """The key of an answer for which a Method read the evidence, and so perhaps the question's row."""
        return AnswerKey(question["key"], self.name, self.gamma, f"{self.version}-{digest(evidence_row(question))}")
