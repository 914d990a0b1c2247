"""A letter question is scored by the options' letters, and its free reply is kept beside that."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import madlib
from madlib.cli import main
from madlib.fusion import fuse
from madlib.report import RunBrowser
from madlib.runs.selection import fit_rule

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def recorded(checkpoint, data, tmp_path_factory):
    """On random weights, so the free reply is hardly ever a letter."""
    model, folder = madlib.load(checkpoint), tmp_path_factory.mktemp("letters")
    return model, madlib.record("worldsense", data / "worldsense", model, folder, methods=["vcd", "avcd"])


def letter_logits(model, logits):
    """Found by reading the whole vocabulary."""
    texts = model.adapter.tokenizer.batch_decode([[token] for token in range(len(logits))])
    spelt = np.array([text.removeprefix(" ").upper() for text in texts])
    return np.array([logsumexp(logits[spelt == letter]) for letter in "ABCD"])


@pytest.mark.parametrize("method", ["base", "mad", "argmax", lambda w, gamma: (0, 1, 0, -gamma), "vcd", "avcd"])
def test_the_prediction_is_the_best_letter_and_the_text_is_live_decodings(recorded, method):
    model, run = recorded
    for row, predicted in run.predict(method).iterrows():
        question = run.question(row)
        asked = {"method": method, "max_new_tokens": 1, "keep_logits": True}
        live = model.ask(question["video_file"], question["prompt"], **asked)
        if method in ("vcd", "avcd"):
            uncut = model.ask(question["video_file"], question["prompt"], plausibility=0, **asked)
            fused = letter_logits(model, uncut.steps[0].logits["fused"])
        else:
            branches = {name: z for name, z in live.steps[0].logits.items() if name != "fused"}
            fused = fuse({name: letter_logits(model, z) for name, z in branches.items()}, live.coefficients)
        assert (predicted["token"], predicted["text"]) == (live.tokens[0], live.text)
        assert predicted["prediction"] == "ABCD"[fused.argmax()]


def test_a_score_says_how_often_the_free_reply_was_no_letter(recorded, capsys):
    _, run = recorded
    predicted, score = run.predict(), run.score().loc["overall"]
    assert score["no_letter"] == (~predicted["text"].str.upper().isin(list("ABCD"))).sum() > 0
    assert (score["unparsed"], score["accuracy"]) == (0, pytest.approx(100 * predicted["correct"].mean()))
    assert main(["score", str(run.folder)]) == 0
    said = capsys.readouterr()
    assert ("no_letter" in said.out, "forced choice" in said.err) == (True, True)


def test_the_browser_and_a_fitted_rule_go_by_the_letters_too(recorded):
    run = madlib.Run(recorded[1].folder)
    browser = RunBrowser(run)
    browser.filter.value = "all"
    assert f"Answer: <b>{run.predict()['prediction'][0]}</b>" in browser.static()
    right = np.concatenate([np.array(list("ABCD")) == label for label in run.questions["label"]])
    run.logits.choices.branches["t"] = np.float32(-5) * right
    assert fit_rule(run, folds=2).score.loc["overall", "accuracy"] == 100


def test_a_run_stores_the_logits_of_yes_and_no_but_scores_the_free_token(model, clip_path, tmp_path):
    (tmp_path / "t.csv").write_text(f"video,question,answer\n{clip_path},Is it?,yes")
    run = madlib.record("table", tmp_path / "t.csv", model, tmp_path / "run")
    [stored] = pd.read_parquet(run.folder / "logits")["choice_logits"]
    assert (np.stack(stored).shape, run.predict()["prediction"][0]) == ((2, 4), "unparsed")


def test_a_run_of_format_1_keeps_the_free_token_for_the_questions_that_it_gains(tmp_path, capsys):
    for name in ("h264.mp4", "mono_16k.wav", "text.mp4"):
        shutil.copy(TESTS / "media" / name, tmp_path)
    (tmp_path / "t.csv").write_text("video,question,answer,options\nh264.mp4,Which?,red,red|blue")
    out = shutil.copytree(TESTS / "runs" / "format-1-resumable", tmp_path / "run")
    run = madlib.record(
        "table", tmp_path / "t.csv", TESTS / "adapters" / "videollama2" / "checkpoint", out, dtype="float32"
    )
    assert run.predict()["prediction"].tolist() == ["unparsed"]
    assert (main(["score", str(out)]), "free first token" in capsys.readouterr().err) == (0, True)
