"""Methods that are a weighted sum of the four branches' logits, as Eq. 9 is."""

import inspect
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from madlib.common.errors import InputError
from madlib.decoding.logits import Logits
from madlib.decoding.method import Method
from madlib.distortion import BRANCHES
from madlib.extraction import Weights
from madlib.fusion import GAMMA, Coefficients, Rule, fuse

if TYPE_CHECKING:
    from madlib.decoding.evidence import Evidence
    from madlib.decoding.request import Request


class LinearMethod(Method):
    """A method whose `rule` chooses four coefficients, which hold for the whole answer. A run can replay it.

    A function that is given as a method becomes one of these. For a rule with options, subclass it and define
    `rule(self, weights, gamma)` or `rule(self, weights, gamma, evidence)`. It has two more options:

    - `distortion`: how a branch lacks a stream: `"removal"`, `"noise"` or `"masking"`. None is removal, or the run's.
    - `every_branch`: also run the branches whose coefficient is 0.
    """

    rule: Rule
    gamma: float | None = GAMMA
    distortion: str | None = None
    every_branch = False
    takes_arrays = False  # whether the rule also works on arrays of weights, so that replay calls it only once

    @classmethod
    def of(cls, rule: Rule, **options: Any) -> "LinearMethod":
        """The method of this function."""
        method = cls()
        vars(method).update({"rule": rule, "name": _rule_name(rule)} | options)
        if (third := _evidence_parameter(rule)) and third.kind is third.KEYWORD_ONLY:
            method.rule = lambda weights, gamma, evidence: rule(weights, gamma, **{third.name: evidence})
        return method

    @property
    def replayable(self) -> bool:
        return not self.plausibility

    @property
    def needs_evidence(self) -> bool:
        """Whether the rule has a third parameter with no default."""
        return _evidence_parameter(self.rule) is not None

    def coefficients(self, weights: Weights, evidence: "Evidence | None" = None) -> Coefficients:
        """Apply the rule, and check what it returns."""
        result = self.rule(weights, self.gamma) if evidence is None else self.rule(weights, self.gamma, evidence)
        try:
            named = result if isinstance(result, Mapping) else dict(zip(BRANCHES, result, strict=True))
            coefficients = Coefficients(**{branch: float(scale) or 0.0 for branch, scale in named.items()})  # no -0.0
        except (TypeError, ValueError):
            raise InputError(f"A rule must return a number for each of av, v, a and t, not {result!r}.") from None
        if not any(coefficients) or not all(map(math.isfinite, coefficients)):
            raise InputError(f"A rule's coefficients must be finite and not all zero; got {coefficients}.")
        return coefficients

    def coefficients_for(self, request: "Request") -> Coefficients:
        evidence = request.evidence(self.distortion or "removal") if self.needs_evidence else None
        return self.coefficients(request.weights, evidence)

    def logits(self, request: "Request", tokens: list[int]) -> Iterator[Logits]:
        coefficients = self.coefficients_for(request)
        weighted = [branch for branch in BRANCHES if getattr(coefficients, branch)]
        branches = set(weighted)
        if self.needs_evidence or self.every_branch:  # the evidence has already run all four
            branches.update(BRANCHES)
        if self.plausibility:  # the cutoff is measured against plain decoding
            branches.add("av")
        while True:
            logits = request.branch_logits(tokens, branches, self.distortion or "removal")
            yield Logits(fuse({branch: logits[branch] for branch in weighted}, coefficients), logits, coefficients)


def _evidence_parameter(rule: Rule) -> inspect.Parameter | None:
    for third in list(inspect.signature(rule).parameters.values())[2:3]:
        if third.default is third.empty and third.kind not in (third.VAR_POSITIONAL, third.VAR_KEYWORD):
            return third
    return None


def _rule_name(rule: Rule) -> str:
    """A partial function goes by its arguments too, as in vcd_extended(alpha=1)."""
    if isinstance(rule, partial) and not hasattr(rule, "__name__"):
        arguments = [*map(repr, rule.args), *(f"{name}={value!r}" for name, value in rule.keywords.items())]
        return f"{_rule_name(rule.func)}({', '.join(arguments)})"
    return getattr(rule, "__name__", type(rule).__name__)
