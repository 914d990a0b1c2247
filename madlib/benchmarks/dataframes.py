"""A user's DataFrame, read as their file would be."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from madlib.benchmarks.files import Row, as_text, at_row
from madlib.benchmarks.sheets import Columns, Sheet
from madlib.common.errors import InputError, check_unicode
from madlib.media import Clip, FileClip


class DataFrameSheet(Sheet):
    """A DataFrame's rows, numbered from 0. Each clip from arrays is given a name, and kept under it in `arrays`."""

    def __init__(self, table: Any, columns: Columns) -> None:
        if not isinstance(table, pd.DataFrame):
            raise InputError(f"A table must be a file or a pandas DataFrame, not a {type(table).__name__}.")
        named_levels = [name for name in table.index.names if name is not None and name not in table.columns]
        self._table = table.reset_index(named_levels) if named_levels else table
        self.arrays: dict[str, Clip] = {}
        super().__init__(Path("The DataFrame"), columns)

    def _read(self) -> Iterator[tuple[int, Row]]:
        headings = [str(heading) for heading in self._table.columns]
        if lacking := self._columns.missing(headings):
            raise InputError(f"The DataFrame has no column named {' and '.join(map(repr, lacking))}.")
        names = self._names(headings)
        for number, values in enumerate(self._table.itertuples(index=False, name=None)):
            with at_row(self.path, number):
                row = {name: cell for name, value in zip(names, values, strict=True) if (cell := self._cell(value))}
                if "video" in row and "audio" in row and self.arrays.keys() & {str(row["video"]), str(row["audio"])}:
                    raise InputError("a clip from arrays has its own audio, so give only one of video and audio")
            values = [value.item() if isinstance(value, np.generic) else value for value in values]
            cells = zip(names, values, strict=True)
            self.numbers[number] = {
                name: value for name, value in cells if name in row and isinstance(value, int | float)
            }
            if row:
                yield number, row

    def _cell(self, value: Any) -> str | list[str] | dict[Any, Any]:
        if isinstance(value, FileClip):
            raise InputError("give a file as its path, with the columns audio, start and end, and not as a Clip")
        if isinstance(value, Clip):
            name = f"arrays-{str(value.key)[:16]}"
            self.arrays[name] = value
            return name
        if isinstance(value, dict):  # as from JSON, so that a run does not store it
            return value
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
            return [as_text(each) for each in value]
        text = "" if value is pd.NA else as_text(value)
        check_unicode(text, "it")
        return text
