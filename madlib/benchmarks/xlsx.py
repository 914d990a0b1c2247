"""The cells of an xlsx file, as the text that a spreadsheet shows."""

import datetime
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from madlib.benchmarks.files import Cells, Unreadable, as_text, check_size
from madlib.common.errors import InputError, first_line


def read_sheets(path: Path) -> dict[str, list[Cells]]:
    """The visible sheets, by title."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of formatting that it would not keep
        try:
            check_size(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            book = openpyxl.load_workbook(file, read_only=True, keep_links=False)
            return {sheet.title: _rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
        except InputError:
            raise
        except Exception as error:  # damage reaches us as the error of whichever layer meets it
            raise InputError(f"{path} is not a whole xlsx file: {first_line(error)}.") from None


class _Parser(WorkSheetParser):
    """Gives only the cells that exist. openpyxl's public readers fill the whole rectangle up to a stray one."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell = super().parse_cell(element)
        place = element.get("r")
        if cell["data_type"] == "e":
            cell["value"] = Unreadable(f"the cell {place} holds the error {cell['value']}")
        elif cell["value"] is None and cell["data_type"] != "str" and element.find(FORMULA_TAG) is not None:
            cell["value"] = Unreadable(
                f"the cell {place} is a formula with no stored value. Open the file in a spreadsheet and save it"
            )
        return cell


def _rows(sheet: Any) -> list[Cells]:
    book = sheet.parent
    rows = {}
    with sheet._get_source() as source:
        parser = _Parser(source, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        for number, cells in parser.parse():
            shown = {cell["column"] - 1: text for cell in cells if (text := _shown(ReadOnlyCell(sheet, **cell)))}
            if shown:
                rows[number] = shown
    numbers = sorted(rows)
    for area in parser.merged_cells.mergeCell if parser.merged_cells else ():
        column = area.min_col - 1
        if area.min_col == area.max_col and column in rows.get(area.min_row, ()):  # one clip beside several questions
            for number in numbers[bisect_left(numbers, area.min_row) : bisect_right(numbers, area.max_row)]:
                rows[number][column] = rows[area.min_row][column]
    return [(number, rows[number]) for number in numbers]


def _shown(cell: ReadOnlyCell) -> str:
    if isinstance(cell.value, Unreadable):
        return cell.value
    text = as_text(cell.value)
    if text.isdecimal() and set(cell.number_format) == {"0"}:  # 00000 keeps its leading zeros
        return text.zfill(len(cell.number_format))
    if isinstance(cell.value, datetime.time | datetime.timedelta) and "s" not in cell.number_format.lower():
        return text.rpartition(":")[0]  # someone who typed 1:30 may not have meant the hours that it was stored as
    return text
