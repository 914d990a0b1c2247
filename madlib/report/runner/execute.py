"""Notebooks through Papermill, as a program: it has its own folder and environment, and ends with its parent.

Importing Papermill takes seconds, so one process executes many. Each line in is a job, and each line out its outcome.
"""

import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import papermill
import psutil
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from traitlets.config import Config

from madlib.common.errors import first_line
from madlib.report.runner.notebooks import INJECTED

LONGEST_SOCKET_FOLDER = 90  # characters; a socket's whole path may have about 100
REFUSALS = ("InputError", "AbsentBenchmark", "AbsentModel", "OutOfMemory", "Damaged")  # whose message says it all


def execute(path: str, parameters: dict[str, Any], shown: dict[str, Any], alone: bool) -> dict[str, Any]:
    """In place. Returns the fields of an Outcome. `shown` are the parameters as the user gave them."""
    try:
        source = nbformat.v4.upgrade(nbformat.read(path, as_version=4))  # so that a cell may have an id
        with TemporaryDirectory() as sockets:
            # Not TCP where it can be helped: kernels that start together may be given the same port.
            short_enough = os.name == "posix" and len(sockets) < LONGEST_SOCKET_FOLDER
            transport = {"transport": "ipc", "ip": f"{sockets}/kernel"} if short_enough else {}
            executed = papermill.execute_notebook(
                path,
                None,
                parameters=parameters,
                kernel_name="python3",
                progress_bar=False,
                request_save_on_cell_execute=False,
                stderr_file=sys.stderr if alone else None,  # where a recording shows its progress
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                config=Config(KernelManager=transport),
            )
    except papermill.PapermillExecutionError as error:
        cause = error.evalue if error.ename in REFUSALS else f"{error.ename}: {error.evalue}"
        fault = f"failed at In [{error.exec_count}]: {first_line(cause)}"
        return {"fault": fault, "needs_model": error.ename == "AbsentModel"}
    except DeadKernelError:
        return {"fault": "failed: its kernel died, perhaps for want of memory"}
    except Exception as error:
        return {"fault": f"could not be executed: {type(error).__name__}: {first_line(error)}"}
    if any(cell.metadata.papermill.status != "completed" for cell in executed.cells):
        return {"fault": "was interrupted"}
    Path(path).write_bytes(nbformat.writes(_with_outputs(source, executed, shown)).encode() + b"\n")
    return {}


def _with_outputs(notebook: NotebookNode, executed: NotebookNode, shown: dict[str, Any]) -> NotebookNode:
    """The user's notebook, with only its outputs changed: timings and paths would make every run a change to commit."""
    cells = []
    count = 0
    own_cells = iter(notebook.cells)
    for ran in executed.cells:
        if INJECTED not in ran.metadata.get("tags", ()):
            cell = next(own_cells)
        elif shown:
            assignments = "\n".join(f"{name} = {value!r}" for name, value in shown.items())
            cell = nbformat.v4.new_code_cell(assignments, id=INJECTED, metadata={"tags": [INJECTED]})
        else:
            continue
        if cell.cell_type == "code":
            count += 1
            cell.execution_count, cell.outputs = count, _steady_outputs(ran.outputs, count)
        cells.append(cell)
    notebook.cells = cells
    return notebook


def _steady_outputs(outputs: list[NotebookNode], count: int) -> list[NotebookNode]:
    """Without progress bars, and with each stream whole: how a kernel cuts one into messages depends on timing."""
    steady: list[NotebookNode] = []
    for output in outputs:
        if output.output_type == "stream" and steady and steady[-1].get("name") == output.name:
            steady[-1].text += output.text
        elif output.get("name") != "stderr":
            steady.append(output)
        if "execution_count" in output:
            output.execution_count = count
    return steady


def _listen(jobs: SimpleQueue[str]) -> None:
    """Standard input closes when the parent ends, even by kill -9. Then the kernel must not outlive it."""
    for line in sys.stdin:
        jobs.put(line)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(0)


if __name__ == "__main__":
    outcomes, sys.stdout = sys.stdout, sys.stderr
    threading.Thread(target=_listen, args=[waiting := SimpleQueue[str]()], daemon=True).start()
    while True:
        print(json.dumps(execute(**json.loads(waiting.get()))), file=outcomes, flush=True)
