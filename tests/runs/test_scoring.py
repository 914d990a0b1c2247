"""Metrics and statistics against independent calculations, and the paper's prediction files."""

import csv
import json

import numpy as np
import openpyxl
import pytest
from scipy.stats import binomtest
from verdicts import questions, verdicts

import madlib
from madlib.benchmarks import BENCHMARKS
from madlib.cli import main
from madlib.runs.predictions import Predictions
from madlib.runs.scoring import Scorer
from madlib.runs.selection import fit_rule

HEARING, SEEING = "Video-driven Audio Hallucination", "Audio-driven Video Hallucination"


@pytest.fixture
def scored(capsys):
    def score(*arguments):
        assert main(["score", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return score


def scorer(clips, seed=0):
    return Scorer(questions(clips), BENCHMARKS["table"], seed=seed)


def test_avhbenchs_file_and_metrics(tmp_path, scored):
    replies = [
        *[(HEARING, "Yes", "Yes."), (HEARING, "Yes", "**yes**"), (HEARING, "Yes", "No"), (HEARING, "No", "Yes")],
        *[(HEARING, "No", "No, that is not correct."), (HEARING, "No", "Not sure")],
        *[(SEEING, "No", "ERROR: No such file"), (SEEING, "Yes", ""), (SEEING, "No", "no")],
        *[("AV Matching", "Yes", "Yes"), ("AV Captioning", "A duck.", "A dog.")],
    ]
    keys = ("task", "ground_truth", "prediction")
    rows = [{"video_id": "00001", "question": "Is it?", **dict(zip(keys, reply, strict=True))} for reply in replies]
    (tmp_path / "answers.json").write_text(json.dumps(rows))
    result = scored(tmp_path / "answers.json")
    assert [result[key] for key in ("n", "failed", "unparsed")] == [9, 1, 2]
    assert [result[key] for key in ("overall", "pooled", "all")] == pytest.approx([(50 + 100 / 3) / 2, 400 / 9, 50])
    hearing = result["groups"]["video-driven"]
    assert [hearing[key] for key in ("n", "accuracy", "precision", "recall", "f1", "yes_share")] == pytest.approx(
        [6, 50, 200 / 3, 200 / 3, 200 / 3, 50]
    )


def test_cmms_file_keeps_failures_in_the_denominator(tmp_path, scored):
    row = {
        "sub_category": "overrely_visual_ignore_audio",
        "video_path": "a.mp4",
        "audio_path": None,
        "question": "Is it?",
    }
    rows = [row | {"answer": "yes", "pred": "Yes"}, *[row | {"answer": "no", "pred": "ERROR: No such file"}] * 9]
    (tmp_path / "answers.json").write_text("\n".join(map(json.dumps, rows)))
    result = scored(tmp_path / "answers.json")
    assert [result[key] for key in ("overall", "n", "failed", "pa", "hr")] == [10, 10, 9, 100, 0]
    assert main(["score", str(tmp_path / "answers.json"), "--gamma", "1"]) == 1
    (tmp_path / "coded.json").write_text(json.dumps(row | {"answer": "yes", "pred": 1}))
    with pytest.raises(madlib.InputError, match="row 1: the reply must be text, not 1"):
        Predictions(tmp_path / "coded.json")


def test_a_runs_score_is_the_mean_of_its_predictions(cmm_run, scored):
    predictions, result = cmm_run.predict("argmax", 1), scored(cmm_run.folder, "--method", "argmax", "--gamma", "1")
    assert list(predictions)[:9] == [
        "id",
        "video",
        "group",
        "prompt",
        "label",
        "token",
        "text",
        "prediction",
        "correct",
    ]
    assert result["overall"] == pytest.approx(100 * predictions["correct"].mean())
    expected = 100 * predictions.groupby("group")["correct"].mean()
    assert {name: row["accuracy"] for name, row in result["groups"].items()} == pytest.approx(expected.to_dict())
    assert cmm_run.score(by="modality")["n"].to_dict() == {"visual+audio": 16, "visual": 8, "overall": 24}
    assert len(cmm_run.sweep(["mad", "uniform"], [1, 2, 3])) == 2 * 3 * 4


def test_an_export_scores_as_its_run_does(demo, data, cmm_run, tmp_path, scored):
    avhbench = madlib.record("avhbench", data / "avhbench", demo, tmp_path / "run", groups=["all"], limit=3)
    assert avhbench.predict().query("group == 'captioning'")["text"].str.startswith("I see").all()
    for name, run in (("cmm", cmm_run), ("avhbench", avhbench)):
        ours = scored(run.folder, "--export", tmp_path / f"{name}.json")
        theirs = scored(tmp_path / f"{name}.json")
        assert [theirs[key] for key in ("overall", "n", "yes_share")] == [
            ours[key] for key in ("overall", "n", "yes_share")
        ]
    source = json.loads((data / "cmm" / "all_data_final_reorg.json").read_text())[0]
    assert json.loads((tmp_path / "cmm.json").read_text().splitlines()[0]) == source | {
        "pred": cmm_run.predict()["text"][0]
    }
    assert list(json.loads((tmp_path / "avhbench.json").read_text())[0]) == [
        *("video_id", "task", "question", "ground_truth", "prediction")
    ]
    with pytest.raises(madlib.InputError, match="already exists"):
        cmm_run.export(tmp_path / "cmm.json")


def test_exported_text_cannot_become_a_formula(demo, clip_path, tmp_path):
    (tmp_path / "table.csv").write_text(f"id,video,question,answer\n007,{clip_path},=1+1?,yes\n")
    run = madlib.record("table", tmp_path / "table.csv", demo, tmp_path / "run")
    for name in ("out.csv", "out.xlsx"):
        run.export(tmp_path / name)
    [row] = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert row["prompt"].startswith("'=1+1?")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert (cells[0].value, cells[3].value[:5], cells[3].data_type) == ("007", "=1+1?", "s")


def test_the_interval_resamples_whole_clips():
    said = verdicts(["yes"] * 280 + ["no"] * 120)
    alone, in_fours = (scorer(clips).score(said).loc["overall"] for clips in (np.arange(400), np.arange(400) // 4))
    for result, clips in ((alone, 400), (in_fours, 100)):
        half_width = 196 * np.sqrt(0.7 * 0.3 / clips)
        assert [result["low"], result["high"]] == pytest.approx([70 - half_width, 70 + half_width], abs=half_width / 8)


def test_one_seed_gives_one_interval():
    said = verdicts(["yes"] * 200 + ["no"] * 197)
    first, again, other = (scorer(np.arange(397), seed).score(said) for seed in (1, 1, 2))
    assert (first.equals(again), first.equals(other)) == (True, False)


def test_with_one_question_a_clip_the_paired_test_is_the_sign_test():
    ours, theirs = ["yes"] * 14 + ["no"] * 6 + ["yes"] * 80, ["no"] * 14 + ["yes"] * 86
    result = scorer(np.arange(100)).compare(verdicts(ours), verdicts(theirs)).loc["overall"]
    assert result[["difference", "fixed", "broken"]].tolist() == [8, 14, 6]
    assert result["p"] == pytest.approx(binomtest(14, 20).pvalue, abs=0.02)
    assert scorer(np.arange(100)).compare(verdicts(ours), verdicts(ours)).loc["overall", "p"] == 1


def test_gamma_is_judged_on_clips_that_did_not_choose_it(cmm_run, monkeypatch):
    """Each gamma is right on one clip alone, so it is never right on a clip that it was not chosen on."""
    clips = cmm_run.scorer.clips
    monkeypatch.setattr(cmm_run, "verdicts", lambda method, gamma: verdicts(np.where(clips == gamma, "yes", "?")))
    chosen = cmm_run.select_gamma(range(12), folds=4)
    assert (chosen.folds["tuned"] > 0).all()
    assert chosen.score.loc["overall", "accuracy"] == chosen.folds["held_out"].max() == 0


def test_a_fitted_rule_learns_which_branch_holds_the_answer(cmm_run):
    run = madlib.Run(cmm_run.folder)
    texts, owners = run.logits.texts(np.arange(len(run.logits.tokens))), np.arange(24).repeat(run.logits.hull.counts)
    run.logits.hull.branches["t"] = np.float32(-5) * (
        np.char.lower(texts.astype(str)) == run.questions["label"].to_numpy()[owners]
    )
    fitted = fit_rule(run, folds=3)
    assert (fitted.best.to_frame()["t"][1:] < 0).all()
    assert fitted.score.loc["overall", "accuracy"] > run.score("base").loc["overall", "accuracy"] + 20
