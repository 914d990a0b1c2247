"""Users' text stays text, wherever it is written."""

import csv
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import openpyxl
import pandas as pd
import pytest

import madlib
from madlib.cli import main
from madlib.report import plain_table, plot_accuracies, plot_gamma_curves, results
from madlib.report.figures.saving import save_figure
from madlib.report.latex import latex_text

HOSTILE = "a\x1b[2J\x07\x9b\u202e\uffff\rb"
ACTIVE = re.compile("[\x1b\x07\x9b\u202e\uffff\r]")


@pytest.fixture(scope="module")
def table(clip_path, tmp_path_factory):
    row = {"id": HOSTILE, "video": str(clip_path), "question": "Is\rit?", "answer": "yes", "group": HOSTILE, HOSTILE: 1}
    path = tmp_path_factory.mktemp("hostile") / "t.jsonl"
    path.write_text(json.dumps(row) + json.dumps(row | {"id": f"{HOSTILE}2", "video": f"{HOSTILE}.mp4"}))
    return path


@pytest.fixture(scope="module")
def run(table, demo):
    return madlib.record("table", table, demo, table.parent / "run", allow_missing=True)


def test_no_control_character_reaches_the_terminal(table, run, tmp_path, capsys, caplog):
    command = ["record", "table", str(table), "--model", "demo", "--out", str(tmp_path)]
    assert [main(command), main([*command, "--allow-missing"])] == [1, 0]
    assert [main(["score", str(tmp_path), "--by", name]) for name in ("id", "absent")] == [0, 1]
    said = capsys.readouterr()
    messages = re.sub(r"\r(?=Recording| *\r)|(?<= )\r", "", said.err)  # but for the progress bar's
    shown = repr(results.accuracy_table(results.measured_scores("demo", {"table": run}, ["mad"])))
    for text in (said.out, messages, "".join(caplog.messages), shown):
        assert (ACTIVE.search(text), r"\x1b[2J" in text) == (None, True)


def test_a_figure_is_valid_svg(run, tmp_path):
    scores = results.measured_scores(HOSTILE, {"table": run}, {HOSTILE: "mad"})
    curves = run.sweep({HOSTILE: "mad"}, [1, 2]).assign(benchmark="table")
    for axes in (plot_accuracies(scores), plot_gamma_curves(curves, scores)):
        save_figure(axes, tmp_path, "demo", "figure", HOSTILE)
        plt.close()
        svg = (tmp_path / "demo" / "figure.svg").read_bytes()
        assert (ElementTree.fromstring(svg).tag.endswith("svg"), ACTIVE.search(svg.decode())) == (True, None)


def test_an_export_keeps_each_row_whole(run, tmp_path):
    for name in ("out.csv", "out.xlsx"):
        run.export(tmp_path / name)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [(row["group"], row["prompt"][:6]) for row in csv.DictReader(file)] == [(HOSTILE, "Is\rit?")] * 2
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["C2"].value.startswith(r"a\x1b[2J")


def test_latex_is_ascii_that_shows_the_text():
    assert latex_text("\u03b1 ≥ \u03a9, cafe\u0301 ß") == r"$\alpha$ $\geq$ $\Omega$, caf\'{e} \ss{}"
    assert "U+9E2D" in latex_text("鸭")
    assert latex_text("".join(map(chr, range(0x3000)))).isascii()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_pdflatex_sets_any_text(tmp_path):
    texts = [
        "".join(map(chr, range(first, first + 16))) for first in [*range(0, 0x500, 16), *range(0x2000, 0x2280, 16)]
    ]
    plain_table(pd.DataFrame({"鸭 ≥ \u03b1": texts}), "鸭 ≥ \u03b1 \u00e9 `").save(tmp_path, "t")
    document = r"\documentclass{article}\usepackage{booktabs,adjustbox}\begin{document}\input{t}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1000:]


def test_half_a_character_in_a_question_is_refused(demo, clip_path):
    with pytest.raises(madlib.InputError, match="The question is not valid Unicode"):
        demo.ask(clip_path, "Is it a caf\udce9?")
