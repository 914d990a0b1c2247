"""A user's CSV, JSON Lines or xlsx file as numbered rows of text, under the column names that madlib knows."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from madlib.benchmarks.files import Cells, Row, Unreadable, as_text, at_row, check_size, read_json, read_text
from madlib.common.errors import InputError

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 50
MOST_ROWS = 250_000


class Columns:
    """Maps the ways in which people head a column to one name. Case, spaces and punctuation do not count."""

    def __init__(self, spellings: Mapping[str, Sequence[str]], required: Sequence[Sequence[str]]) -> None:
        self.known = set(spellings)
        self._names = {plain(spelling): name for name, more in spellings.items() for spelling in (name, *more)}
        self._required = required  # one column of each group

    def name(self, heading: str) -> str:
        if re.fullmatch(r"(?i)(option|choice|candidate)[ _-]s", heading):  # option S, which `plain` makes a plural
            return heading
        return self._names.get(plain(heading), heading.strip())

    def missing(self, headings: Iterable[str]) -> list[str]:
        names = set(map(self.name, headings))
        return [group[0] for group in self._required if names.isdisjoint(group)]


class Sheet:
    """`rows` has every row that is not blank, with its number, and without its empty cells.

    `headings` has each column's heading, by its name in the rows.
    """

    def __init__(self, path: Path, columns: Columns) -> None:
        self.path, self._columns = path, columns
        self.headings: dict[str, str] = {}
        self.rows: list[tuple[int, Row]] = []
        self.numbers: dict[int, Row] = {}  # by row: the cells that were numbers or booleans, where that is known
        characters = 0  # counted, since xlsx stores a repeated text once
        for number, row in self._read():
            self.rows.append((number, row))
            check_size(path, characters := characters + sum(map(len, row.values())))
            if len(self.rows) > MOST_ROWS:
                raise InputError(f"{path} has more than {MOST_ROWS:,} rows, which is the limit. Split it.")

    def _read(self) -> Iterator[tuple[int, Row]]:
        path = self.path
        suffix = self.path.suffix.lower()
        if suffix in (".xls", ".ods", ".numbers", ".parquet"):
            raise InputError(f"{path} is not a kind of table that madlib reads. Save it as xlsx or CSV.")
        if suffix in (".json", ".jsonl", ".ndjson"):
            return self._json_rows()
        if suffix in (".xlsx", ".xlsm"):
            from madlib.benchmarks.xlsx import read_sheets

            sheets = read_sheets(path)
            titles = [title for title, rows in sheets.items() if self._has_header(rows)]
            if len(titles) > 1:
                raise InputError(f"{path} has questions on several sheets ({', '.join(titles)}). Keep one.")
            return self._named_rows(sheets[titles[0]] if titles else chain(*sheets.values()), "Give it a heading")
        text = read_text(path)
        mark = next((mark for mark in DELIMITERS if self._has_header(_csv_rows(path, text, mark, strict=False))), ",")
        return self._named_rows(_csv_rows(path, text, mark, strict=True), "Put quotes around text that has commas")

    def _json_rows(self) -> Iterator[tuple[int, Row]]:
        for number, row in enumerate(read_json(self.path), 1):
            with at_row(self.path, number):
                if not isinstance(row, dict):
                    raise InputError("each row must be a JSON object")
                values = (value if isinstance(value, list | dict) else as_text(value) for value in row.values())
                named = {name: value for name, value in zip(self._names(row), values, strict=True) if value}
            if named:
                yield number, named

    def _named_rows(self, rows: Iterable[Cells], remedy: str) -> Iterator[tuple[int, Row]]:
        rows = iter(rows)
        lacking = self._columns.missing([])
        for number, header in islice(rows, HEADER_SEARCH_ROWS):  # noqa: B007  # both are used after the loop
            if not (lacking := min(lacking, self._columns.missing(header.values()), key=len)):
                break
        else:
            raise InputError(f"{self.path} has no header row with a column named {' and '.join(map(repr, lacking))}.")
        with at_row(self.path, number):
            names = dict(zip(header, self._names(header.values()), strict=True))
            last = max(header)
        for number, cells in rows:
            row = {names[column]: cell for column, cell in cells.items() if column in names}
            if row and (beyond := max(cells)) > last:
                fault = f"it has more cells than the header, such as {cells[beyond][:40]!r}"
                raise InputError(f"{self.path}, row {number}: {fault}. {remedy}.")
            if row and cells != header:  # files that were joined repeat their header
                yield number, row

    def _names(self, headings: Iterable[str]) -> list[str]:
        named: dict[str, str] = {}
        for heading in headings:
            name = self._columns.name(heading)
            if name in named and name in self._columns.known:
                twins = f"{named[name]!r} and {heading!r}"
                raise InputError(f"the columns {twins} could each be the {name}. Rename or remove one")
            named[f"{name} ({len(named) + 1})" if name in named else name] = heading
        self.headings |= named
        return list(named)

    def _has_header(self, rows: Iterable[Cells]) -> bool:
        with suppress(InputError):
            return any(not self._columns.missing(cells.values()) for _, cells in islice(rows, HEADER_SEARCH_ROWS))
        return False


def cell(row: Row, name: str) -> str:
    """The text in a column that madlib uses. It is empty if the row has none."""
    value = row.get(name, "")
    if isinstance(value, Unreadable):
        raise InputError(value)
    if not isinstance(value, str):
        raise InputError(f"its {name} must be one piece of text, not {repr(value)[:60]}")
    return value


@lru_cache(maxsize=2**12)
def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _csv_rows(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[Cells]:
    """With `strict`, an open quote is refused: it would swallow rows."""
    lines = (line.replace("\r\n", "\n") for line in io.StringIO(text, newline=""))
    spaced = re.search(rf'{re.escape(delimiter)} +"', text) and delimiter != "\t"
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=bool(spaced), strict=strict)
    first = 1
    try:
        for cells in reader:
            if filled := {column: text for column, text in enumerate(map(str.strip, cells)) if text}:
                yield first, filled
            first = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, row {first}: a quote is open or out of place ({error}).") from None
