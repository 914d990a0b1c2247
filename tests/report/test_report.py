"""Tables, outside a notebook."""

import re
from pathlib import Path

import pandas as pd
import pytest

import madlib
from madlib.benchmarks import read_benchmark
from madlib.report import by_question, outcomes, plain_table, reported, results
from madlib.report.lens import logit_lens
from madlib.report.tables import fixed

HOSTILE = "<script>x</script> $\\frac{ & 50% _a_"


def test_half_rounds_up_as_in_the_paper():
    assert [fixed(value) for value in (82.25, 100 * 329 / 400, 0.05, -0.04)] == ["82.3", "82.3", "0.1", "0.0"]


def test_text_stays_text_in_html_latex_and_csv(tmp_path):
    table = plain_table(pd.DataFrame({"question": [HOSTILE, "=1+1", "[x]"]}), HOSTILE)
    table.save(tmp_path, "t")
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


def test_labels_are_raw_latex_and_data_stays_escaped():
    numbers = pd.DataFrame({"method": ["mad", "vcd-extended", "my_rule"], "said": ["mad", "$x$", "a"], "gamma": 1.5})
    table = plain_table(numbers, "", label_columns=2).with_labels({"gamma": r"$\gamma$", "my_rule": r"\textsc{Ours}"})
    assert [line for line in table.to_latex("t").splitlines() if "&" in line] == [
        r"method & said & $\gamma$ \\",
        r"MAD & mad & 1.5 \\",
        r"VCD-Extended & \$x\$ & 1.5 \\",
        r"\textsc{Ours} & a & 1.5 \\",
    ]
    assert "<script>" not in table.with_labels({"said": HOSTILE})._repr_html_()


def test_the_best_is_bold_within_each_source_and_model(cmm_run):
    measured = results.measured_scores("demo", {"cmm": cmm_run}, {"a": "base", "b": "mad", "c": "mad"})
    scores = results.joined(measured, results.published_scores(["cmm"], ["base", "mad"])).query("group == 'overall'")
    rows = results.accuracy_table(scores).bold_best().to_latex("t").splitlines()
    assert [row.count("textbf") for row in rows if row.startswith(("measured", "published"))] == [0, 1, 1, 0, 1, 0, 1]

    losses = plain_table(pd.DataFrame({"name": list("abc"), "loss": [-0.5, 10.0, 9.0], "n": [1, 2, 3]}), "")
    assert re.findall("<b>(.*?)</b>", losses.bold_best()._repr_html_()) == ["10.0"]
    assert re.findall("<b>(.*?)</b>", losses.bold_best(["loss"], lowest=True)._repr_html_()) == ["\N{MINUS SIGN}0.5"]
    with pytest.raises(madlib.InputError, match="no column of scores called 'name'"):
        losses.bold_best(["name"])


def test_by_question_agrees_with_the_paired_test(cmm_run):
    questions = by_question({"cmm": cmm_run}, ["base", "mad", "avcd"], gamma=1)
    compared = cmm_run.compare("mad", gamma=1).loc["overall"]
    assert (outcomes(questions, "mad") == "fixed").sum() == compared["fixed"] > 0
    assert set(outcomes(questions, "avcd")) == {"unchanged"}  # it is not recorded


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
