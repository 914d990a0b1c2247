"""Filling a study's runs with one model. Shared by the notebooks and `reproduce`."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from madlib.benchmarks import AbsentBenchmark, find_benchmark
from madlib.benchmarks.files import Row
from madlib.common.errors import AbsentModel
from madlib.common.hub import stated_config
from madlib.common.text import printable
from madlib.methods import METHODS
from madlib.report.folders import Folders
from madlib.report.parameters import BASELINES, DEMO, Need, StudyOptions
from madlib.report.remarks import COUNTED_WRONG, say_skipped
from madlib.runs.plan import Retry
from madlib.runs.record import Recording
from madlib.runs.run import EmptyRun, Run
from madlib.runs.settings import RecordOptions, Settings, continued, model_identity
from madlib.runs.store import Store

if TYPE_CHECKING:
    from madlib.model import Model

ALREADY_RETRIED = "MADLIB_ALREADY_RETRIED"  # tells a kernel that `reproduce` has just retried the failed questions


class Recorder:
    def __init__(self, options: StudyOptions, start: Path) -> None:
        self.options = options
        self.folders = Folders(options, start)
        self.model_name = self.folders.model_name
        self.model: Model | None = None
        self._loaded_with: dict[str, Any] = {}

    def finished_run(self, need: Need) -> Run | None:
        """Record what the run lacks. If it cannot be finished, say why."""
        title = find_benchmark(need.benchmark).title
        if recording := self.recording(need, _worth_retrying):
            if need.table:
                print(printable(recording.found.columns_note))
            self._complete(recording, need)
            lacking = f"Without the model, {title} cannot be recorded"
        elif self.folders.in_demo_world:
            lacking = f"The demo world has no {title}"
        else:
            lacking = f"The data folder has no {self.folders.data(need).name}/ for {title}"

        if (run := self.stored(need)) is None:
            say_skipped(lacking)
            return None
        if run.unrecorded:  # such questions would count as wrong
            say_skipped(f"The run of {run.benchmark.title} lacks {run.unrecorded:,} of its questions")
            return None
        if len(run.failures):
            print(f"{len(run.failures):,} questions of {run.benchmark.title} failed{COUNTED_WRONG}")
        for method in need.methods:
            if method in BASELINES and run.scored.any() and not run.has(method):
                say_skipped(f"{method} is not recorded for {run.benchmark.title}")
        return run

    def recording(self, need: Need, retry: Retry) -> Recording | None:
        """The recording that fills this need. None if the benchmark or its media is not on this machine."""
        data = self.folders.data(need)
        out = self.folders.run(need)
        if not data.exists():
            return None
        earlier = self._earlier_settings(need)
        options = RecordOptions(
            limit=self.options.limit,
            methods=[name for name in need.methods if self._suits_the_model(name)],
            gammas=need.gammas,
            queries=need.queries,
            distortion=self.options.distortion or earlier.get("distortion", "removal"),
            alphas=earlier.get("alphas", {}),
            window=self.options.window or earlier.get("window"),
            reader=earlier.get("reader", RecordOptions.reader),
            allow_missing=need.benchmark != "table" or Store(out).exists,  # or a path is mistyped
        )
        try:
            loading = self.load_options(need)
            return Recording(need.benchmark, data, self.model_name, out, options, loading, retry, only_asked=True)
        except AbsentBenchmark:
            return None

    def stored(self, need: Need) -> Run | None:
        """The run as it stands. One of another model, or with other settings than were asked for, is refused."""
        if not (store := Store(self.folders.run(need))).exists:
            return None
        asked = {name: value for name in ("window", "distortion") if (value := getattr(self.options, name))}
        continued(store, model_identity(store, self.model_name, self.load_options(need)) | asked)
        return self.opened(store.folder, need.benchmark)

    def opened(self, folder: Path, benchmark: str) -> Run | None:
        try:
            return Run(folder, find_benchmark(benchmark).paper_groups or None, self.options.limit)
        except EmptyRun:
            return None

    def load_options(self, need: Need | None = None) -> dict[str, Any]:
        options = self.options
        earlier = self._earlier_settings(need)
        # The hub's main branch may have moved on since the run was begun.
        is_from_hub = earlier.get("model") == self.model_name != DEMO and not Path(self.model_name).is_dir()
        chosen = {
            "device": options.device,
            "device_map": options.device_map,
            "dtype": options.dtype or earlier.get("dtype"),
            "revision": options.revision or (earlier.get("revision") if is_from_hub else None),
        }
        return {name: value for name, value in chosen.items() if value}

    def load(self, need: Need | None = None) -> "Model":
        """Load the model, or reuse it. It is loaded again only for a run that was begun in another dtype."""
        from madlib.model import load

        wanted = self.load_options(need)
        if self.model is None or any(self._loaded_with.get(name) != value for name, value in wanted.items()):
            self.release()
            self.model = load(self.model_name, **wanted)
            self._loaded_with = {"dtype": self.model.describe()["dtype"], "revision": self.model.commit} | wanted
        return self.model

    def release(self) -> None:
        """Free the model, so that one notebook does not keep the GPU from the next."""
        if self.model:
            from madlib.adapters.devices import free_unused_memory

            self.model = None
            free_unused_memory()

    def _complete(self, recording: Recording, need: Need) -> None:
        folder = self.folders.run(need)
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder.with_name(f".{folder.name}.lock")):  # several notebooks may run at once
                recording.complete(partial(self.load, need))
        except AbsentModel:
            if not self.folders.earlier_runs():
                raise

    def _earlier_settings(self, need: Need | None) -> Settings:
        """The run's settings. A new run takes the model, dtype and distortion of the model's other runs."""
        if need and (store := Store(self.folders.run(need))).exists:
            return store.settings()
        others = next((store.settings() for store in self.folders.earlier_runs()), {})
        return {name: others[name] for name in ("model", "revision", "dtype", "distortion") if name in others}

    def _suits_the_model(self, method: str) -> bool:
        if (model_types := METHODS[method].model_types) is None:
            return True
        config = stated_config(self.model_name, self.load_options().get("revision"))
        return config.get("model_type", "").removesuffix("_thinker") in model_types


def _worth_retrying(failure: Row) -> bool:
    """Whether a notebook retries a failure. A broken clip would only load the model to fail again."""
    return not failure["bad_input"] and ALREADY_RETRIED not in os.environ
