"""Executing the notebooks through Papermill."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import papermill

from madlib.errors import InputError, first_line

PACKAGE = Path(__file__).parents[1]
PATTERN = "[0-9][0-9]_*.ipynb"
INJECTED = "injected-parameters"  # Papermill's tag


def find_notebooks() -> list[Path]:
    """Ours, from a wheel or a checkout. A copy in ./notebooks is run in its place, so edits to it are never lost."""
    home = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"
    shipped = sorted(home.glob(PATTERN))
    if not shipped:
        raise InputError(f"There are no notebooks in {home}. Reinstall madlib.")
    return [copy if (copy := Path("notebooks", path.name)).is_file() else path for path in shipped]


def execute_notebooks(out: Path, model: str | None = None) -> None:
    """Write `out`/notebooks and `out`/figures. Nothing there changes unless every notebook succeeds."""
    if model and model != "demo" and Path(model).expanduser().exists():
        model = str(Path(model).expanduser().resolve())  # the notebooks run in another folder
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:
        (executed := Path(scratch, "notebooks")).mkdir()
        for source in find_notebooks():
            _execute(source, executed / source.name, model, Path(scratch))
        for folder in ("notebooks", "figures"):
            if Path(scratch, folder).is_dir():
                shutil.copytree(Path(scratch, folder), out / folder, dirs_exist_ok=True)


def _execute(source: Path, target: Path, model: str | None, folder: Path) -> None:
    notebook = nbformat.read(source, as_version=4)
    # An earlier run's parameters would override the notebook's own.
    notebook.cells = [cell for cell in notebook.cells if INJECTED not in cell.metadata.get("tags", ())]
    try:
        notebook = papermill.execute_notebook(
            notebook,
            str(target),
            parameters={"model_name": model} if model else {},
            kernel_name="python3",
            cwd=str(folder),
            progress_bar={"desc": source.stem, "unit": "cell"},
            request_save_on_cell_execute=False,
            extra_arguments=["--IPKernelApp.log_level=ERROR"],
        )
    except papermill.PapermillExecutionError as error:
        cause = error.evalue if error.ename == InputError.__name__ else f"{error.ename}: {error.evalue}"
        raise InputError(f"{source.name} failed at In [{error.exec_count}]: {first_line(cause)}.") from None
    nbformat.write(_without_run_details(notebook), target)


def _without_run_details(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """Timings, paths and random ids would make every run a change to commit."""
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        tags = cell.metadata.get("tags")
        cell.metadata = {"tags": tags} if tags else {}
        if tags == [INJECTED]:
            cell.id = INJECTED
    return notebook
