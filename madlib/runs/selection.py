"""Fitting a whole rule on some clips, and judging it on the others."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from madlib.benchmarks.parsing import judge
from madlib.common.errors import InputError
from madlib.distortion import BRANCHES
from madlib.extraction import Weights
from madlib.fusion import Coefficients
from madlib.runs.folds import Selection, cross_validate
from madlib.runs.replies import Verdicts
from madlib.runs.run import Run

RIDGE = 1e-3  # keeps a fitted rule finite where the training questions can all be answered


@dataclass(frozen=True)
class FittedRule:
    """Coefficients that are linear in the weights, as MAD's are for a fixed gamma."""

    matrix: np.ndarray  # [weight, branch]
    __name__ = "fitted"

    def __call__(self, weights: Weights, gamma: float) -> Coefficients:
        return Coefficients(*np.dot(weights, self.matrix))

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.matrix, [f"w_{name}" for name in Weights._fields], BRANCHES)


def fit_rule(run: Run, folds: int = 5, seed: int = 0) -> Selection:
    """Fit twelve numbers by maximum likelihood of the right answer among each question's letters or stored tokens."""
    from scipy.optimize import minimize

    if not len(run.recorded):
        raise InputError(f"{run.folder} has no logits to fit a rule to.")
    owners, points, right = _candidates(run)
    starts = np.searchsorted(owners, np.arange(len(run.recorded)))
    weights = run.logits.weights(0)

    def pooled(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each question's log-sum-exp, and the mean of its tokens' points under the softmax."""
        peak = np.maximum.reduceat(values, starts)
        odds = np.exp(values - peak[owners])
        total = np.add.reduceat(odds, starts)
        return peak + np.log(total), np.add.reduceat(odds[:, None] * points, starts) / total[:, None]

    def choose(among: np.ndarray) -> tuple[FittedRule, Verdicts]:
        used = np.isin(run.recorded, np.flatnonzero(run.scored)[among]) & np.logical_or.reduceat(right, starts)
        share = used / max(used.sum(), 1)

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            fused = np.einsum("ij,ij->i", (weights @ flat.reshape(start.shape))[owners], points)
            every, expected = pooled(fused)
            wanted, target = pooled(np.where(right | ~used[owners], fused, -np.inf))
            slope = (weights.T * share) @ (expected - target)
            away = flat - start.ravel()
            return share @ (every - wanted) + RIDGE * away @ away, slope.ravel() + 2 * RIDGE * away

        start = np.tile([1.0, 0, 0, 0], (len(Weights._fields), 1))  # plain decoding
        fit = minimize(loss, start.ravel(), jac=True, method="BFGS")
        rule = FittedRule(fit.x.reshape(start.shape))
        return rule, run.verdicts(rule)

    return cross_validate(run.scorer, choose, folds, seed)


def _candidates(run: Run) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
