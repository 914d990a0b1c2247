"""Choosing gamma, or fitting a whole rule, on some clips and judging it on the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from madlib.benchmarks.parsing import judge
from madlib.distortion import BRANCHES
from madlib.errors import InputError
from madlib.extraction import Weights
from madlib.fusion import GAMMA, Coefficients, Rule

if TYPE_CHECKING:
    from madlib.runs.run import Run

RIDGE = 1e-3  # keeps a fitted rule finite where the training questions can all be answered

Texts = list[str | None]


@dataclass(frozen=True)
class Selection:
    best: Any  # chosen on all the clips, for use on new ones
    folds: pd.DataFrame  # for each fold: what the other clips chose, its accuracy there, and on the fold
    score: pd.DataFrame  # with every question answered by a choice that never saw its clip
    texts: Texts = field(repr=False)  # those answers as they are judged, for the questions that have a label


@dataclass(frozen=True)
class FittedRule:
    """Coefficients that are linear in the weights, as MAD's are for a fixed gamma."""

    matrix: np.ndarray  # [weight, branch]
    __name__ = "fitted"

    def __call__(self, weights: Weights, gamma: float) -> Coefficients:
        return Coefficients(*np.dot(weights, self.matrix))

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.matrix, [f"w_{name}" for name in Weights._fields], BRANCHES)


def select_gamma(run: "Run", gammas: Sequence[float], method: str | Rule, folds: int, seed: int) -> Selection:
    if not len(gammas):
        raise InputError("Give at least one gamma to choose from.")
    texts = {float(gamma): run.scored_texts(method, gamma) for gamma in gammas}
    correct = {gamma: run.scorer.correct(replies) for gamma, replies in texts.items()}

    def choose(among: np.ndarray) -> tuple[float, Texts]:
        gamma = max(correct, key=lambda gamma: run.scorer.overall(correct[gamma], among))  # the first in a tie
        return gamma, texts[gamma]

    return _cross_validate(run, choose, folds, seed)


def fit_rule(run: "Run", folds: int = 5, seed: int = 0) -> Selection:
    """Fit twelve numbers by maximum likelihood of the right answer among each question's letters or stored tokens."""
    from scipy.optimize import minimize

    if not len(run.recorded):
        raise InputError(f"{run.folder} has no logits to fit a rule to.")
    owners, points, right = _candidates(run)
    starts, weights = np.searchsorted(owners, np.arange(len(run.recorded))), run.logits.weights(0)

    def pooled(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each question's log-sum-exp, and the mean of its tokens' points under the softmax."""
        peak = np.maximum.reduceat(values, starts)
        odds = np.exp(values - peak[owners])
        total = np.add.reduceat(odds, starts)
        return peak + np.log(total), np.add.reduceat(odds[:, None] * points, starts) / total[:, None]

    def choose(among: np.ndarray) -> tuple[FittedRule, Texts]:
        used = np.isin(run.recorded, np.flatnonzero(run.scored)[among]) & np.logical_or.reduceat(right, starts)
        share = used / max(used.sum(), 1)

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            fused = np.einsum("ij,ij->i", (weights @ flat.reshape(start.shape))[owners], points)
            (every, expected), (wanted, target) = pooled(fused), pooled(np.where(right | ~used[owners], fused, -np.inf))
            slope = (weights.T * share) @ (expected - target)
            away = flat - start.ravel()
            return share @ (every - wanted) + RIDGE * away @ away, slope.ravel() + 2 * RIDGE * away

        start = np.tile([1.0, 0, 0, 0], (len(Weights._fields), 1))  # plain decoding
        fit = minimize(loss, start.ravel(), jac=True, method="BFGS")
        rule = FittedRule(fit.x.reshape(start.shape))
        return rule, run.scored_texts(rule, GAMMA)

    return _cross_validate(run, choose, folds, seed)


def _candidates(run: "Run") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of every candidate for an answer: its question's place in `run.recorded`, its four logits, and if it is right."""
    logits, forced = run.logits, {row: place for place, row in enumerate(run.logits.forced.tolist())}
    points, right = [], []
    for row, rubric in enumerate(run.judge.rubrics[question] for question in run.recorded):
        if row in forced:
            texts, by_branch = rubric.choices, logits.choices.of_question(forced[row])
        else:
            texts, by_branch = tuple(logits.texts(logits.span(row))), logits.of_question(row)
        points.append(np.stack([by_branch[branch] for branch in BRANCHES], axis=1))
        right += [rubric.label is not None and judge(text, rubric) == rubric.label for text in texts]
    owners = np.arange(len(points)).repeat([len(each) for each in points])
    return owners, np.concatenate(points).astype(float), np.array(right)


def _cross_validate(run: "Run", choose: Callable[[np.ndarray], tuple[Any, Texts]], folds: int, seed: int) -> Selection:
    scorer = run.scorer
    if folds not in range(2, (clips := scorer.clips.max() + 1) + 1):
        raise InputError(f"folds must be a whole number from 2 to the number of clips ({clips}), not {folds!r}.")
    fold_of = (np.random.default_rng(seed).permutation(clips) % folds)[scorer.clips]
    held_out, rows = np.full(len(fold_of), None, object), []
    for fold in range(folds):
        choice, texts = choose(training := fold_of != fold)
        held_out[~training], correct = np.array(texts, object)[~training], scorer.correct(texts)
        accuracies = {"tuned": scorer.overall(correct, training), "held_out": scorer.overall(correct, ~training)}
        rows.append({"choice": choice, **accuracies})
    replies = held_out.tolist()
    best, _ = choose(np.ones(len(fold_of), bool))
    return Selection(best, pd.DataFrame(rows).rename_axis("fold"), scorer.score(replies), replies)
