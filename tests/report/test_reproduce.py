"""`madlib reproduce` on a real study: users' edits, kills, options, ranks and copied runs."""

import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest
import torch

import madlib
from madlib.cli import main
from madlib.report import Study

COST = "notebooks/08_cost.ipynb"


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rewrite(path, *sources, **metadata):
    """A user's edit, which keeps only the parameters so that it runs quickly."""
    notebook = nbformat.read(path, 4)
    kept = [cell for cell in notebook.cells if cell.id == "parameters"]
    notebook.cells = kept + [nbformat.v4.new_code_cell(source, metadata={"mine": 1}) for source in sources]
    notebook.metadata.update(metadata)
    nbformat.write(notebook, path)


def last_cell(path):
    return nbformat.read(path, 4).cells[-1]


def test_the_output_folders_own_notebook_is_run_and_keeps_its_metadata():
    assert (main(["lab", "--copy-only"]), main(["lab", "mine", "--copy-only"])) == (0, 0)
    rewrite(f"mine/{COST}", "print('mine')", jupytext={"formats": "ipynb,py"})
    assert main(["reproduce", "08", "--out", "mine"]) == 0
    cell = last_cell(f"mine/{COST}")
    assert (cell.outputs[0].text, cell.metadata) == ("mine\n", {"mine": 1})
    assert nbformat.read(f"mine/{COST}", 4).metadata.jupytext == {"formats": "ipynb,py"}


def test_an_earlier_output_does_not_hide_a_later_edit():
    assert main(["lab", "--copy-only"]) == 0
    for word in ("first", "second"):
        rewrite(COST, f"print('{word}')")
        assert main(["reproduce", "08", "--out", "run{a}"]) == 0
        assert last_cell(f"run{{a}}/{COST}").outputs[0].text == f"{word}\n"


def test_a_save_made_while_it_runs_is_kept(capsys):
    assert main(["lab", "--copy-only"]) == 0
    rewrite(COST, f"print(open({COST!r}, 'a').write(' '))")
    saved = Path(COST).read_text() + " "
    assert main(["reproduce", "08"]) == 0
    [executed] = Path("notebooks").glob("executed-*")
    assert (Path(COST).read_text(), last_cell(executed).outputs[0].text) == (saved, "1\n")
    assert executed.name in capsys.readouterr().err


def test_one_notebooks_failure_keeps_the_others(capsys):
    assert main(["lab", "--copy-only"]) == 0
    rewrite("notebooks/00_tour.ipynb", "1 / 0")
    assert main(["reproduce", "00", "08"]) == 1
    assert "00_tour.ipynb failed at In [3]: ZeroDivisionError" in capsys.readouterr().err
    assert Path("figures/demo/cost.pdf").is_file()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_killing_it_leaves_no_process(number):
    assert main(["lab", "--copy-only"]) == 0
    rewrite(COST, "import time; open('started', 'w'); time.sleep(600)")
    program = (
        "import signal, sys, madlib.cli; signal.signal(2, signal.default_int_handler); madlib.cli.main(sys.argv[1:])"
    )
    with subprocess.Popen([sys.executable, "-c", program, "reproduce", "08"], stderr=subprocess.DEVNULL) as process:
        while not Path("started").exists() and process.poll() is None:
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
    _, alive = psutil.wait_procs(children, timeout=5)
    assert (len(children), [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]) == (1, [])


def test_an_older_copy_that_would_ignore_a_limit_is_refused(capsys):
    assert main(["lab", "--copy-only"]) == 0
    Path(COST).write_text(re.sub(r'"limit = None.*', "", Path(COST).read_text()))
    assert main(["reproduce", "03", "08", "--limit", "2"]) == 1
    assert "08_cost.ipynb has no parameter limit" in capsys.readouterr().err


