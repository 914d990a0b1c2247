"""Executing notebooks with Papermill, several at once, and keeping what each one that succeeds has made."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import nbformat
import papermill
import psutil
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from madlib.common.errors import first_line
from madlib.common.saving import replacing
from madlib.report.recorder import ALREADY_RETRIED
from madlib.report.remarks import COUNTED_WRONG, SKIPPED
from madlib.report.runner.notebooks import Notebook, from_here
from madlib.report.runner.outputs import with_outputs
from madlib.runs.ranks import RANK_VARIABLES

LONGEST_SOCKET_FOLDER = 90  # characters; a socket's whole path may have about 100
# Errors whose message says it all.
REFUSALS = ("InputError", "AbsentBenchmark", "AbsentModel", "OutOfMemory", "Damaged", "NotGenerated")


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
    """Yield each notebook's outcome as it ends. A failure changes none of its files, and stops no other."""
    environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    environment[ALREADY_RETRIED] = "1"
    if offline:
        environment["HF_HUB_OFFLINE"] = "1"
    if kernels > 1:
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

    class Manager(AsyncKernelManager):
        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            await super().start_kernel(**options | {"env": environment, "cwd": str(out)})

    options = {
        "kernel_name": "python3",
        "kernel_manager_class": Manager,
        "extra_arguments": ["--IPKernelApp.log_level=CRITICAL"],
        "progress_bar": False,
        "stderr_file": sys.stderr if kernels == 1 else None,  # where a recording shows its progress
    }
    others = set(psutil.Process().children())  # the caller may have kernels of its own
    try:
        with ThreadPool(kernels) as pool:
            yield from pool.imap_unordered(partial(_execute, out, options), jobs)
    finally:  # after Ctrl-C. After kill -9, a kernel ends by itself.
        for child in set(psutil.Process().children()) - others:
            with suppress(psutil.Error):
                if "ipykernel_launcher" in child.cmdline():
                    child.kill()


def _execute(out: Path, options: dict[str, Any], job: Job) -> Outcome:
    notebook = job.notebook
    with TemporaryDirectory(prefix="madlib-") as scratch:
        parameters = {name: from_here(name, value) for name, value in job.given.items()}
        parameters |= {**job.hidden, "figures": f"{scratch}/figures"}
        # Not TCP where it can be helped: kernels that start together may be given the same port.
        has_sockets = os.name == "posix" and len(scratch) < LONGEST_SOCKET_FOLDER
        config = Config(KernelManager={"transport": "ipc", "ip": f"{scratch}/kernel"} if has_sockets else {})
        try:
            executed = papermill.execute_notebook(notebook.read(), None, parameters, config=config, **options)
        except papermill.PapermillExecutionError as error:
            cause = error.evalue if error.ename in REFUSALS else f"{error.ename}: {error.evalue}"
            fault = f"failed at In [{error.exec_count}]: {first_line(cause)}"
            return Outcome(notebook, fault, needs_model=error.ename == "AbsentModel")
        except DeadKernelError:
            return Outcome(notebook, "failed: its kernel died, perhaps for want of memory")
        except Exception as error:
            return Outcome(notebook, f"could not be executed: {type(error).__name__}: {first_line(error)}")
        errors = {output.get("ename") for cell in executed.cells for output in cell.get("outputs", ())}
        has_ended = "SystemExit" in errors or all(
            cell.metadata.papermill.status == "completed" for cell in executed.cells
        )
        if not has_ended:
            return Outcome(notebook, "was interrupted")
        for figure in sorted(filter(Path.is_file, Path(scratch, "figures").rglob("*"))):
            with replacing(out / figure.relative_to(scratch)) as file:
                file.write(figure.read_bytes())

    finished = with_outputs(notebook.read(), executed, job.given)
    printed = (output.get("text", "") for cell in finished.cells for output in cell.get("outputs", ()))
    remarks = tuple(line for text in printed for line in text.splitlines() if line.endswith((SKIPPED, COUNTED_WRONG)))
    return Outcome(notebook, saved_as=notebook.save(nbformat.writes(finished).encode() + b"\n"), remarks=remarks)
