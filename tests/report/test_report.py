"""Tables, figures and widgets, outside a notebook."""

import re
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import madlib
from madlib.benchmarks import read_benchmark
from madlib.demo import Scene
from madlib.report import Explorer, RunBrowser, plain_table, plot_accuracies, reported, results
from madlib.report.lens import logit_lens
from madlib.report.style import save_figure
from madlib.report.tables import fixed

HOSTILE = "<script>x</script> $\\frac{ & 50% _a_"


def answer_shown(widget):
    return re.search("Answer: <b>(.*?)</b>", widget.controls.view.value)[1]


def test_half_rounds_up_as_in_the_paper():
    assert [fixed(value) for value in (82.25, 100 * 329 / 400, 0.05, -0.04)] == ["82.3", "82.3", "0.1", "0.0"]


def test_text_stays_text_in_html_latex_and_csv(tmp_path):
    table = plain_table(pd.DataFrame({"question": [HOSTILE, "=1+1", "[x]"]}), HOSTILE).save(tmp_path, "t", "")
    assert "<script>" not in table._repr_html_()
    latex = (tmp_path / "t.tex").read_text()
    assert (
        latex.count(
            r"\textless{}script\textgreater{}x\textless{}/script\textgreater{} \$\textbackslash{}frac\{ \& 50\% \_a\_"
        )
        == 2
    )
    assert "{[}x{]}" in latex
    assert pd.read_csv(tmp_path / "t.csv")["question"].tolist() == [HOSTILE, "'=1+1", "[x]"]


def test_a_figure_has_its_printed_size_truetype_fonts_and_labels_that_stay_text(cmm_run, tmp_path):
    figure = plot_accuracies(results.measured_scores("demo", {"cmm": cmm_run}, {"$\\frac{$": "mad"}))
    save_figure(figure, tmp_path, "maker/model", "scores", "Measured.")
    plt.close(figure)
    pdf = (tmp_path / "model" / "scores.pdf").read_bytes()
    assert (b"/MediaBox [ 0 0 495 " in pdf, b"/CIDFontType2" in pdf, b"/Type3" in pdf) == (True, True, False)


def test_our_modality_questions_are_paired_with_a_hundred_short_videos(data, tmp_path):
    rows = pd.read_parquet(data / "video-mme" / "videomme").sample(400, replace=True, random_state=0)
    rows = rows.assign(videoID=[f"v{index}" for index in range(400)], duration=["short", "long"] * 200)
    rows.to_parquet(tmp_path / "test-00000-of-00001.parquet")
    questions = pd.DataFrame(map(vars, read_benchmark("modality", tmp_path).questions))
    assert questions.groupby("group")["video"].nunique().to_dict() == {"audio": 100, "audio-visual": 100, "visual": 100}
    assert (questions["video"].nunique(), questions["prompt"].nunique()) == (100, 300)
    assert set(questions["video"]) < {f"v{index}.mp4" for index in range(0, 400, 2)}
    assert set(pd.read_csv(Path(__file__).parents[2] / "data" / "modality_questions.csv")["origin"]) == {
        "model-labelled"
    }


def test_the_explorers_sliders_give_the_live_answer_without_the_model(demo, tmp_path, monkeypatch):
    path, question = Scene("duck", "dog", sound_clarity=0.1).write(tmp_path / "a.mp4"), "Do you hear a duck quacking?"
    settings = [("base", 1), ("mad", 0), ("mad", 9), ("argmax", 2), ("single-stream", 2)]
    live = [demo.ask(path, question, method=method, gamma=gamma).text for method, gamma in settings]
    explorer, shown = Explorer(demo, path, question), []
    monkeypatch.setattr(demo.adapter, "decoder", None)
    for explorer.controls.method.value, explorer.controls.gamma.value in settings:
        shown.append(answer_shown(explorer))
    assert (shown, set(live)) == (live, {"Yes", "No"})
    explorer.controls.weights[0].value, explorer.controls.weights[2].value = (
        1,
        0,
    )  # single-stream now picks both streams
    assert answer_shown(explorer) == live[0]
    assert explorer.static().count("<img") == 4


def test_the_explorer_takes_a_benchmarks_question_and_shows_a_refusal(demo, cmm_run):
    explorer = Explorer(demo, run=cmm_run)
    explorer.picker.index = 3
    assert (answer_shown(explorer), "<audio" in explorer.given.value) == (cmm_run.predict()["text"][3], True)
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


def test_holms_correction():
    table = results.corrected(pd.DataFrame({"p": [0.01, 0.04, 0.03, 0.005, 0.6, 0.7]}))
    assert table["p"].tolist() == pytest.approx([0.05, 0.12, 0.12, 0.03, 1, 1])


def test_a_measured_score_stands_only_beside_reruns_of_its_own_model_and_benchmark():
    cell = {"source": "measured", "model": "VideoLLaMA2.1-7B-AV", "method": "mad", "dataset": "CMM", "group": "audio"}
    scores = pd.DataFrame([cell | {"accuracy": 80, "low": 77, "high": high} for high in (82.2, 82.4)])
    assert reported.reruns(scores)[["lowest", "highest", "agrees"]].to_numpy().tolist() == [
        [82.3, 84.3, "no"],
        [82.3, 84.3, "yes"],
    ]
    for other in ({"dataset": "Demo CMM"}, {"model": "demo"}):
        assert reported.reruns(scores.assign(**other)).equals(reported.reruns())


def test_the_lens_ends_at_each_branchs_own_answer(demo, cmm_run):
    question = cmm_run.question(0)
    lens = logit_lens(demo, question["video_file"], question["prompt"], ("yes", "no"), audio=question["audio_file"])
    last = lens.query("layers == layers.max()")["yes"].tolist()
    expected = [cmm_run.probabilities(lambda w, g, b=b: {b: 1})["yes"].iloc[0] for b in ("av", "v", "a", "t")]
    assert (last[:4], len(set(last))) == (pytest.approx(expected, abs=1e-5), 6)
