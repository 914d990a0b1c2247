"""Maximum likelihood for a rule whose coefficients are linear in each question's inputs."""

from functools import lru_cache

import numpy as np

from madlib.distortion import BRANCHES
from madlib.extraction import Weights

RIDGE = 1e-3  # keeps a fitted rule finite where the training questions can all be answered
NEGLIGIBLE = 15  # nats behind the best candidate


class Softmaxes:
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


def likeliest(inputs: np.ndarray, every: Softmaxes, wanted: Softmaxes) -> np.ndarray:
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
