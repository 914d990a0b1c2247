"""`madlib.record`: check the data, see what the run lacks, and only then load the model."""

import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from filelock import FileLock, Timeout

from madlib import __version__
from madlib.benchmarks import AbsentBenchmark, read_benchmark
from madlib.benchmarks.files import Row
from madlib.common.errors import InputError
from madlib.common.hub import check_load_options
from madlib.common.paths import user_path
from madlib.media import PathLike
from madlib.methods import as_method
from madlib.runs.methods import RunMethod
from madlib.runs.plan import Retry, Task, listed_questions, pending_tasks, question_rows
from madlib.runs.ranks import rank_and_ranks
from madlib.runs.run import Run
from madlib.runs.settings import OPTIONS, RecordOptions, Settings, continued, model_identity
from madlib.runs.store import Store
from madlib.runs.subset import chosen_rows

if TYPE_CHECKING:
    from madlib.model import Model

LIBRARIES = ("torch", "transformers", "torchvision", "tokenizers", "av", "soxr", "pillow", "numpy")
OLD_WEIGHTS = (
    "%s was begun by madlib 0.2, whose weights include the %s that this model cannot take. It goes on that way, so "
    "that its answers can be compared. Record into a new folder to get the weights that `ask` uses."
)

logger = logging.getLogger("madlib")


def record(
    benchmark: str, data: PathLike | pd.DataFrame, model: "PathLike | Model", out: PathLike, **options: Any
) -> Run:
    """Record a benchmark into the folder `out`, or finish recording it. A complete run loads no model.

    - `benchmark`, `data`: a benchmark's name and folder, or `"table"` and your file or DataFrame.
    - `model`: a `Model`, or what `load` takes. The options of `load` are then options here too.
    - `groups`: which groups, or `["all"]`. The default is the paper's.
    - `limit`: only so many clips, drawn at random by their names. A larger limit includes a smaller.
    - `methods`, `gammas`: names, rules or `Method`s whose answers are generated where they cannot be replayed. The
      default is `base` and `mad`, each at its own γ.
    - `queries`: how many of the paper's five modality queries, or a list of your own.
    - `prompt`, `frames`, `sampling`, `plausibility`, `distortion`, `reader`: as in `ask`, and fixed for the run.
    - `<method>_alpha`: the strength of a built-in method that takes `alpha`. Fixed for the run.
    - `window`: at most so many seconds of each clip. Fixed for the run.
    - `allow_missing`: go on without some media, whose questions then fail.
    - `retry`: False leaves earlier failures as they are.
    - `timeout`: the seconds for which a media decoder may give nothing before it is killed: 120.
    """
    recording = Recording(benchmark, data, model, out, RecordOptions.taken_from(options), options)
    if recording.found.columns_note:
        logger.warning("%s", recording.found.columns_note)
    recording.complete()
    return Run(out, {question.group for question in recording.found.questions}, recording.options.limit)


class Plan(NamedTuple):
    every_question: list[Row]
    questions: list[Row]  # those that `limit` chooses
    tasks: list[Task]  # what the run lacks of them, over all ranks


