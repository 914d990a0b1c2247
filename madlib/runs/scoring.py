"""From replies to each benchmark's metrics. Failed and unparsed replies are wrong, and stay in the denominator."""

import json
from collections import defaultdict

import numpy as np
import pandas as pd

from madlib.benchmarks.catalogue import Benchmark
from madlib.benchmarks.question import Form
from madlib.common.errors import InputError
from madlib.runs.replies import Verdicts
from madlib.runs.statistics import ClipResampler, drawn_sums, interval, p_value

SUMMARIES = ("overall", "pooled", "all")
ROWS_AT_ONCE = 32  # bounds memory where a score has a row for each clip

Pools = list[np.ndarray]  # of one row of a score: each is the places of some questions


class Scorer:
    """Scores verdicts on a table of labelled questions, which has the columns clip, group, form and label.

    `by` gives each question a list of values, and it counts under each. The default is its group.
    """

    def __init__(
        self, questions: pd.DataFrame, benchmark: Benchmark, by: pd.Series | None = None, seed: int = 0
    ) -> None:
        if questions.empty:
            raise InputError("None of these questions has an answer to score against. Use predict, or --export.")
        self._labels = questions["label"].to_numpy(object)
        self._has_letters = (questions["form"] == Form.LETTER).any()
        self._yes_no = (questions["form"] == Form.YES_NO).to_numpy()
        self._metrics = benchmark.metrics if self._yes_no.any() else ()
        self.clips, distinct = pd.factorize(questions["clip"])
        self.resampler = ClipResampler(len(distinct), seed)

        self.rows = _rows(questions["group"].to_numpy(object), benchmark, by)
        self.index = pd.Index(list(self.rows), name="group" if by is None else by.name)
        pools = list(self.rows.values())
        self._rows = _Rows(pools, self.clips)
        self._blocks = [_Rows(pools[at : at + ROWS_AT_ONCE], self.clips) for at in range(0, len(pools), ROWS_AT_ONCE)]

    def score(self, verdicts: Verdicts) -> pd.DataFrame:
        """Percentages, with a bootstrap interval from `low` to `high` for the accuracy."""
        low, high = self._interval(verdicts.correct)
        counts = {"n": np.ones_like(verdicts.correct), "failed": verdicts.failed, "unparsed": verdicts.unparsed}
        if self._has_letters:
            counts["no_letter"] = verdicts.no_letter
        columns = {"accuracy": self._rows.percent(verdicts.correct), "low": low, "high": high}
        columns |= {name: self._rows.count(mask) for name, mask in counts.items()}
        return pd.DataFrame(columns | self._official(verdicts.answers), self.index)

    def compare(self, verdicts: Verdicts, baseline: Verdicts) -> pd.DataFrame:
        """The gain in points, with its paired bootstrap interval and a permutation test that swaps whole clips."""
        gain = verdicts.correct.astype(float) - baseline.correct
        low, high = self._interval(gain)
        p = [p_value(rows.percent(gain), rows.permuted(gain, self.resampler.signs)) for rows in self._blocks]
        return pd.DataFrame(
            {"difference": self._rows.percent(gain), "low": low, "high": high, "p": np.concatenate(p)}
            | {"fixed": self._rows.count(gain > 0), "broken": self._rows.count(gain < 0)},
            self.index,
        )

    def overall(self, correct: np.ndarray, among: np.ndarray | None = None) -> float:
        """The overall accuracy, on all of the questions or some."""
        pools = [pool if among is None else pool[among[pool]] for pool in self.rows["overall"]]
        shares = [correct[pool].mean() for pool in pools if len(pool)]
        return 100 * float(np.mean(shares)) if shares else np.nan

    def _interval(self, values: np.ndarray) -> np.ndarray:
        return np.hstack([interval(rows.resampled(values, self.resampler.counts)) for rows in self._blocks])

    def _official(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        if not self._metrics:
            return {}
        said_yes = self._yes_no & (answers == "yes")
        is_yes = self._yes_no & (self._labels == "yes")
        is_no = self._yes_no & (self._labels == "no")
        hits = said_yes & is_yes
        ratios = {
            "pa": (hits, is_yes),
            "hr": (is_no & (answers == "no"), is_no),
            "precision": (hits, said_yes),
            "recall": (hits, is_yes),
            "f1": (2 * hits, said_yes.astype(int) + is_yes),
            "yes_share": (said_yes, self._yes_no),
        }
        return {name: self._rows.percent(*ratios[name]) for name in self._metrics}


def column_values(questions: pd.DataFrame, name: str) -> pd.Series:
    """Each question's values in a column of the benchmark's own file, as a list of text."""
    rows = [
        {"id": question.id, "video": question.video, "label": question.label}
        | json.loads(question.fields)
        | {"group": question.group}
        for question in questions.itertuples()
    ]
    if rows and name not in (names := dict.fromkeys(name for row in rows for name in row)):
        raise InputError(f"There is no column {name!r}. Choose from {', '.join(names)}.")
    lists = (value if isinstance(value := row.get(name), list) else [value] for row in rows)
    return pd.Series([["" if pd.isna(each) else str(each) for each in values or [""]] for values in lists], name=name)


def _rows(groups: np.ndarray, benchmark: Benchmark, by: pd.Series | None) -> dict[str, Pools]:
    """Each row of a score is the mean over its pools: a group is one pool, and AVHBench's "overall" has two."""
    papers = {group: np.flatnonzero(groups == group) for group in benchmark.paper_groups if group in groups}
    members = defaultdict[str, list[int]](list, {group: [] for group in papers if by is None})
    for place, values in enumerate(groups[:, None].tolist() if by is None else by):
        for value in dict.fromkeys(values):
            members[value].append(place)
    rows = {f"{name} (group)" if name in SUMMARIES else name: [np.array(places)] for name, places in members.items()}

    every = np.arange(len(groups))
    headline = np.concatenate(list(papers.values())) if papers else every
    if benchmark.mean_of_groups and papers:
        rows |= {"overall": list(papers.values()), "pooled": [headline]}
    else:
        rows["overall"] = [headline]
    return rows | {"all": [every]} if len(headline) < len(every) else rows


class _Rows:
    """Some rows of a score. Each method takes a value for every question, and gives one for every row."""

    def __init__(self, rows: list[Pools], clips: np.ndarray) -> None:
        pools = [pool for row in rows for pool in row]
        self._sizes = np.array([len(pool) for pool in pools])
        self._members = np.concatenate(pools)
        self._owners = np.arange(len(pools)).repeat(self._sizes)
        self._pool_counts = np.array([len(row) for row in rows])
        self._first_pools = np.cumsum(self._pool_counts) - self._pool_counts
        self._clips, self._clip_places = np.unique(clips[self._members], return_inverse=True)

    def count(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(self._sums(values), self._first_pools).astype(int)

    def percent(self, part: np.ndarray, whole: np.ndarray | None = None) -> np.ndarray:
        return self._mean_of_pools(self._sums(part), self._sizes if whole is None else self._sums(whole))

    def resampled(self, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """`percent` in each bootstrap resample: [resample, row]."""
        both = np.hstack([self._by_clip(values[self._members]), self._by_clip(None)])
        return self._mean_of_pools(*np.hsplit(drawn_sums(counts, self._clips, both), 2))

    def permuted(self, gain: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """`percent` in each permutation: [resample, row]."""
        return self._mean_of_pools(drawn_sums(signs, self._clips, self._by_clip(gain[self._members])), self._sizes)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._owners, values[self._members])

    def _by_clip(self, weights: np.ndarray | None) -> np.ndarray:
        """The sum of the members' weights, or else their number: [clip, pool]."""
        clips, pools = len(self._clips), len(self._sizes)
        return np.bincount(self._clip_places * pools + self._owners, weights, clips * pools).reshape(clips, pools)

    def _mean_of_pools(self, parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return 100 * np.add.reduceat(parts / wholes, self._first_pools, axis=-1) / self._pool_counts
