"""The widgets' logic, with no browser."""

import html
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import madlib
from madlib.demo import Scene
from madlib.report import Explorer, RunBrowser

HOSTILE = "<script>x</script> $\\frac{ & 50% _a_"


def answer_shown(widget):
    marked = re.search("Answer: <b>(.*?)</b>", widget.controls.view.value, re.DOTALL)[1]
    return html.unescape(re.sub(" ?<del.*?</del>|</?mark.*?>", "", marked, flags=re.DOTALL))


def test_the_explorers_sliders_give_the_live_answer_without_the_model(demo, tmp_path, monkeypatch):
    path, question = Scene("duck", "dog", sound_clarity=0.1).write(tmp_path / "a.mp4"), "Do you hear a duck quacking?"
    settings = [("base", 1), ("mad", 0), ("mad", 9), ("argmax", 2), ("single-stream", 2)]
    live = [demo.ask(path, question, method=method, gamma=gamma).text for method, gamma in settings]
    explorer, shown = Explorer(demo, path, question), []
    monkeypatch.setattr(demo.adapter, "decoder", None)
    for explorer.controls.method.value, explorer.controls.gamma.value in settings:
        shown.append(answer_shown(explorer))
    assert (shown, set(live)) == (live, {"Yes", "No"})
    explorer.controls.weights[0].value = 1  # single-stream now picks both streams
    assert answer_shown(explorer) == live[0]
    assert explorer.static().count("<img") == 4


def test_the_explorer_takes_a_benchmarks_question_and_shows_a_refusal(demo, cmm_run):
    explorer = Explorer(demo, run=cmm_run)
    explorer.picker.index = 3
    assert (answer_shown(explorer), "<video" in explorer.media.value) == (cmm_run.predict()["text"][3], True)
    explorer.clip.value = explorer.question.value = HOSTILE
    explorer.button.click()
    assert ("cannot be opened" in explorer.given.value, "<script>" in explorer.static()) == (True, False)


@pytest.mark.parametrize("gamma", [2.5, 0.3])
def test_the_browser_lists_what_was_fixed_and_broken(cmm_run, gamma):
    browser = RunBrowser(cmm_run)
    browser.gamma.value = gamma
    mad, base = (cmm_run.predict(method, gamma)["correct"] for method in ("mad", "base"))
    assert (mad & ~base).any()
    for browser.filter.value, expected in (("broken", base & ~mad), ("all", mad | True), ("fixed", mad & ~base)):
        assert [row for _, row in browser.questions.options] == list(expected.index[expected])
    assert answer_shown(browser) == cmm_run.predict("mad", gamma)["text"][browser.questions.value]


def test_the_browser_shows_why_a_question_failed(demo, clip_path, tmp_path):
    shutil.copy(clip_path, tmp_path / "a.mkv")
    (tmp_path / "<b>.mp4").write_text("not a video")
    (tmp_path / "t.csv").write_text(f"video,question,answer\na.mkv,Is it?,no\n<b>.mp4,{HOSTILE},no")
    browser = RunBrowser(madlib.record("table", tmp_path / "t.csv", demo, tmp_path / "run"))
    browser.filter.value = "failed"
    assert "It failed" in browser.static()
    assert not re.search("<script>|<b>.mp4", browser.static())


def test_weights_set_by_hand_hold_until_the_question_changes(demo, tmp_path):
    path, question = Scene("dog", "bell").write(tmp_path / "a.mp4"), "Describe what you hear."
    explorer = Explorer(demo, path, question)
    explorer.controls.weights[1].value = 1
    explorer.controls.weights[2].value = 0
    by_hand = demo.ask(path, question, method=lambda w, gamma: madlib.fusion.mad(madlib.Weights(0, 1, 0), gamma))
    for _ in range(2):
        explorer.button.click()
        assert answer_shown(explorer) == by_hand.text != demo.ask(path, question).text
    explorer.question.value = "What do you hear?"
    explorer.button.click()
    assert answer_shown(explorer) == demo.ask(path, "What do you hear?").text
    assert "the model's weights" in explorer.static()


def test_a_long_answer_is_whole_with_every_departure_marked_and_a_cut_is_named(model, clip_path):
    explorer = Explorer(model, clip_path)
    explorer.question.value = "Describe it."
    explorer.tokens.value = 40
    explorer.button.click()
    live = model.ask(clip_path, "Describe it.", max_new_tokens=40)
    departures = sum(step.chosen.token != step.branches["av"].token for step in live.steps)
    assert answer_shown(explorer) == live.text
    assert explorer.static().count("<mark") == departures > 0
    assert "raise Max tokens" in explorer.static()


def test_a_path_from_python_starts_here_and_a_typed_one_from_the_project(demo, tmp_path, monkeypatch):
    Scene("duck", "dog").write(tmp_path / "notebooks" / "a.mp4")
    Scene("cat", "cat").write(tmp_path / "a.mp4")
    monkeypatch.chdir(tmp_path / "notebooks")
    explorer = Explorer(demo, "a.mp4", "Do you see a duck?")
    assert (explorer.clip.value, answer_shown(explorer)) == ("notebooks/a.mp4", "Yes")
    explorer.clip.value = ' "a.mp4" '
    explorer.button.click()
    assert answer_shown(explorer) == "No"


def test_sound_alone_and_an_odd_sized_still_are_shown(demo, tmp_path):
    sound = Scene(None, "dog").write(tmp_path / "a.mp4")
    Image.fromarray(np.zeros((31, 77, 3), np.uint8)).save(tmp_path / "a.png")
    shown = [Explorer(demo, path, "What is it?").media.value for path in (sound, tmp_path / "a.png")]
    assert [("<audio" in each, "<img" in each) for each in shown] == [(True, False), (False, True)]


def test_the_browser_gives_what_is_known_of_long_replies_and_of_generated_methods(demo, tmp_path):
    path = Scene("dog", "bell").write(tmp_path / "a.mp4")
    rows = {"video": path, "question": ["Do you hear a dog?", "Describe what you hear."], "answer": ["no", None]}
    run = madlib.record("table", pd.DataFrame(rows), demo, tmp_path / "run", methods=["base", "mad", "dola"])
    browser = RunBrowser(run)
    browser.filter.value = "all"
    browser.picker.search.value = "DESCRIBE"
    browser.questions.index = 0
    for browser.method.value in ("dola", "mad"):
        assert answer_shown(browser) == run.predict(browser.method.value)["text"][1]
    browser.gamma.value = 1
    assert (answer_shown(browser), "only the first token" in browser.static()) == ("I", True)
    assert "n = 1;" in browser.summary.value