class Recording:
    """One process's part in recording a run. Under torchrun, each rank takes its own share of the clips.

    `retry` chooses among the failures, in place of `options.retry`. With `only_asked`, methods and queries that the
    run was begun with, but that `options` does not name, are left unfinished.
    """

    def __init__(
        self,
        benchmark: str,
        data: PathLike | pd.DataFrame,
        model: "PathLike | Model",
        out: PathLike,
        options: RecordOptions,
        load_options: dict[str, Any] | None = None,
        retry: Retry | None = None,
        only_asked: bool = False,
    ) -> None:
        self.options = options
        self.store = Store(user_path(out))
        self.rank, self.ranks = rank_and_ranks()
        self.waited = 0.0  # seconds for which the model stood waiting for media
        self._model: Model | None = None if isinstance(model, str | os.PathLike) else model
        if self._model is not None and not hasattr(model, "adapter"):
            raise InputError(f"model must be a name or a madlib.Model, not a {type(model).__name__}. See madlib.wrap.")
        self._name = self._model.name if self._model else str(model)
        self._load_options = load_options or {}
        self._only_asked = only_asked
        self._retry = retry or (lambda record: options.retry)
        check_load_options(self._name, self._load_options, OPTIONS)
        if self._model and load_options:
            raise InputError(f"This model is already loaded, so {min(load_options)} is not an option here.")

        self._asked = options.settings(benchmark)
        self.found = read_benchmark(benchmark, data, options.groups)
        if not options.allow_missing:
            self.found.check_media()
        elif not any(self.found.files.values()) and not self.found.arrays:
            raise AbsentBenchmark(f"{self.found.folder} has the questions, but none of their media.")

    def plan(self) -> Plan:
        with self._writing(), self._lock:
            settings = self._settings(self._model)
            self.store.set_damage_aside()
            rows = question_rows(self.found, settings, self.store)
            chosen = [rows[row] for row in chosen_rows(rows, None, self.options.limit)]
            wanted = self._asked if self._only_asked else settings
            queries = 1 + max(map(settings["queries"].index, wanted["queries"]))
            methods = [RunMethod(name, gamma, settings) for name, gamma in wanted["generated"]]
            methods += [method for method in self.options.run_methods(settings) if not method.is_built_in]
            return Plan(rows, chosen, pending_tasks(self.store, chosen, queries, methods, self._retry))

    def complete(self, load: "Callable[[], Model] | None" = None) -> None:
        """Record what the run lacks. `load` replaces loading the named model, so that recordings can share one."""
        with self._writing(), ExitStack() as stack:
            plan = self.plan()
            model = self._model
            if tasks := self._own_share(plan):  # with none, a notebook can use a run that is being added to
                stack.enter_context(FileLock(self.store.folder / f".rank-{self.rank}.lock", blocking=False))
                model = model or (load or self._load)()
            if model:
                self._check_suits(model)
            elif not self.store.exists:  # a rank with no clips, which came first
                return

            with self._lock:
                settings = self._settings(model)
                listed = listed_questions(self.store, self.found, plan.every_question, plan.questions)
                # So that a sample's figures say so on a machine that lacks the benchmark.
                settings["sample"] = not {row["id"] for row in plan.every_question} <= {row["id"] for row in listed}
                settings["demo_world"] = self.found.in_demo_world
                self.store.describe(settings, listed)
            if model and (missing := model.adapter.missing_modality) != settings["missing_modality"]:
                logger.warning(OLD_WEIGHTS, self.store.folder, missing)
            if tasks and model:
                from madlib.runs.passes import Passes

                label = settings["benchmark"] + (f", rank {self.rank} of {self.ranks}" if self.ranks > 1 else "")
                self.waited = Passes(model, self.options, settings).run(tasks, self.store, label)
            with self._lock:
                self.store.merge()

    def _check_suits(self, model: "Model") -> None:
        """Refuse options that this model cannot take, before the run's folder is bound to them."""
        for method in self.options.methods:
            as_method(method).check_model(model.adapter)
        model.adapter.budget("", 1, self.options.prompt)
        model.adapter.check_frames(self.options.frames)

    def _settings(self, model: "Model | None") -> Settings:
        identity = model_identity(self.store, self._name, self._load_options, model)
        return continued(self.store, self._asked | identity | (_environment(model) if model else {}))

    def _own_share(self, plan: Plan) -> list[Task]:
        # Shares are dealt from all the clips, done or not, so ranks agree on them whenever each one starts.
        share = set(sorted({question["clip"] for question in plan.questions})[self.rank :: self.ranks])
        return [task for task in plan.tasks if task.question["clip"] in share]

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
    from madlib.adapters.devices import hardware_name

    versions = {"madlib": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in LIBRARIES}
    return {"environments": [versions | {"device": hardware_name(model.adapter.device)}]}
