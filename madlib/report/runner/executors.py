"""Handing notebooks to the processes of `execute.py`, and keeping what each one that succeeds has made."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from madlib.common.saving import replacing
from madlib.report.recorder import ALREADY_RETRIED
from madlib.report.remarks import COUNTED_WRONG, SKIPPED
from madlib.report.runner.notebooks import Notebook, from_here
from madlib.runs.ranks import RANK_VARIABLES

Executor = subprocess.Popen[str]


class Job(NamedTuple):
    notebook: Notebook
    given: Mapping[str, Any]  # by the user, and shown in the executed notebook
    hidden: Mapping[str, Any]


class Outcome(NamedTuple):
    notebook: Notebook
    fault: str = ""
    needs_model: bool = False
    saved_as: Path | None = None
    remarks: tuple[str, ...] = ()  # what the notebook says that it had to leave out, or count as wrong


def execute_all(jobs: Sequence[Job], out: Path, kernels: int, offline: bool) -> Iterator[Outcome]:
    """As each one ends. A failure changes none of that notebook's files, and stops no other notebook."""
    environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    environment[ALREADY_RETRIED] = "1"
    if offline:
        environment["HF_HUB_OFFLINE"] = "1"
    if kernels > 1:
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    idle = SimpleQueue[Executor]()

    def run(job: Job) -> Outcome:
        executor = idle.get()
        try:
            return _execute(job, executor, out, alone=kernels == 1)
        finally:
            idle.put(executor)

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(kernels))
        for _ in range(kernels):
            # Its own session keeps Ctrl-C for this process to handle.
            executor = subprocess.Popen(
                [sys.executable, "-P", "-m", "madlib.report.runner.execute"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=out,
                env=environment,
                start_new_session=True,
            )
            stack.callback(_stop, executor)
            idle.put(executor)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        for finished in as_completed([pool.submit(run, job) for job in jobs]):
            yield finished.result()


def _execute(job: Job, executor: Executor, out: Path, alone: bool) -> Outcome:
    notebook = job.notebook
    with TemporaryDirectory(prefix="madlib-") as scratch:
        path, figures = Path(scratch, notebook.name), Path(scratch, "figures")
        path.write_text(json.dumps(notebook.contents))
        parameters = {name: from_here(name, value) for name, value in job.given.items()}
        parameters |= {**job.hidden, "figures": str(figures)}
        request = {"path": str(path), "parameters": parameters, "shown": job.given, "alone": alone}
        assert executor.stdin and executor.stdout  # noqa: PT018
        try:
            print(json.dumps(request), file=executor.stdin, flush=True)
            if reply := json.loads(executor.stdout.readline()):
                return Outcome(notebook, **reply)
        except (OSError, ValueError):
            return Outcome(notebook, "could not be executed: its process has ended")
        for figure in sorted(filter(Path.is_file, figures.rglob("*"))):
            with replacing(out / figure.relative_to(scratch)) as file:
                file.write(figure.read_bytes())
        executed = path.read_bytes()
    return Outcome(notebook, saved_as=notebook.save(executed), remarks=_remarks(executed))


def _remarks(executed: bytes) -> tuple[str, ...]:
    outputs = [output for cell in json.loads(executed)["cells"] for output in cell.get("outputs", ())]
    lines = [line.strip() for output in outputs for line in output.get("text", ())]
    return tuple(line for line in lines if line.endswith((SKIPPED, COUNTED_WRONG)))


def _stop(executor: Executor) -> None:
    assert executor.stdin
    with suppress(OSError):
        executor.stdin.close()
    executor.wait()
