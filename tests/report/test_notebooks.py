"""Every notebook, executed: on the demo against what is committed, and on the route of the paper's experiment."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest

import madlib
from madlib.cli import main

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def printed(notebook):
    outputs = [output for cell in nbformat.read(notebook, 4).cells for output in cell.get("outputs", [])]
    return "".join(output.text for output in outputs if output.output_type == "stream")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_reproduce_regenerates_what_is_committed_and_the_same_bytes_again(tmp_path):
    assert main(["reproduce"]) == 0
    figures = contents(tmp_path / "figures" / "demo")
    assert figures.keys() == contents(ROOT / "figures" / "demo").keys()
    tables = [name for name in figures if name.suffix == ".csv"]
    assert len(tables) > 15
    for name in tables:
        ours, committed = (pd.read_csv(folder / "figures" / "demo" / name) for folder in (tmp_path, ROOT))
        pd.testing.assert_frame_equal(ours, committed, rtol=0, atol=1e-4, obj=str(name))
        measured = ours[ours["source"] == "measured"] if "source" in ours else ours
        assert measured[["model", "gamma", "n"]].notna().all(axis=None), name
    for name in (name for name in figures if name.suffix in (".tex", ".svg")):
        text = figures[name].decode()
        if name.suffix == ".svg":  # a comment holds each line of its text
            text = " ".join(re.findall("<!-- (.*?) -->", text))
        assert text.count("no evidence") == ("the model demo" in text), name
    assert len(NOTEBOOKS) == 10
    for notebook in NOTEBOOKS:
        executed = tmp_path / "notebooks" / notebook.name
        assert printed(executed) == printed(notebook) != ""
        assert executed.read_text().count('"image/png"') == notebook.read_text().count('"image/png"') > 0
        assert executed.read_text().count("no evidence about") == (notebook.stem != "08_cost")
        assert str(tmp_path) not in executed.read_text()

    recorded = contents(tmp_path / "runs" / "demo").keys()
    assert main(["reproduce", "main_results", "05_gamma_sensitivity", "--out", "again", "--runs", "runs"]) == 0
    again = contents(tmp_path / "again" / "figures" / "demo")
    assert len(again) > 15
    assert again == {name: figures[name] for name in again}
    assert contents(tmp_path / "runs" / "demo").keys() == recorded


def test_the_papers_experiment_on_a_tiny_checkpoint(checkpoint, data, tmp_path):
    """One benchmark is absent, one has a broken clip, and one was partly recorded before."""
    model = shutil.copytree(checkpoint, tmp_path / "Qwen2.5-Omni-7B")
    folder = shutil.copytree(data, tmp_path / "benchmarks", ignore=shutil.ignore_patterns("worldsense"))
    (folder / "cmm").rename(folder / "CMM")
    (folder / "avhbench" / "videos" / "00001.mp4").write_text("not a video")
    madlib.record("cmm", folder / "CMM", model, tmp_path / "runs" / model.name / "cmm", limit=2)
    for name, limit in (("another", None), ("sampled", 2)):
        madlib.record("cmm", folder / "CMM", "demo", tmp_path / "runs" / name / "cmm", limit=limit)
    for mark in folder.glob("*/demo-world.txt"):  # they stand in for the real ones
        mark.unlink()
    clip = "benchmarks/avhbench/videos/00000.mp4"
    Path("mine.csv").write_text(f"video,question,answer,notes\n{clip},Is it?,yes,\n{clip},What is it?,a dog,long\n")
    parameters = ["-p", "gamma", "2", "-p", "vcd", "true", "-p", "table", "mine.csv"]
    assert main(["reproduce", *"12679", "--model", model.name, "--data", "benchmarks", *parameters]) == 0

    said, figures = "".join(map(printed, sorted(Path("notebooks").iterdir()))), Path("figures", model.name)
    assert "WorldSense, so it is skipped" in said
    assert "4 questions of AVHBench failed" in said
    assert "no evidence" not in said
    assert "The run of sampled on CMM has other questions (4 of these 24 and 0 more)" in said
    assert ("longer answers, 1 of your 2 questions" in said, "Not used: notes." in said) == (True, True)
    own = pd.read_csv(figures / "own_rule_own_clips.csv").query("group == 'overall'")
    assert own.set_index("method")["n"].to_dict() == dict.fromkeys(["base", "mad", "single-stream", "my_rule"], 1)
    assert len(madlib.Run(tmp_path / "runs" / model.name / "modality").weights(4)) == 9
    scores = pd.read_csv(figures / "main_results.csv").query("source == 'measured' and group == 'overall'")
    assert (set(scores["model"]), set(scores["gamma"])) == ({model.name, "another"}, {2})
    assert "γ = 2; n = 24 (CMM)" in (figures / "main_results.svg").read_text()
    assert set(scores.query("model != 'another'")["method"]) == {"base", "vcd", "vcd-extended", "avcd", "mad"}
    compared = pd.read_csv(figures / "main_results_against_paper.csv").set_index(["method", "benchmark", "group"])
    cell = compared.loc["mad", "cmm", "overall"]
    assert (len(compared), cell["published"], cell["covered"]) == (28, 81.4, "no")
    assert cell["difference"] == pytest.approx(cell["measured"] - 81.4)
    successors = pd.read_csv(figures / "successors_paired.csv")
    assert (len(successors), (successors["p"] >= successors["uncorrected_p"]).all()) == (16, True)
    reruns = pd.read_csv(figures / "main_results_reruns.csv").set_index(["method", "dataset", "group"])
    assert reruns.loc["mad", "CMM", "audio"][["lowest", "highest", "agrees"]].tolist() == [75.5, 84.3, "no"]
    assert {"omnibench", "music-avqa"} == set(
        pd.read_csv(figures / "general_avqa.csv").query("source == 'measured'")["benchmark"]
    )


def test_the_tour_runs_on_a_model_that_cannot_hear_and_any_cell_can_be_run_again(folders):
    assert main(["lab", "--copy-only"]) == 0
    notebook = nbformat.read(path := "notebooks/00_tour.ipynb", 4)
    later = [cell for cell in notebook.cells if cell.cell_type == "code"][:2:-1]
    notebook.cells += [nbformat.v4.new_code_cell(cell.source) for cell in later if "study.save" not in cell.source]
    notebook.cells.append(nbformat.v4.new_code_cell("report.plot_given(model, clip, answer)\nprint(answer.weights.a)"))
    nbformat.write(notebook, path)
    assert main(["reproduce", "00", "--model", str(folders["sighted"]), "--limit", "1"]) == 0
    assert printed(path).endswith("0.0\n")


def test_with_no_benchmark_at_all_each_is_named_and_skipped(tmp_path):
    (tmp_path / "empty").mkdir()
    assert main(["reproduce", *"124569", "--data", "empty"]) == 0
    assert all("so it is skipped" in printed(notebook) for notebook in Path("notebooks").iterdir())
    assert set(pd.read_csv("figures/demo/main_results.csv")["source"]) == {"published"}


def test_plain_papermill_runs_a_notebook_on_its_own(data, tmp_path):
    shutil.copytree(data / "cmm", tmp_path / "mine" / "cmm")
    command = [sys.executable, "-m", "papermill", ROOT / "notebooks" / "05_gamma_sensitivity.ipynb", "out.ipynb"]
    subprocess.run([*command, "-p", "data_folder", "mine", "-p", "gamma", "1.5"], check=True, capture_output=True)
    assert re.search(r"CMM: base .* MAD at 1\.5", printed("out.ipynb"))
    assert Path("figures/demo/gamma_sensitivity.pdf").is_file()


def test_every_link_of_a_notebook_leads_somewhere_under_madlib_lab():
    assert main(["lab", "--copy-only", "--port", "8000"]) == 0
    text = "".join(
        cell.source for path in NOTEBOOKS for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown"
    )
    links = set(re.findall(r"\]\((?!http)(.*?)\)", text))
    assert "../data/modality_questions.csv" in links
    assert [link for link in links if not Path("notebooks", link).is_file()] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-p", "gama", "1"], "Unknown parameter 'gama'"),
        (["-p", "gamma", "high"], "gamma takes a value such as 2.5"),
        (["-p", "folds", "2.5"], "folds takes a value such as 5"),
        (["02", "-p", "folds", "3"], "Unknown parameter 'folds'"),
        (["42"], "no notebook '42'"),
    ],
)
def test_unknown_or_mistyped_parameters_are_refused(arguments, cause, capsys):
    assert main(["reproduce", *arguments]) == 1
    assert cause in capsys.readouterr().err


def test_a_users_copy_is_run_and_its_failure_loses_nothing(tmp_path, capsys):
    assert main(["lab", "--copy-only"]) == 0
    notebook = nbformat.read("notebooks/08_cost.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell("1 / 0"))
    nbformat.write(notebook, "notebooks/08_cost.ipynb")
    Path("figures/demo").mkdir(parents=True)
    Path("figures/demo/cost.pdf").write_text("the earlier figure")
    before = contents(tmp_path)
    assert (main(["lab", "--copy-only"]), main(["reproduce", "08"])) == (0, 1)
    assert re.search(r"08_cost.ipynb failed at In \[\d\]: ZeroDivisionError", capsys.readouterr().err)
    assert contents(tmp_path) == before