def test_a_sample_is_planned_recorded_labelled_and_later_completed(data, capsys):
    shutil.copytree(data / "cmm", "sets/cmm")
    options = ["--limit", "1", "--dtype", "float16", "--distortion", "noise", "--window", "1.5", "--device", "cpu"]
    assert main(["reproduce", "05", "07", "--data", "sets", *options]) == 0
    said, run = capsys.readouterr().err, madlib.Run("runs/demo/cmm")
    plan = r"CMM: 2 questions on 1 clip, 2 to record.*AVHBench: not found.*Memory: .* in float16.*Recording cmm: 100%"
    assert re.search(plan, said, re.DOTALL)
    assert (len(run.settings["queries"]), run.has("avcd"), run.has("vcd")) == (1, False, False)
    how = "in float16, with noise in place of removal, with the first 1.5 s of each clip"
    assert f"{how}, with a sample of 1 clip" in Path("figures/demo/gamma_grid.tex").read_text()

    study = Study("demo", "sets")
    assert (len(study.runs("cmm")["cmm"].recorded), f"{how}. " in study.credit) == (24, True)
    assert len(Study("demo", "sets", limit=1).runs("cmm")["cmm"].questions) == 2
    assert len(madlib.Run("runs/demo/cmm").recorded) == 24


def test_figures_come_before_avcd_and_each_failure_is_retried_once(data, monkeypatch, capsys):
    from madlib.runs.passes import Passes

    shutil.copytree(data / "worldsense", "sets/worldsense")
    Path("sets/worldsense/videos/demo0000.mp4").write_text("not a video")
    assert main(["lab", "--copy-only"]) == 0
    replay = "from madlib.report import Study\n"
    replay += "print(Study.from_parameters(globals()).runs(benchmarks)[benchmarks].has('avcd'))"
    rewrite(path := "notebooks/02_main_results.ipynb", replay)
    clips, stock = [], Passes._record_clip

    def record_clip(self, tasks, read):
        shown = [output.text.split()[-1] for output in last_cell(path).outputs]
        clips.append((tasks[0].question["video"][-5], [(each.name, each.gamma) for each in tasks[0].methods], shown))
        return stock(self, tasks, read)

    monkeypatch.setattr(Passes, "_record_clip", record_clip)
    command = ["reproduce", "02", "--data", "sets", "-p", "benchmarks", "worldsense"]
    assert main([*command, "-p", "avcd", "false"]) == 0
    assert [(clip, answers) for clip, answers, _ in clips] == [("0", []), ("1", [])]
    rewrite(path, replay)
    clips.clear()
    assert main(command) == 0
    assert clips == [("0", [], []), ("1", [("avcd", None)], ["False"])]
    assert last_cell(path).outputs[0].text.endswith("True\n")
    said = capsys.readouterr().err
    assert ("0 to record; 3 failed, to retry; then avcd" in said, said.count("Recording worldsense:   0%")) == (True, 3)


def test_a_notebook_retries_what_ran_out_of_memory_but_not_a_broken_clip(demo, data, monkeypatch):
    shutil.copytree(data / "worldsense", "sets/worldsense")
    Path("sets/worldsense/videos/demo0000.mp4").write_text("not a video")

    def exhaust(*_):
        raise torch.OutOfMemoryError

    with demo.adapter.network.lm_head.register_forward_hook(exhaust):
        assert len(madlib.record("worldsense", "sets/worldsense", demo, "runs/demo/worldsense").failures) == 6
    assert len(Study("demo", "sets").runs("worldsense")["worldsense"].failures) == 3
    monkeypatch.setattr("madlib.model.load", None)
    assert len(Study("demo", "sets").runs("worldsense")["worldsense"].failures) == 3


