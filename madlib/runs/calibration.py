"""How good a method's probabilities are: AUROC and expected calibration error, resampled by clip as accuracy is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from madlib.runs.scoring import Scorer
from madlib.runs.statistics import interval, p_value

BINS = 10  # of equal width
WEIGHTS_AT_ONCE = 2**22  # bounds memory

# Takes [draw, question] weights, the [question, choice] logits and which choice is the label. Gives [draw].
Metric = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def auroc(weights: np.ndarray, logits: np.ndarray, is_label: np.ndarray) -> np.ndarray:
    """Each choice against the rest, averaged over the choices. For yes and no, it is the ordinary AUROC."""
    areas = []
    for choice in range(logits.shape[1]):
        rows = np.flatnonzero(np.isfinite(logits[:, choice]))
        if not len(rows):
            continue
        # Ranked by log-odds, because MAD's probabilities often round to exactly 1.
        log_odds = logits[rows, choice] - np.logaddexp.reduce(np.delete(logits[rows], choice, axis=1), axis=1)
        rows = rows[np.argsort(log_odds)]
        _, ties = np.unique(np.sort(log_odds), return_index=True)
        positives = np.add.reduceat(weights[:, rows] * is_label[rows, choice], ties, axis=1)
        negatives = np.add.reduceat(weights[:, rows], ties, axis=1) - positives
        ranked_right = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
        areas.append(ranked_right / positives.sum(axis=1) / negatives.sum(axis=1))
    return np.nansum(areas, axis=0) / np.isfinite(areas).sum(axis=0)


def ece(weights: np.ndarray, logits: np.ndarray, is_label: np.ndarray) -> np.ndarray:
    """The gap between accuracy and the top choice's probability, averaged over bins of that probability."""
    confidence = softmax(logits).max(axis=1)
    correct = is_label[np.arange(len(logits)), logits.argmax(axis=1)]
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    gaps = np.eye(BINS)[bins] * (correct - confidence)[:, None]
    return np.abs(weights @ gaps).sum(axis=1) / weights.sum(axis=1)


def calibration(
    scorer: Scorer, places: np.ndarray, is_label: np.ndarray, logits: np.ndarray, baseline: np.ndarray | None = None
) -> pd.DataFrame:
    """For the scorer's questions at these ascending `places`. The arrays are [question, choice]."""
    table: dict[str, dict[str, float]] = {}
    for name, pools in scorer.rows.items():
        members = [np.searchsorted(places, np.intersect1d(pool, places)) for pool in pools]
        if not all(map(len, members)):
            continue
        table[name] = {"n": sum(map(len, members))}
        for metric in (auroc, ece):
            measure = partial(_measure, metric, members, scorer.clips[places], is_label)
            for suffix, value in _with_uncertainty(measure, scorer, logits, baseline).items():
                table[name][metric.__name__ + suffix] = value
    return pd.DataFrame.from_dict(table, orient="index").rename_axis(scorer.index.name)


def _with_uncertainty(
    measure: Callable[..., np.ndarray], scorer: Scorer, logits: np.ndarray, baseline: np.ndarray | None
) -> dict[str, float]:
    counts = scorer.resampler.counts
    draws = np.vstack([np.ones_like(counts[0]), counts])  # the first is the data as it is
    values = measure([draws], [logits])
    test: dict[str, Any] = {}
    if baseline is not None:
        values -= measure([draws], [baseline])
        kept = scorer.resampler.signs > 0
        permuted = measure([kept, ~kept], [logits, baseline]) - measure([~kept, kept], [logits, baseline])
        test["_p"] = p_value(values[0], permuted) if np.isfinite(values[0]) else np.nan
    low, high = interval(values[1:, None])[:, 0]
    return {"": values[0], "_low": low, "_high": high} | test


def _measure(
    metric: Metric,
    pools: list[np.ndarray],
    clips: np.ndarray,
    is_label: np.ndarray,
    clip_weights: list[np.ndarray],
    logits: list[np.ndarray],
) -> np.ndarray:
    """The mean over the pools, for each draw. A draw mixes several methods' logits, each with [draw, clip] weights."""
    total = np.zeros(len(clip_weights[0]))
    for pool in pools:
        mixed = np.vstack([each[pool] for each in logits])
        labels = np.tile(is_label[pool], (len(logits), 1))
        step = max(WEIGHTS_AT_ONCE // len(mixed), 1)
        for start in range(0, len(total), step):
            weights = np.hstack([each[start : start + step, clips[pool]] for each in clip_weights], dtype=float)
            with np.errstate(invalid="ignore", divide="ignore"):  # a draw may lack a label
                total[start : start + step] += metric(weights, mixed, labels)
    return total / len(pools)
