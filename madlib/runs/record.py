"""`madlib.record`: check the data, see what the run lacks, and only then load the model."""

import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from madlib import __version__
from madlib.benchmarks import AbsentBenchmark, read_benchmark
from madlib.errors import InputError
from madlib.hub import check_load_options
from madlib.media.clip import PathLike
from madlib.runs.plan import Retry, Task, listed_questions, pending_tasks, question_rows
from madlib.runs.ranks import rank_and_ranks
from madlib.runs.run import Run
from madlib.runs.settings import RecordOptions, Settings, continued, model_identity
from madlib.runs.store import Store
from madlib.runs.subset import chosen_rows

if TYPE_CHECKING:
    from madlib.model import Model

LIBRARIES = ("torch", "transformers", "torchvision", "tokenizers", "av", "soxr", "pillow", "numpy")
OPTIONS = tuple(field.name for field in fields(RecordOptions))
OLD_WEIGHTS = (
    "%s was begun by madlib 0.2, whose weights include the %s that this model cannot take. It goes on that way, so "
    "that its answers can be compared. Record into a new folder to get the weights that `ask` uses."
)

logger = logging.getLogger("madlib")


def record(benchmark: str, data: PathLike, model: "PathLike | Model", out: PathLike, **options: Any) -> Run:
    """Record a benchmark into the folder `out`, or finish recording it. A complete run loads no model.

    `model` is what `madlib.load` takes, or a loaded model. `options` are those of RecordOptions and of `madlib.load`.
    """
    ours = RecordOptions(**{name: options.pop(name) for name in OPTIONS if name in options})
    recording = Recording(benchmark, data, model, out, ours, options)
    if recording.found.columns_note:
        logger.warning("%s", recording.found.columns_note)
    recording.complete()
    return recording.run()


class Recording:
    """One process's part in recording a run. Under torchrun, each rank takes its own share of the clips.

    `retry` chooses among the failures, in place of `options.retry`. With `only_asked`, methods and queries that the
    run was begun with, but that `options` does not name, are left unfinished.
    """

    def __init__(
        self,
        benchmark: str,
        data: PathLike,
        model: "PathLike | Model",
        out: PathLike,
        options: RecordOptions,
        load_options: dict[str, Any] | None = None,
        retry: Retry | None = None,
        only_asked: bool = False,
    ) -> None:
        self.options, self.store = options, Store(Path(out).expanduser())
        self.rank, self.ranks = rank_and_ranks()
        self.waited = 0.0  # seconds for which the model stood waiting for media
        self._model: Model | None = None if isinstance(model, str | os.PathLike) else model
        self._name = self._model.name if self._model else str(model)
        self._load_options, self._only_asked = load_options or {}, only_asked
        self._retry = retry or (lambda record: options.retry)
        check_load_options(self._name, self._load_options, OPTIONS)
        if self._model and load_options:
            raise InputError(f"This model is already loaded, so {min(load_options)} is not an option here.")
        self._asked, self.found = options.settings(benchmark), read_benchmark(benchmark, data, options.groups)
        if not options.allow_missing:
            self.found.check_media()
        elif not any(self.found.files.values()):
            raise AbsentBenchmark(f"{data} has the questions, but none of their media.")

    def plan(self) -> list[Task]:
        """What the run lacks, over all ranks. It also sets `questions`, those that the options choose."""
        with self._writing(), self._lock:
            settings = self._settings(self._model)
            self.store.set_damage_aside()
            self._rows = question_rows(self.found, settings["window"], self.store)
            self.questions = [self._rows[row] for row in chosen_rows(self._rows, None, self.options.limit)]
            wanted = self._asked if self._only_asked else settings
            queries = 1 + max(map(settings["queries"].index, wanted["queries"]))
            return pending_tasks(self.store, self.questions, queries, wanted["generated"], self._retry)

    def complete(self, load: "Callable[[], Model] | None" = None) -> None:
        """`load`, if given, stands in for loading the named model, so that several recordings can share one."""
        with self._writing(), ExitStack() as stack:
            if tasks := self._own_share(self.plan()):  # with none, a notebook can use a run that is being added to
                stack.enter_context(FileLock(self.store.folder / f".rank-{self.rank}.lock", blocking=False))
            model = self._model or ((load or self._load)() if tasks else None)
            if model and "avcd" in self.options.methods:
                model.adapter.check_avcd()
            if not model and not self.store.exists:  # a rank with no clips, which came first
                return
            with self._lock:
                settings = self._settings(model)
                listed = listed_questions(self.store, self.found, self._rows, self.questions)
                # So that a sample's figures say so on a machine that lacks the benchmark.
                settings["sample"] = not {row["id"] for row in self._rows} <= {row["id"] for row in listed}
                settings["demo_world"] = self.found.in_demo_world
                self.store.describe(settings, listed)
            if model and (missing := model.adapter.missing_modality) != settings["missing_modality"]:
                logger.warning(OLD_WEIGHTS, self.store.folder, missing)
            if tasks and model:
                from madlib.runs.passes import run_tasks

                label = self._asked["benchmark"] + f", rank {self.rank} of {self.ranks}" * (self.ranks > 1)
                self.waited = run_tasks(model, tasks, settings, self.store, self.options.timeout, label)
            with self._lock:
                self.store.merge()

    def run(self) -> Run:
        """The questions that the options choose."""
        return Run(self.store.folder, {question.group for question in self.found.questions}, self.options.limit)

    def _settings(self, model: "Model | None") -> Settings:
        identity = model_identity(self.store, self._name, self._load_options, model)
        return continued(self.store, self._asked | identity | (_environment(model) if model else {}))

    def _own_share(self, tasks: list[Task]) -> list[Task]:
        # Shares are dealt from all the clips, done or not, so ranks agree on them whenever each one starts.
        share = set(sorted({question["clip"] for question in self.questions})[self.rank :: self.ranks])
        return [task for task in tasks if task.question["clip"] in share]

    def _load(self) -> "Model":
        from madlib.model import load

        return load(self._name, **self._load_options)

    @property
    def _lock(self) -> FileLock:
        return FileLock(self.store.folder / ".run.lock")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        folder = self.store.folder
        if (folder.is_file() or any(folder.glob("[!.]*"))) and not self.store.exists:  # run.json is written first
            raise InputError(f"{folder} is not a run, and is not an empty folder. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield
        except Timeout:
            raise InputError(f"Another process is recording into {folder}. Wait for it, or stop it.") from None
        except OSError as error:
            cause = (error.strerror or str(error)) + (f" ({error.filename})" if error.filename else "")
            raise InputError(f"Recording into {folder} stopped: {cause}. The same command resumes it.") from error


def _environment(model: "Model") -> Settings:
    versions = {"madlib": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in LIBRARIES}
    return {"environments": [versions | {"device": model.hardware}]}
