"""An executed notebook as it is saved: the same bytes for the same results."""

from collections.abc import Mapping
from typing import Any

import nbformat
from nbformat import NotebookNode

from madlib.report.runner.notebooks import INJECTED


def with_outputs(notebook: NotebookNode, executed: NotebookNode, shown: Mapping[str, Any]) -> NotebookNode:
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
            cell.execution_count = count
            cell.outputs = _steady_outputs(ran.outputs, count)
        cells.append(cell)
    notebook.cells = cells
    return notebook


def _steady_outputs(outputs: list[NotebookNode], count: int) -> list[NotebookNode]:
    """A cell's outputs without progress bars, and with each stream in one piece, whatever the timing."""
    steady: list[NotebookNode] = []
    for output in outputs:
        if output.output_type == "stream" and steady and steady[-1].get("name") == output.name:
            steady[-1].text += output.text
        elif output.get("name") != "stderr":
            steady.append(output)
        if "execution_count" in output:
            output.execution_count = count
    return steady
