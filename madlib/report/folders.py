"""Where a study's data and runs are."""

import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from madlib.benchmarks.reading import DEMO_WORLD_MARK
from madlib.benchmarks.sheets import plain
from madlib.common.errors import InputError
from madlib.common.hub import DEMO_FOLDER
from madlib.common.paths import user_path
from madlib.common.saving import model_folder
from madlib.demo import benchmarks as demo_world
from madlib.report.parameters import DEMO, Need, StudyOptions
from madlib.runs.digests import FileDigests
from madlib.runs.store import Store


def project_path(name: str, start: Path) -> Path:
    """Resolve a path from the project's folder: `start`, or its parent if `start` is called notebooks."""
    return (start.parent if start.name == "notebooks" else start) / user_path(name)


class Folders:
    def __init__(self, options: StudyOptions, start: Path) -> None:
        self._start = start
        self.model_name = options.model_name
        if options.model_name != DEMO and (named := project_path(options.model_name, start)).is_dir():
            self.model_name = os.path.normpath(named)
        self.all_runs = project_path(options.runs_folder, start)
        self.own_runs = model_folder(self.all_runs, self.model_name)
        if options.model_name == DEMO and any(map(_is_of_another_demo, self.earlier_runs())):
            self.own_runs = self.all_runs / f"{DEMO}-{_demo_revision()[:8]}"

        data = options.data_folder or (DEMO if options.model_name == DEMO else "data")
        self.in_demo_world = data == DEMO
        self._data = project_path(data, start)
        if options.data_folder and not self.in_demo_world and not self._data.is_dir() and not self.earlier_runs():
            raise InputError(f"The data folder {options.data_folder} does not exist.")

    def earlier_runs(self) -> list[Store]:
        return [Store(path.parent) for path in sorted(self.own_runs.glob("*/run.json"))]

    def run(self, need: Need) -> Path:
        if need.benchmark == "table":
            return model_folder(self.own_runs, f"table-{Path(need.table).stem}" if need.table else "demo-table")
        return self.own_runs / (f"demo-{need.benchmark}" if self.in_demo_world else need.benchmark)

    def data(self, need: Need) -> Path:
        """Where the benchmark is, or would be. The demo world's sets are written on first use."""
        name = "video-mme" if need.benchmark == "modality" else need.benchmark
        if name == "table":
            return project_path(need.table, self._start) if need.table else self._demo_set(name) / demo_world.TABLE_NAME
        if self.in_demo_world:
            return self._demo_set(name)
        alike = (path for path in sorted(self._data.glob("*")) if plain(path.name) == plain(name))
        return next(alike, self._data / name)  # it may be called CMM, or VideoMME

    def _demo_set(self, name: str) -> Path:
        folder = self.all_runs / "demo-world" / name
        if name in demo_world.CLIPS:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_name(f".{name}.lock")):
                if not folder.exists():
                    demo_world.write_benchmark(name, folder)
                (folder / DEMO_WORLD_MARK).touch()  # a set that 0.2 wrote lacks it
        return folder


@cache
def _demo_revision() -> str:
    return FileDigests().of_checkpoint(DEMO_FOLDER)


def _is_of_another_demo(run: Store) -> bool:
    """Whether another release's demo model recorded it. Such runs stay where they are, and ours go beside them."""
    with suppress(KeyError, TypeError, ValueError):  # damage is reported when a run is opened, which this may never be
        settings = json.loads((run.folder / "run.json").read_bytes())
        return settings["model"] == DEMO and settings["revision"] != _demo_revision()
    return False
