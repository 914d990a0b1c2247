"""Memory follows the input."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from verdicts import questions, verdicts

from madlib.benchmarks import BENCHMARKS, read_benchmark
from madlib.runs.scoring import Scorer
from madlib.runs.statistics import ClipResampler


def peak_megabytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_a_short_answer_carries_no_other_rows_label(tmp_path):
    (tmp_path / "t.csv").write_text("video,question,answer\n" + "".join(f"a,What?,thing {n}\n" for n in range(14_000)))
    found, peak = peak_megabytes(lambda: read_benchmark("table", tmp_path / "t.csv"))
    assert (len(found.questions), sum(len(each.choices) for each in found.questions)) == (14_000, 0)
    assert peak < 50


def test_a_score_with_a_row_for_each_of_ten_thousand_clips():
    clips = np.arange(20_000) // 2
    by, texts = pd.Series(clips.astype(str)[:, None].tolist(), name="video"), ["yes", "no", "yes", "yes"] * 5000
    score, peak = peak_megabytes(lambda: Scorer(questions(clips), BENCHMARKS["table"], by).score(verdicts(texts)))
    assert score["accuracy"].tolist() == [50, 100] * 5000 + [75]
    assert peak < 100


def test_every_row_has_the_interval_of_a_plain_bootstrap():
    """With more rows and clips than are taken at once, and groups so small that some resamples miss them."""
    rng = np.random.default_rng(0)
    clips, right = np.arange(5000) // 2, rng.random(5000) < 0.6
    groups = np.where(rng.random(5000) < 0.04, rng.integers(70, size=5000), 70).astype(str)
    score = Scorer(questions(clips).assign(group=groups), BENCHMARKS["table"]).score(
        verdicts(np.where(right, "yes", "no").tolist())
    )
    weights = ClipResampler(2500, 0).counts[:, clips]
    for group in np.unique(groups):
        drawn = weights[:, groups == group].astype(float)
        drawn = drawn[drawn.any(axis=1)]
        expected = np.percentile(100 * drawn @ right[groups == group] / drawn.sum(axis=1), [2.5, 97.5])
        assert score.loc[group, ["low", "high"]].tolist() == pytest.approx(expected)
