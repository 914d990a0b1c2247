"""Probabilities, AUROC and calibration error, against plain calculations."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import mannwhitneyu
from verdicts import questions

import madlib
from madlib.benchmarks import BENCHMARKS
from madlib.cli import main
from madlib.runs.calibration import calibration
from madlib.runs.scoring import Scorer


def plain_auroc(scores, is_positive):
    return mannwhitneyu(scores[is_positive], scores[~is_positive]).statistic / is_positive.sum() / (~is_positive).sum()


def plain_ece(logits, labels):
    table = pd.DataFrame({"p": softmax(logits, axis=1).max(axis=1), "right": logits.argmax(axis=1) == labels})
    bins = table.groupby(np.digitize(table["p"], np.arange(1, 10) / 10))
    return sum(len(rows) * abs(rows["p"].mean() - rows["right"].mean()) for _, rows in bins) / len(table)


def test_probabilities_are_the_softmax_of_the_fused_choices(model, clip_path, media, tmp_path):
    options = [None, ["dog", "cat"], ["dog", "cat", "duck"], None, None]
    table = pd.DataFrame({"answer": ["no", "A", "C", "a dog", "yes"], "options": options, "question": "Is it?"})
    table = table.assign(video=[clip_path] * 4 + [media / "text.mp4"], id=list("abcde"))
    run = madlib.record("table", table, model, tmp_path, methods=["mad", "vcd"])
    found = run.probabilities("mad", 0.3)
    assert (list(found.index), list(found), found.index.name) == (list("abc"), ["yes", "no", "A", "B", "C"], "id")
    for row in run.questions[:3].itertuples():
        fused = run.choice_logits(row.id) @ np.array(model.ask(clip_path, row.prompt, None, "mad", 0.3, 1).coefficients)
        assert found.loc[row.id, list(row.choices)].tolist() == pytest.approx(softmax(fused), abs=1e-5)
    for method in ("mad", "vcd"):
        assert run.probabilities(method).sum(axis=1).tolist() == pytest.approx([1, 1, 1])
        assert run.probabilities(method).idxmax(axis=1)[1:].tolist() == run.predict(method)["prediction"][1:3].tolist()
    assert run.calibration().loc["overall", "n"] == 3
    with pytest.raises(madlib.InputError, match="no probabilities"):
        run.probabilities(pd.Series({"a": "No"}))


@pytest.mark.parametrize("choices", [2, 4])
def test_auroc_and_ece_with_their_intervals_are_those_of_a_plain_bootstrap(choices, monkeypatch):
    monkeypatch.setattr("madlib.runs.statistics.RESAMPLES", 40)
    monkeypatch.setattr("madlib.runs.calibration.WEIGHTS_AT_ONCE", 2000)
    rng, clips = np.random.default_rng(0), np.arange(120) // 3
    labels = rng.integers(choices, size=120)
    logits = rng.integers(3, size=(120, choices)) * 1.1 + np.eye(choices)[labels] * 1.1  # with many ties
    scorer = Scorer(questions(clips), BENCHMARKS["table"])

    def metrics(rows):
        odds = [logits[rows, c] - np.logaddexp.reduce(np.delete(logits[rows], c, 1), axis=1) for c in range(choices)]
        auroc = np.mean([plain_auroc(each, labels[rows] == c) for c, each in enumerate(odds)])
        return auroc, plain_ece(logits[rows], labels[rows])

    found = calibration(scorer, np.arange(120), np.eye(choices, dtype=bool)[labels], logits).loc["overall"]
    low, high = np.percentile(
        [metrics(np.arange(120).repeat(n[clips])) for n in scorer.resampler.counts], [2.5, 97.5], 0
    )
    assert found[["auroc", "ece"]].tolist() == pytest.approx(metrics(np.arange(120)))
    assert found[["auroc_low", "ece_low", "auroc_high", "ece_high"]].tolist() == pytest.approx([*low, *high])


def test_auroc_survives_saturated_probabilities_and_the_paired_test_finds_a_real_gain():
    rng, scorer = np.random.default_rng(0), Scorer(questions(np.arange(200)), BENCHMARKS["table"])
    is_label = np.eye(2, dtype=bool)[rng.integers(2, size=200)]
    sharp, noise = (rng.normal(size=(200, 2)) + scale * is_label for scale in (2, 0))
    as_it_is, saturated, gain, none = (
        calibration(scorer, np.arange(200), is_label, *logits).loc["overall"]
        for logits in ([sharp], [1000 * sharp], [sharp, noise], [sharp, sharp])
    )
    assert saturated["auroc"] == pytest.approx(as_it_is["auroc"])
    assert (gain["auroc_low"] > 0.3, gain["auroc_p"] < 0.001, none["auroc"], none["auroc_p"]) == (True, True, 0, 1)


def test_the_command_line_gives_a_runs_calibration(cmm_run, capsys):
    assert main(["score", str(cmm_run.folder), "--method", "base", "--calibration", "--json"]) == 0
    found, p = json.loads(capsys.readouterr().out)["calibration"]["overall"], cmm_run.probabilities("base")
    expected = plain_auroc(np.log(p["yes"] / p["no"]).to_numpy(), (cmm_run.questions["label"] == "yes").to_numpy())
    assert found["auroc"] == pytest.approx(expected)
