"""What the chosen notebooks need recorded by one model, in two stages: all that is replayed, then the baselines."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from madlib.benchmarks import find_benchmark
from madlib.benchmarks.files import Row
from madlib.common.errors import AbsentModel
from madlib.common.hub import has_weights
from madlib.fusion import GAMMA
from madlib.report.parameters import BASELINES, DEMO, Need, asked_methods, benchmark_needs
from madlib.report.recorder import Recorder
from madlib.runs.plan import Retry, Task
from madlib.runs.record import Plan, Recording

logger = logging.getLogger("madlib")


class Schedule:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.lacks_model = False  # then only what is recorded can be shown
        self.unfinished = ""  # why a benchmark that is here could not be recorded
        self._needs: dict[tuple[str, str], Need] = {}

    def add(self, parameters: Mapping[str, Any]) -> None:
        """Add what a notebook with these parameters needs."""
        gamma = parameters.get("gamma", GAMMA)
        needs = benchmark_needs(parameters.get("benchmarks", "").split(), gamma, asked_methods(parameters))
        if "table" in parameters:
            needs.append(Need("table", gammas=(gamma,), table=parameters["table"]))
        for need in needs:
            known = self._needs.get((need.benchmark, need.table), need)
            self._needs[need.benchmark, need.table] = need._replace(
                queries=max(known.queries, need.queries),
                gammas=tuple(dict.fromkeys(known.gammas + need.gammas)),
                methods=tuple(dict.fromkeys(known.methods + need.methods)),
            )

    def plan(self) -> str:
        """Describe the work that is left, and refuse whatever can be refused without the model's weights."""
        recorder = self.recorder
        lines = []
        found = {need: recorder.recording(need, _always) for need in self._needs.values()}
        benchmarks = [recording for need, recording in found.items() if need.benchmark != "table" or need.table]
        if benchmarks and not any(benchmarks) and recorder.folders.earlier_runs():
            # Runs copied from elsewhere are no reason to download the model.
            self.lacks_model = not has_weights(recorder.model_name, recorder.load_options().get("revision"))
        pending = []
        for need, recording in found.items():
            plan = recording.plan() if recording else None
            if plan and plan.tasks:
                pending.append(need)
            state = _work_left(plan) if plan else self._without_data(need)
            if need.benchmark == "table":
                lines.append(f"  {'your' if need.table else 'the demo'} table: {state}")
            else:
                lines.append(f"  {find_benchmark(need.benchmark, recorder.folders.in_demo_world).title}: {state}")
            if recording and need.table:
                lines.append(f"    {recording.found.columns_note}")
        if pending and not self.lacks_model:
            from madlib.adapters.loading import Loader

            try:
                lines.append(
                    f"  Memory: {Loader(recorder.model_name, **recorder.load_options(pending[0])).memory_note()}."
                )
            except AbsentModel as error:
                self._go_on_without_model(error)
        if self.lacks_model:
            lines.append("  The model is not on this machine, so only what is recorded is shown.")
        return "\n".join([f"Plan for {Path(recorder.model_name).name}:", *lines]) if lines else ""

    def record_replayed(self) -> None:
        self._record(self._stage(baselines=False))
        if not self.lacks_model or self.recorder.folders.in_demo_world:
            return
        for need, recording in self._stage(baselines=False):
            if need.benchmark != "table" and any(map(_is_new, recording.plan().tasks)):
                self.unfinished = f"{find_benchmark(need.benchmark).title} is here, but the model to record it is not."

    def lacks_baselines(self) -> bool:
        return not self.lacks_model and any(recording.plan().tasks for _, recording in self._stage(baselines=True))

    def record_baselines(self) -> None:
        self._record(self._stage(baselines=True))

    def _stage(self, baselines: bool) -> Iterator[tuple[Need, Recording]]:
        """The recordings of one stage. Each retries only its own failures, so a failure is retried once."""
        retry: Retry = _is_of_a_baseline if baselines else _always
        # The demo's are so quick that a second stage would cost more than it saves.
        is_demo = self.recorder.model_name == DEMO and self.recorder.folders.in_demo_world
        later = () if is_demo else BASELINES
        for need in self._needs.values():
            methods = tuple(name for name in need.methods if (name in later) == baselines)
            staged = need._replace(methods=methods, queries=1 if baselines else need.queries)
            if methods and (recording := self.recorder.recording(staged, retry)):
                yield need, recording

    def _record(self, recordings: Iterator[tuple[Need, Recording]]) -> None:
        if self.lacks_model:
            return
        try:
            for need, recording in recordings:
                recording.complete(partial(self.recorder.load, need))
        except AbsentModel as error:
            self._go_on_without_model(error)

    def _go_on_without_model(self, error: AbsentModel) -> None:
        if not self.recorder.folders.earlier_runs():
            raise error
        logger.warning("%s", error)
        self.lacks_model = True

    def _without_data(self, need: Need) -> str:
        if run := self.recorder.stored(need):
            return f"no media here; its run has {len(run.questions) - run.unrecorded:,} questions."
        folders = self.recorder.folders
        return "not in the demo world." if folders.in_demo_world else f"not found in {folders.data(need)}."


def _work_left(plan: Plan) -> str:
    questions = plan.questions
    by_key = {task.question["key"]: task for task in plan.tasks}
    left = [by_key[question["key"]] for question in questions if question["key"] in by_key]
    replayed = [task for task in left if task.needs_logits or not _names(task) <= set(BASELINES)]
    clips = len({question["clip"] for question in questions})
    clip_word = "clip" if clips == 1 else "clips"
    retried = sum(task.is_retry for task in replayed)
    parts = [f"{len(questions):,} questions on {clips:,} {clip_word}, {len(replayed) - retried:,} to record"]
    if retried:
        parts.append(f"{retried:,} failed, to retry")
    if missing := sum(not question["has_media"] for question in questions):
        parts.append(f"{missing:,} without their media")
    for name in BASELINES:
        if count := sum(name in _names(task) for task in left):
            parts.append(f"then {name} for {count:,}")
    return "; ".join(parts) + "."


def _names(task: Task) -> set[str]:
    return {method.name for method in task.methods}


def _is_new(task: Task) -> bool:
    return task.needs_logits and not task.is_retry


def _always(failure: Row) -> bool:
    return True


def _is_of_a_baseline(failure: Row) -> bool:
    return failure.get("method") in BASELINES
