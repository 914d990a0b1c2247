"""Writing files safely: never half written, and with text that stays text."""

import csv
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file atomically: it takes its name only when it is whole. After a failure, the old one stands."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")  # pandas skips names that start with a dot
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def model_folder(folder: str | Path, model_name: str) -> Path:
    return Path(folder, re.sub(r"[^\w.-]", "_", Path(model_name).name))


def spreadsheet_csv(table: "pd.DataFrame", **options: Any) -> str:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe."""

    def inert(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS) else value

    escaped = table.apply(lambda column: column if column.dtype.kind in "biuf" else column.map(inert))
    write = partial(escaped.rename(index=inert, columns=inert).to_csv, lineterminator="\n", **options)
    # Python quotes only the line ending that it writes, and a bare carriage return would split its row.
    return write(quoting=csv.QUOTE_NONNUMERIC) if "\r" in (text := write()) else text
