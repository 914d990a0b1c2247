"""How often a rule could be right, if it were told each question's answer."""

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from madlib.runs.run import Run
from madlib.runs.selection import answer_candidates

INSIDE = 1e-6  # a point this near to a convex hull is in it


def ceiling(run: Run) -> pd.DataFrame:
    """The accuracy of the best choice for each one-token question, as a long table like that of `sweep`.

    `any branch` chooses one of the four branches, and `any linear rule` chooses four coefficients of either sign.
    """
    run = run.one_token()
    owners, points, right = answer_candidates(run)
    reachable = {name: np.zeros(len(run.questions), bool) for name in ("any branch", "any linear rule")}
    starts = np.flatnonzero(np.diff(owners)) + 1
    for row, logits, is_right in zip(run.recorded, np.split(points, starts), np.split(right, starts), strict=True):
        reachable["any branch"][row] = is_right[logits.argmax(axis=0)].any()
        reachable["any linear rule"][row] = any(_is_outside(point, logits[~is_right]) for point in logits[is_right])
    verdicts = run.verdicts("base")
    scores = {name: run.scorer.score(verdicts._replace(correct=mask[run.scored])) for name, mask in reachable.items()}
    return pd.concat(scores, names=["method"])[["accuracy", "low", "high", "n"]].reset_index()


def _is_outside(point: np.ndarray, others: np.ndarray) -> bool:
    """Whether it is no convex mixture of the others, so that some direction puts it ahead of them all."""
    if not len(others):
        return True
    _, distance = nnls(np.vstack([(others - point).T, np.ones(len(others))]), [0, 0, 0, 0, 1])
    return distance > INSIDE
