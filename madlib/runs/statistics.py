"""Uncertainty from resampling whole clips: the questions on one clip are not independent."""

from functools import cached_property

import numpy as np

RESAMPLES = 2000
CONFIDENCE = 0.95
CLIPS_AT_ONCE = 2048  # bounds memory


class ClipResampler:
    """The random draws of the bootstrap and the permutation test. Every method is judged on the same ones."""

    def __init__(self, clips: int, seed: int) -> None:
        self._clips, self._seed = clips, seed

    @cached_property
    def counts(self) -> np.ndarray:
        """How often each clip is drawn, with replacement: [resample, clip]."""
        rng = np.random.default_rng([self._seed, 0])
        counts = np.empty((RESAMPLES, self._clips), np.int8)
        for row in counts:
            row[:] = np.bincount(rng.integers(self._clips, size=self._clips), minlength=self._clips)
        return counts

    @cached_property
    def signs(self) -> np.ndarray:
        """1, or -1 where the two methods' answers on a clip change places: [resample, clip]."""
        signs = np.random.default_rng([self._seed, 1]).integers(2, size=(RESAMPLES, self._clips), dtype=np.int8)
        signs *= -2
        signs += 1
        return signs


def drawn_sums(draws: np.ndarray, clips: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Some clips' `values` [clip, n], summed with each row of `draws` as their weights: [resample, n].

    They are whole numbers, which float32 holds exactly.
    """
    sums = np.zeros((len(draws), values.shape[1]))
    for first in range(0, len(clips), CLIPS_AT_ONCE):
        part = slice(first, first + CLIPS_AT_ONCE)
        weights = draws[:, part] if len(clips) == draws.shape[1] else draws.take(clips[part], axis=1)
        sums += weights.astype(np.float32) @ values[part].astype(np.float32)
    return sums


def interval(resampled: np.ndarray) -> np.ndarray:
    """The percentile interval of [resample, statistic]: [2, statistic]. A resample that misses a group is NaN."""
    # np.nanquantile does the same, but with a Python call for each statistic.
    ordered = np.sort(resampled.T, axis=1)
    last = np.maximum(np.isfinite(ordered).sum(axis=1) - 1, 0)
    places = np.outer([(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], last)
    below, above = (ordered[np.arange(len(last)), rounded(places).astype(int)] for rounded in (np.floor, np.ceil))
    return below + (above - below) * (places % 1)


def p_value(observed: np.ndarray, permuted: np.ndarray) -> np.ndarray:
    """The two-sided p-value. The observed arrangement counts as one of the permutations, so it is never 0."""
    as_extreme = np.abs(permuted) >= np.abs(observed) * (1 - 1e-9)
    return (1 + as_extreme.sum(axis=0)) / (1 + len(permuted))
