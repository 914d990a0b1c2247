"""`madlib reproduce`: say what is to be done, record it with one model, then execute the notebooks."""

import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from tqdm import tqdm

from madlib.common.errors import InputError
from madlib.common.text import printable
from madlib.report.parameters import BASELINES, DEMO, StudyOptions, asked_baselines
from madlib.report.recorder import Recorder
from madlib.report.remarks import SKIPPED
from madlib.report.runner.execute import Job, Outcome, execute_all
from madlib.report.runner.notebooks import Notebook, find_notebooks, from_here, typed_parameters
from madlib.report.runner.schedule import Schedule
from madlib.runs.ranks import gather_on_rank_0, rank_and_ranks

MOST_KERNELS = 4


def reproduce(out: Path, names: Sequence[str] = (), given: Mapping[str, str] | None = None) -> None:
    """Write `out`/notebooks and `out`/figures, and record into `out`/runs. `given` are parameters as typed."""
    notebooks = find_notebooks(names, out)
    values = typed_parameters(given or {}, notebooks)
    is_first_rank = rank_and_ranks()[0] == 0
    schedules = _schedules(notebooks, values, out)
    out.mkdir(parents=True, exist_ok=True)
    for schedule in schedules:
        plan = schedule.plan()
        if is_first_rank:
            _say(plan)
    for schedule in schedules:
        schedule.record_replayed()
    gather_on_rank_0("replayed")

    # The baselines take far longer than all the rest, so every figure is first made without them.
    later = [schedule for schedule in schedules if schedule.lacks_baselines()]
    outcomes: dict[str, Outcome] = {}
    if is_first_rank:
        outcomes = _execute(notebooks, values, schedules, out, with_baselines=not later)
    if later and is_first_rank:
        _say(
            f"The replayed results are in {out / 'figures'}. Next are the baselines, which can be stopped and resumed."
        )
    for schedule in later:
        schedule.record_baselines()
    gather_on_rank_0("baselines")
    if is_first_rank:
        if later:
            again = [each for each in notebooks if asked_baselines(each.defaults | _given(each, values))]
            outcomes |= _execute(again, values, schedules, out, with_baselines=True)
        _report(list(outcomes.values()), schedules, out)


def _schedules(notebooks: list[Notebook], values: dict[str, Any], out: Path) -> list[Schedule]:
    """A Schedule for each model and set of options. There are several if an edited notebook has its own."""
    schedules: dict[StudyOptions, Schedule] = {}
    for notebook in notebooks:
        for name in (field.name for field in fields(StudyOptions)):
            if name in values and name not in notebook.defaults:
                raise InputError(f"{notebook.source} has no parameter {name}. Move it aside to run madlib's own copy.")
        parameters = notebook.defaults | {
            name: from_here(name, value) for name, value in _given(notebook, values).items()
        }
        options = StudyOptions.among(parameters)
        if options not in schedules:
            schedules[options] = Schedule(Recorder(options, out.absolute()))
        schedules[options].add(parameters)
    return list(schedules.values())


def _execute(
    notebooks: list[Notebook], values: dict[str, Any], schedules: list[Schedule], out: Path, with_baselines: bool
) -> dict[str, Outcome]:
    for schedule in schedules:
        schedule.recorder.release()
    # The demo is too small to keep two threads busy, so each core gets a notebook. A real model needs the whole GPU.
    is_demo = all(schedule.recorder.model_name == DEMO for schedule in schedules)
    kernels = min(os.cpu_count() or 1, MOST_KERNELS, len(notebooks)) if is_demo else 1
    jobs = []
    # Read again, for they may have been edited during the recording.
    for notebook in (Notebook(notebook.name, out) for notebook in notebooks):
        put_off = {name: False for name in BASELINES if name in notebook.defaults and not with_baselines}
        jobs.append(Job(notebook, _given(notebook, values), put_off))
    if is_demo:  # the longest first, so that no core is left to finish alone
        jobs.sort(key=lambda job: -len(job.notebook.read().cells))
    else:  # the tables come before the tour, which loads the model again
        jobs.sort(key=lambda job: "benchmarks" not in job.notebook.defaults)
    offline = any(schedule.lacks_model for schedule in schedules)
    outcomes = {}
    with tqdm(desc="Notebooks", total=len(jobs), unit="notebook") as bar:
        for outcome in execute_all(jobs, out, kernels, offline):
            outcomes[outcome.notebook.name] = outcome
            if outcome.saved_as not in (None, outcome.notebook.target):
                bar.clear()
                _say(f"{outcome.notebook.target} was saved while it ran, so the outputs are in {outcome.saved_as}.")
            bar.set_postfix_str(f"{outcome.notebook.name} {'not made' if outcome.fault else 'done'}", refresh=False)
            bar.update()
    return outcomes


def _report(outcomes: list[Outcome], schedules: list[Schedule], out: Path) -> None:
    is_replay = any(schedule.recorder.folders.earlier_runs() for schedule in schedules)
    faults = [schedule.unfinished for schedule in schedules if schedule.unfinished]
    remarks = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.notebook.name):
        name = outcome.notebook.name
        if outcome.needs_model and is_replay:
            remarks[f"{name} needs the model, which is not here{SKIPPED}"].append(name[:2])
        elif outcome.fault:
            faults.append(f"{name} {outcome.fault}.")
        for remark in outcome.remarks:
            remarks[remark].append(name[:2])
    for remark, numbers in remarks.items():
        _say(f"{', '.join(numbers)}: {remark}")
    if made := sum(not outcome.fault for outcome in outcomes):
        _say(
            f"Wrote {made} of {len(outcomes)} notebooks to {out / 'notebooks'}, and their figures to {out / 'figures'}."
        )
    if faults:
        raise InputError(" ".join(faults))


def _given(notebook: Notebook, values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in notebook.defaults}


def _say(text: str) -> None:
    if text:
        print(printable(text), file=sys.stderr, flush=True)
