"""Fitting a whole rule on some clips, and judging it on the others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from madlib.benchmarks.parsing import judge
from madlib.common.errors import InputError
from madlib.decoding.evidence import Evidence
from madlib.distortion import BRANCHES
from madlib.extraction import Weights
from madlib.fusion import Coefficients, Rule
from madlib.runs.folds import Selection, cross_validate
from madlib.runs.replies import Verdicts
from madlib.runs.run import Run

RIDGE = 1e-3  # keeps a fitted rule finite where the training questions can all be answered
NEGLIGIBLE = 15  # nats behind the best candidate

Features = Callable[[Evidence], Mapping[str, float]]


@dataclass(frozen=True)
class FittedRule:
    """Coefficients that are linear in the weights, as MAD's are for a fixed gamma."""

    matrix: np.ndarray  # [input, branch]
    inputs: Sequence[str] = tuple(f"w_{name}" for name in Weights._fields)
    __name__ = "fitted"

    def __call__(self, weights: Sequence[float], gamma: float) -> Coefficients:
        return Coefficients(*np.dot(weights, self.matrix))

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.matrix, self.inputs, BRANCHES)


@dataclass(frozen=True)
class FittedEvidenceRule:
    """Coefficients that are linear in the weights and in some features of the evidence."""

    linear: FittedRule
    features: Features
    __name__ = "fitted"

    def __call__(self, weights: Weights, gamma: float, evidence: Evidence) -> Coefficients:
        return self.linear([*weights, *self.features(evidence).values()], gamma)

    def to_frame(self) -> pd.DataFrame:
        return self.linear.to_frame()


def fit_rule(run: Run, folds: int = 5, seed: int = 0, features: Features | None = None) -> Selection:
    """Fit a rule by maximum likelihood of the right answer among each question's letters or stored tokens.

    Its coefficients are linear in the three weights, and in any `features`: a function from the evidence to a dict of
    numbers, each of about the size of 1. It gives the `best` rule, fitted to all clips, and the held-out `score`.
    """
    if not len(run.recorded):
        raise InputError(f"{run.folder} has no logits to fit a rule to.")
    owners, points, right = answer_candidates(run)
    inputs = pd.DataFrame(run.logits.weights(0), columns=FittedRule.inputs)
    if features:
        inputs = inputs.join(_feature_table(run, features))
    can_be_right = np.bincount(owners, right) > 0

    def choose(among: np.ndarray) -> tuple[Rule, Verdicts]:
        used = np.isin(run.recorded, np.flatnonzero(run.scored)[among]) & can_be_right
        every, wanted = (_Softmaxes(owners[kept], points[kept]) for kept in (used[owners], used[owners] & right))
        linear = FittedRule(_likeliest(inputs.to_numpy(float)[used], every, wanted), tuple(inputs))
        rule = FittedEvidenceRule(linear, features) if features else linear
        return rule, run.verdicts(rule)

    return cross_validate(run.scorer, choose, folds, seed)


class _Softmaxes:
    """A softmax for each question, over its candidates' fused logits."""

    def __init__(self, owners: np.ndarray, points: np.ndarray) -> None:
        _, self._starts, self._counts = np.unique(owners, return_index=True, return_counts=True)
        self._logits = np.ascontiguousarray(points.T)  # [branch, candidate]

    def moments(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each question's logsumexp, with its gradient and its Hessian in the coefficients, [question, branch]."""
        fused = np.einsum("bc,bc->c", coefficients.T.repeat(self._counts, axis=1), self._logits)
        peak = np.maximum.reduceat(fused, self._starts)
        behind = fused - peak.repeat(self._counts)
        near = np.flatnonzero(behind > -NEGLIGIBLE)  # of a real vocabulary's hull, few are
        starts = np.searchsorted(near, self._starts)
        odds, logits = np.exp(behind[near]), self._logits[:, near]
        total = np.add.reduceat(odds, starts)
        mean = np.add.reduceat(odds * logits, starts, axis=1) / total
        square = np.add.reduceat(odds * logits * logits[:, None], starts, axis=2) / total
        return peak + np.log(total), mean.T, (square - mean * mean[:, None]).T


def _likeliest(inputs: np.ndarray, every: _Softmaxes, wanted: _Softmaxes) -> np.ndarray:
    """The matrix [input, branch] that makes the wanted candidates likeliest, by Newton's method."""
    from scipy.optimize import minimize

    start = np.zeros((inputs.shape[1], len(BRANCHES)))
    start[: len(Weights._fields), 0] = 1  # plain decoding, since the weights sum to 1
    if not len(inputs):
        return start

    @lru_cache(1)
    def loss(flat: tuple[float, ...]) -> tuple[float, np.ndarray, np.ndarray]:
        coefficients = inputs @ np.reshape(flat, start.shape)
        pairs = zip(every.moments(coefficients), wanted.moments(coefficients), strict=True)
        value, slope, curvature = ((of_all - of_wanted) / len(inputs) for of_all, of_wanted in pairs)
        hessian = np.einsum("qi,qj,qab->iajb", inputs, inputs, curvature, optimize=True).reshape(start.size, -1)
        away = flat - start.ravel()
        return (
            value.sum() + RIDGE * away @ away,
            (inputs.T @ slope).ravel() + 2 * RIDGE * away,
            hessian + 2 * RIDGE * np.eye(start.size),
        )

    fit = minimize(
        lambda x: loss(tuple(x))[:2], start.ravel(), jac=True, hess=lambda x: loss(tuple(x))[2], method="trust-exact"
    )
    return fit.x.reshape(start.shape)


def _feature_table(run: Run, features: Features) -> pd.DataFrame:
    rows = [features(evidence) for evidence in run.logits.evidence(0)]
    if not all(isinstance(row, Mapping) and list(row) == list(rows[0]) for row in rows):
        raise InputError("features must return a dict, with the same keys in the same order for every question.")
    table = pd.DataFrame(rows, dtype=float)
    if not np.isfinite(table.to_numpy()).all():
        raise InputError("features must return finite numbers.")
    return table


def answer_candidates(run: Run) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of every candidate for an answer: its question's place in `run.recorded`, its four logits, and if it is right."""
    logits = run.logits
    forced = {row: place for place, row in enumerate(logits.with_choices.tolist()) if run.forced[run.recorded[row]]}
    points, right = [], []
    for row, rubric in enumerate(run.judge.rubrics[question] for question in run.recorded):
        if row in forced:
            texts = rubric.choices
            by_branch = logits.choices.of_question(forced[row])
        else:
            texts = tuple(logits.texts(logits.hull.span(row)))
            by_branch = logits.hull.of_question(row)
        points.append(np.stack([by_branch[branch] for branch in BRANCHES], axis=1))
        right += [rubric.label is not None and judge(text, rubric) == rubric.label for text in texts]
    owners = np.arange(len(points)).repeat([len(each) for each in points])
    return owners, np.concatenate(points).astype(float), np.array(right)