def test_under_torchrun_the_ranks_record_and_the_first_makes_the_figures(data, cmm_run):
    shutil.copytree(data / "cmm", "sets/cmm")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, *launcher, "-m", "madlib", "reproduce", "02", "--data", "sets"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (result.stderr.count("Plan for"), result.stderr.count("rank 1 of 2:   0%")) == (1, 2)
    scores = pd.read_csv("figures/demo/main_results.csv").query("source == 'measured' and group == 'overall'")
    assert (scores["method"].tolist(), scores["failed"].sum()) == (["base", "vcd-extended", "avcd", "mad"], 0)
    assert scores["accuracy"].iloc[-1] == pytest.approx(cmm_run.score().loc["overall", "accuracy"])


def test_a_run_is_not_given_to_another_checkpoint_of_the_same_name(checkpoint, data):
    first, other = (shutil.copytree(checkpoint, Path(place, "final")) for place in "ab")
    (other / "model.safetensors").write_bytes((other / "model.safetensors").read_bytes()[:-1] + b"\1")
    madlib.record("worldsense", data / "worldsense", first, "runs/final/worldsense")
    assert Study(str(first)).runs("worldsense")
    for name in (str(other), "someone/final"):
        with pytest.raises(madlib.InputError, match="was recorded with model"):
            Study(name).runs("worldsense")


def test_copied_runs_give_every_figure_that_needs_neither_model_nor_media(checkpoint, data, capsys):
    model = shutil.copytree(checkpoint, Path("cluster", "weights").absolute())
    for name in ("cmm", "avhbench"):
        shutil.copytree(data / name, f"cluster/sets/{name}")
        madlib.record(name, f"cluster/sets/{name}", model, f"cluster/runs/weights/{name}", limit=3)
    shutil.rmtree("cluster/runs/weights/avhbench/logits")  # as if it had been killed
    shutil.copytree("cluster/runs", "runs")
    shutil.rmtree("cluster")
    assert main(["reproduce", "00", "02", "07", "09", "--model", "weights", "--data", "sets"]) == 0
    said = capsys.readouterr().err
    for lacking in (
        "00_tour.ipynb needs the model",
        "AVHBench lacks",
        "avcd is not recorded",
        "your table cannot be",
        "secret is not recorded",
        "The view of the layers",
    ):
        assert lacking in said
    for name in ("main_results", "own_rule"):
        scores = pd.read_csv(f"figures/weights/{name}.csv").query("source == 'measured'")
        assert (set(scores["benchmark"]), scores["failed"].sum()) == ({"cmm"}, 0)
    assert "a sample of 3 clips" in Path("figures/weights/main_results.tex").read_text()


def test_a_model_that_does_not_exist_is_an_error(data, capsys):
    assert main(["reproduce", "03", "--model", "./absent", "--data", str(data)]) == 1
    assert "no config.json" in capsys.readouterr().err


def test_an_earlier_demo_models_runs_are_left_as_they_are(data):
    shutil.copytree(data / "cmm", "sets/cmm")
    earlier = madlib.record("cmm", "sets/cmm", "demo", "runs/demo/cmm", methods=["avcd"])
    described = earlier.folder / "run.json"
    described.write_text(described.read_text().replace(earlier.settings["revision"], "0" * 20))
    before = {path: path.read_bytes() for path in Path("runs/demo").rglob("*.*")}
    assert main(["reproduce", "02", "--data", "sets", "-p", "avcd", "false"]) == 0
    assert {path: path.read_bytes() for path in Path("runs/demo").rglob("*.*")} == before
    assert Path(f"runs/demo-{earlier.settings['revision'][:8]}/cmm/run.json").is_file()
    scores = pd.read_csv("figures/demo/main_results.csv").query("source == 'measured'")
    assert (set(scores["model"]), "avcd" in set(scores["method"])) == ({"demo"}, False)


def test_it_ends_only_its_own_kernels():
    with subprocess.Popen([sys.executable, "-c", "input()", "ipykernel_launcher"], stdin=subprocess.PIPE) as mine:
        assert main(["reproduce", "08"]) == 0
        mine.communicate(b"\n")
    assert mine.returncode == 0
