"""Choosing on some clips and judging on the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from madlib.common.errors import InputError
from madlib.runs.replies import Verdicts
from madlib.runs.scoring import Scorer

Choose = Callable[[np.ndarray], tuple[Any, Verdicts]]  # takes a mask of the training questions


@dataclass(frozen=True)
class Selection:
    best: Any  # chosen on all the clips, for use on new ones
    folds: pd.DataFrame  # for each fold: what the other clips chose, its accuracy there, and on the fold
    score: pd.DataFrame  # with every question answered by a choice that never saw its clip
    verdicts: Verdicts = field(repr=False)  # on those answers


def select(scorer: Scorer, options: Mapping[Any, Verdicts], folds: int, seed: int) -> Selection:
    if not options:
        raise InputError("Give at least one gamma or method to choose from.")

    def choose(training: np.ndarray) -> tuple[Any, Verdicts]:
        best = max(options, key=lambda name: scorer.overall(options[name].correct, training))  # the first in a tie
        return best, options[best]

    return cross_validate(scorer, choose, folds, seed)


def cross_validate(scorer: Scorer, choose: Choose, folds: int, seed: int) -> Selection:
    clips = scorer.clips.max() + 1
    if folds not in range(2, clips + 1):
        raise InputError(f"folds must be a whole number from 2 to the number of clips ({clips}), not {folds!r}.")
    fold_of = (np.random.default_rng(seed).permutation(clips) % folds)[scorer.clips]
    best, held_out = choose(np.ones(len(fold_of), bool))
    rows = []
    for fold in range(folds):
        training = fold_of != fold
        choice, verdicts = choose(training)
        held_out = Verdicts(*(np.where(training, old, new) for old, new in zip(held_out, verdicts, strict=True)))
        tuned, tested = (scorer.overall(verdicts.correct, among) for among in (training, ~training))
        rows.append({"choice": choice, "tuned": tuned, "held_out": tested})
    return Selection(best, pd.DataFrame(rows).rename_axis("fold"), scorer.score(held_out), held_out)
