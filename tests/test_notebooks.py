from pathlib import Path

import nbformat
import pytest

from madlib.cli import main

ROOT = Path(__file__).parents[1]


def printed(notebook):
    outputs = [output for cell in nbformat.read(notebook, 4).cells for output in cell.get("outputs", [])]
    return "".join(output.text for output in outputs if output.output_type == "stream")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_reproduce_regenerates_what_is_committed_and_the_same_bytes_again(tmp_path):
    assert main(["reproduce"]) == main(["reproduce", "--out", "again"]) == 0
    assert contents(tmp_path / "figures") == contents(tmp_path / "again" / "figures")
    assert contents(tmp_path / "figures" / "demo").keys() == contents(ROOT / "figures" / "demo").keys()
    notebooks = sorted((ROOT / "notebooks").glob("*.ipynb"))
    assert notebooks
    for notebook in notebooks:
        executed = tmp_path / "notebooks" / notebook.name
        assert printed(executed) == printed(notebook)
        assert executed.read_text().count('"image/png"') == executed.read_text().count("save_figure(")


def test_the_tour_runs_on_another_model(checkpoint, tmp_path):
    assert main(["reproduce", "--model", str(checkpoint)]) == 0
    assert (tmp_path / "figures" / checkpoint.name / "tour_branches.pdf").is_file()
    assert "demo" not in printed(tmp_path / "notebooks" / "00_tour.ipynb")


def test_a_users_copy_is_run_and_its_failure_loses_nothing(tmp_path, capsys):
    notebook = nbformat.read(ROOT / "notebooks" / "00_tour.ipynb", 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("1 / 0"))
    (tmp_path / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / "notebooks" / "00_tour.ipynb")
    before = contents(tmp_path)
    assert main(["reproduce"]) == 1
    assert "00_tour.ipynb failed at In [1]: ZeroDivisionError" in capsys.readouterr().err
    assert contents(tmp_path) == before
