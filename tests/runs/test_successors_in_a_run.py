"""Recording and scoring MAD's successors, the ceiling, and the search for a better rule."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import madlib
from madlib.demo import Scene
from madlib.distortion import BRANCHES
from madlib.methods import CAD, CaRe
from madlib.runs.ceiling import ceiling
from madlib.runs.passes import Passes
from madlib.runs.selection import fit_rule

SUCCESSORS = ["cad", "cf-select", "care", "secret", "dola", "mad-dola"]
COLUMNS = ["video", "audio", "question", "answer"]


def opened(run):
    return [each for each in run.questions["id"] if CaRe().gate(run.evidence(each))]


@pytest.mark.parametrize("distortion", ["removal", "masking"])
def test_a_run_says_what_ask_says(demo, tmp_path, distortion):
    rows = [(f"Do you {sense} a duck?", "yes", None) for sense in ("see", "hear", "see and hear")]
    rows += [("Do you see a dog?", "no", None), ("What do you see?", "C", ["dog", "cat", "duck"])]
    rows += [("What do you see?", "a duck", None)]
    scenes = [Scene("duck", "dog", picture_clarity=0.45), Scene("duck", "cat", sound_clarity=0.3), Scene("duck", None)]
    clips = pd.DataFrame({"video": [scene.write(tmp_path / f"{n}.mp4", True) for n, scene in enumerate(scenes)]})
    table = clips.merge(pd.DataFrame(rows, columns=["question", "answer", "options"]), how="cross")
    run = madlib.record("table", table, demo, tmp_path / "run", methods=SUCCESSORS, gammas=[4], distortion=distortion)
    assert 0 < len(opened(run)) < 12
    for method in SUCCESSORS:
        options = {} if method in ("secret", "dola") else {"distortion": distortion}
        predicted, shares = run.predict(method, 4), run.probabilities(method, 4)
        assert (len(shares), predicted["error"].isna().all()) == (15, True)
        for row in run.questions.itertuples():
            answer = demo.ask(
                row.video_file, row.prompt, None, method, 4, row.max_tokens, choices=row.choices, **options
            )
            assert (answer.tokens[0], answer.text) == tuple(predicted.loc[row.Index, ["token", "text"]]), method


def test_care_is_generated_only_where_its_gate_opens(demo, data, cmm_run, tmp_path, monkeypatch):
    fresh = madlib.record("cmm", data / "cmm", demo, tmp_path / "fresh", methods=["care"])
    assert 0 < len(opened(fresh)) < 12
    assert fresh.answers["id"].tolist() == opened(fresh)
    shut = ~fresh.questions["id"].isin(opened(fresh))
    assert fresh.predict("care")[shut].equals(fresh.predict("base")[shut])
    care, base = (fresh.probabilities(method) for method in ("care", "base"))
    assert (care != base).any(axis=1).tolist() == (~shut).tolist()

    assert not cmm_run.has("care")
    asked, stock = [], Passes._record_clip
    monkeypatch.setattr(Passes, "_record_clip", lambda *args: asked.extend(args[1]) or stock(*args))
    later = madlib.record(
        "cmm", data / "cmm", demo, shutil.copytree(cmm_run.folder, tmp_path / "later"), methods=["care"]
    )
    assert sorted(task.question["id"] for task in asked) == sorted(opened(fresh))
    assert later.predict("care").equals(fresh.predict("care"))
    monkeypatch.setattr("madlib.model.load", None)
    madlib.record("cmm", data / "cmm", "demo", later.folder, methods=["care"])


def test_with_a_cutoff_a_shut_gate_is_generated_too(demo, data, tmp_path):
    run = madlib.record("cmm", data / "cmm", demo, tmp_path, methods=["care"], limit=2, plausibility=0.1)
    assert len(run.answers) == len(run.questions) > len(opened(run))


@pytest.mark.parametrize("method", ["dola", "mad-dola"])
def test_dolas_forced_choice_is_its_free_answer_where_that_is_a_letter(demo, data, tmp_path, method):
    predicted = madlib.record("video-mme", data / "video-mme", demo, tmp_path, methods=[method]).predict(method)
    assert predicted["prediction"].tolist() == predicted["text"].tolist()


def test_a_users_gated_method(demo, data, tmp_path):
    class DoubtTheVisualGroup(madlib.GatedMethod):
        def gate(self, evidence):
            return evidence.question["group"] == "visual"

        def gated_logits(self, request, tokens, evidence):
            yield request.branch_logits(tokens, ["a"])["a"]

    run = madlib.record("cmm", data / "cmm", demo, tmp_path, methods=[DoubtTheVisualGroup()])
    rule = run.predict(lambda w, g, evidence: {"a" if evidence.question["group"] == "visual" else "av": 1})
    assert (len(run.answers), run.predict(DoubtTheVisualGroup()).equals(rule)) == (8, True)


def test_on_format_1_care_is_generated_for_every_old_question_and_cad_is_refused(tmp_path):
    tests = Path(__file__).parents[1]
    for name in ("h264.mp4", "mono_16k.wav", "text.mp4"):
        shutil.copy(tests / "media" / name, tmp_path)
    table = Path(shutil.copy(tests / "runs" / "format-1-resumable.csv", tmp_path))
    table.write_text(table.read_text() + "mono_16k.wav,Is it loud?,yes\n")
    out = shutil.copytree(tests / "runs" / "format-1-resumable", tmp_path / "run")
    model = tests / "adapters" / "videollama2" / "checkpoint"
    run = madlib.record("table", table, model, out, dtype="float32", retry=False, methods=["care"])
    generated = run.answers.query("method == 'care'")["id"].tolist()
    assert generated == run.questions["id"][run.recorded[:-1]].tolist()
    assert (run.has("care"), run.predict("care")["text"].notna().sum(), run.has("cad")) == (True, 4, False)


def test_a_strength_is_chosen_on_other_clips(cmm_run):
    options = {0: CAD(lambda_=0), "plain": "base"}
    assert cmm_run.predict(options[0]).equals(cmm_run.predict("mad"))
    chosen, by_gamma = cmm_run.select({g: CAD(lambda_=0, gamma=g) for g in (0.5, 3.0)}), cmm_run.select_gamma([0.5, 3])
    assert (chosen.folds.equals(by_gamma.folds), chosen.score.equals(by_gamma.score)) == (True, True)
    best = max(options, key=lambda name: cmm_run.score(options[name]).loc["overall", "accuracy"])
    assert cmm_run.select(options).best == best


def test_the_ceiling_against_each_branch_and_a_linear_program(model, media, clip_path, tmp_path):
    """With twelve options and only two distinct branches, some letters lie inside the others' hull."""
    letters = list("ABCDEFGHIJKL")
    rows = [(clip, letter) for clip in (clip_path, media / "no_audio.mp4") for letter in letters]
    table = pd.DataFrame(rows, columns=["video", "answer"]).assign(question="Which?", options="|".join("mnopqrstuvwx"))
    run = madlib.record("table", table, model, tmp_path)
    by_branch = sum(run.predict(lambda w, g, b=b: {b: 1})["correct"] for b in BRANCHES) > 0
    by_rule = []
    for question in run.questions.itertuples():
        logits = run.choice_logits(question.id)
        behind = logits.drop(question.label) - logits.loc[question.label]
        by_rule.append(linprog(np.zeros(4), behind, -np.ones(len(behind)), bounds=(None, None)).success)
    found = ceiling(run).query("group == 'overall'").set_index("method")["accuracy"]
    assert found.tolist() == pytest.approx([100 * by_branch.mean(), 100 * np.mean(by_rule)])
    assert 0 < found["any branch"] < found["any linear rule"] < 100


