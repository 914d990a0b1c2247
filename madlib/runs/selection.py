"""Fitting a whole rule on some clips, and judging it on the others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from madlib.benchmarks.parsing import judge
from madlib.common.errors import InputError
from madlib.decoding.evidence import Evidence
from madlib.distortion import BRANCHES
from madlib.extraction import Weights
from madlib.fusion import Coefficients, Rule
from madlib.runs.folds import Selection, cross_validate
from madlib.runs.likelihood import Softmaxes, likeliest
from madlib.runs.replies import Verdicts
from madlib.runs.run import Run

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
        every, wanted = (Softmaxes(owners[kept], points[kept]) for kept in (used[owners], used[owners] & right))
        linear = FittedRule(likeliest(inputs.to_numpy(float)[used], every, wanted), tuple(inputs))
        rule = FittedEvidenceRule(linear, features) if features else linear
        return rule, run.verdicts(rule)

    return cross_validate(run.scorer, choose, folds, seed)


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
