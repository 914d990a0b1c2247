"""The notebooks as files: which copy is run, with what parameters, and saving it without losing a user's edit."""

import ast
import hashlib
import json
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat

from madlib.common.errors import InputError
from madlib.common.paths import user_path
from madlib.common.saving import replacing
from madlib.common.shipped import shipped_folder

PATTERN = "[0-9][0-9]_*.ipynb"
LINKED_DATA = "modality_questions.csv"
INJECTED = "injected-parameters"
PAPERMILLS_OWN = {INJECTED, "papermill-error-cell-tag"}  # tags of the cells that an earlier execution added
PATH_PARAMETERS = ("model_name", "data_folder", "runs_folder", "table", "bench_file")
NUMBERS = {"limit": 4, "window": 30.0}  # an example of each number whose default is None


class Notebook:
    """One of madlib's notebooks, as it stands now. Its executed copy is written to `out`/notebooks."""

    def __init__(self, name: str, out: Path) -> None:
        self.name = name
        self.target = out / "notebooks" / name
        self._receipt = out / ".reproduced" / f"{name}.sha256"  # of a copy that holds nothing of the user's own
        self._target_before = _contents(self.target)
        shipped = shipped_folder("notebooks") / name
        if self._target_before is None or self._is_only_output(shipped):
            self.source = next(filter(Path.is_file, (Path("notebooks", name), shipped)))
        else:
            self.source = self.target
        try:
            whole = json.loads(self.source.read_bytes())
            self._contents = whole | {"cells": [cell for cell in whole["cells"] if not PAPERMILLS_OWN & _tags(cell)]}
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{self.source} is not a whole notebook.") from None
        self.defaults = self._parameters()

    def read(self) -> nbformat.NotebookNode:
        """A copy to execute, in a version of the format whose cells may have an id."""
        return nbformat.v4.upgrade(nbformat.reads(json.dumps(self._contents), as_version=4))

    def save(self, executed: bytes) -> Path:
        """Write the executed notebook. If the user saved the target meanwhile, it goes beside that instead."""
        path = self.target
        if _contents(path) != self._target_before:
            path = path.with_name(f"executed-{time.strftime('%Y%m%d-%H%M%S')}-{self.name}")
        with replacing(path.resolve()) as file:
            file.write(executed)
        if path.resolve() != self.source.resolve() and path == self.target:
            self._receipt.parent.mkdir(exist_ok=True)
            self._receipt.write_text(hashlib.sha256(executed).hexdigest())
        return path

    def _is_only_output(self, shipped: Path) -> bool:
        assert self._target_before is not None
        checksum = hashlib.sha256(self._target_before).hexdigest().encode()
        return self._target_before == shipped.read_bytes() or checksum == _contents(self._receipt)

    def _parameters(self) -> dict[str, Any]:
        """The defaults. papermill.inspect_notebook would drop or cut a value with = or # in it, as "ckpt/lr=1e-4"."""
        source = "\n".join("".join(cell["source"]) for cell in self._contents["cells"] if "parameters" in _tags(cell))
        try:
            lines = [line for line in ast.parse(source).body if isinstance(line, ast.Assign)]
            return {ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in lines}
        except (SyntaxError, ValueError):
            raise InputError(f"The parameters cell of {self.source} must hold only plain values.") from None


def find_notebooks(names: Sequence[str], out: Path) -> list[Notebook]:
    """The notebooks with these names or numbers, or all of them."""
    shipped = sorted(shipped_folder("notebooks").glob(PATTERN))
    if not shipped:
        raise InputError("madlib's notebooks are missing. Reinstall it.")
    wanted = {name: [path for path in shipped if _is_called(path, Path(name).stem)] for name in names}
    if unknown := [name for name, paths in wanted.items() if not paths]:
        raise InputError(
            f"There is no notebook {unknown[0]!r}. Choose from {', '.join(path.stem for path in shipped)}."
        )
    chosen = sorted({path for paths in wanted.values() for path in paths}) or shipped
    return [Notebook(path.name, out) for path in chosen]


def copy_notebooks(folder: Path) -> Path:
    """Copy our notebooks into `folder`/notebooks, and the data that they link to, without overwriting any file."""
    for name, pattern in (("notebooks", PATTERN), ("data", LINKED_DATA)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for path in shipped_folder(name).glob(pattern):
            if not (folder / name / path.name).exists():
                shutil.copyfile(path, folder / name / path.name)
    return folder / "notebooks"


def typed_parameters(given: Mapping[str, str], notebooks: Sequence[Notebook]) -> dict[str, Any]:
    """Give each typed value the type of its default. Papermill would make 01162 a number, and accept any name."""
    defaults = {name: value for notebook in notebooks for name, value in notebook.defaults.items() if name != "figures"}
    values = {}
    for name, text in given.items():
        if name not in defaults:
            raise InputError(f"Unknown parameter {name!r}. These notebooks take {', '.join(defaults)}.")
        example = NUMBERS.get(name, "" if defaults[name] is None else defaults[name])
        try:
            is_flag = isinstance(example, bool)
            values[name] = {"true": True, "false": False}[text.lower()] if is_flag else type(example)(text)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"The parameter {name} takes a value such as {example!r}, not {text!r}.") from None
    return values


def from_here(name: str, value: Any) -> Any:
    """Make a path parameter absolute: it was typed in this folder, and the notebooks run in the output folder."""
    if name not in PATH_PARAMETERS or value in ("", "demo"):
        return value
    path = user_path(value).absolute()
    return str(path) if name != "model_name" or path.exists() else value


def _is_called(path: Path, name: str) -> bool:
    number, _, title = path.stem.partition("_")
    return name.zfill(2) == number or name in (path.stem, title)


def _tags(cell: dict[str, Any]) -> set[str]:
    return set(cell["metadata"].get("tags", []))


def _contents(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return None