def test_a_rule_is_fitted_to_features_of_the_evidence(demo, cmm_run, tmp_path):
    """The label is what one branch says, and only the row tells which."""
    table = cmm_run.questions[["video_file", "audio_file", "prompt", "label"]].set_axis(COLUMNS, axis="columns")
    table["by_ear"] = np.arange(len(table)) % 3 == 0
    by_ear, by_eye = (cmm_run.predict(lambda w, g, b=b: {b: 1})["prediction"] for b in "av")
    table["answer"] = by_ear.where(table["by_ear"], by_eye)
    run = madlib.record("table", table, demo, tmp_path)

    def told(evidence):
        return {"by_ear": str(evidence.question.get("by_ear")).lower() == "true"}

    fit, blind = fit_rule(run, folds=2, features=told), fit_rule(run, folds=2)
    assert fit.best.to_frame().index.tolist() == ["w_av", "w_v", "w_a", "by_ear"]
    ours, theirs = (run.score(each.best).loc["overall", "accuracy"] for each in (fit, blind))
    assert ours > theirs
    live = demo.ask(table["video"][1], run.questions["prompt"][1], table["audio"][1], fit.best, max_new_tokens=1)
    assert live.text == run.predict(fit.best)["text"][1]
    for bad, cause in ((lambda e: [1], "must return a dict"), (lambda e: {"x": np.nan}, "finite")):
        with pytest.raises(madlib.InputError, match=cause):
            fit_rule(run, features=bad)
