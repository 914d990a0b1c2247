"""Finding a benchmark's files in a folder, and reading text and JSON from them."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from madlib.common.errors import InputError, check_unicode, first_line

MOST_BYTES = 200_000_000  # of a table or an annotation file, unpacked

Row = dict[str, Any]
Cells = tuple[int, dict[int, str]]  # a row's number in its file, and the cells that are not empty, by column


class Unreadable(str):
    """Why a cell has no value. It is refused only in a column that madlib uses."""


class DataFolder:
    """Finds a file by the end of its path, since archives unpack into folders of all sorts of names."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def annotations(self, patterns: Sequence[str]) -> list[Path]:
        """The files that match the first pattern to have any, at the least depth."""
        for pattern in patterns:
            names = [name for name in self._by_name if fnmatch(name, PurePosixPath(pattern).name)]
            if found := [path for name in names for path in self._by_name[name] if path.match(pattern)]:
                depth = min(len(path.parts) for path in found)
                return sorted(path for path in found if len(path.parts) == depth)
        return []

    def media(self, name: str) -> Path | None:
        """The file whose path has the longest ending in common with `name`, if there is just one."""
        if os.path.isfile(direct := self.root / name):  # noqa: PTH113  # Path.is_file raises on a name too long
            return direct
        parts = PurePosixPath(name).parts
        namesakes = self._by_name.get(parts[-1], []) if parts else []
        # Of a path with folders, the last folder must match too: CMM's groups may use one name for different clips.
        for count in range(len(parts), 1 if len(parts) > 2 else 0, -1):
            found = [path for path in namesakes if path.parts[-count:] == parts[-count:]]
            if len({path.resolve() for path in found}) > 1:
                raise InputError(f"{name} could be {found[0]} or {found[1]}. Remove one of them.")
            if found:
                return found[0]
        return None

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        seen = set()
        for folder, subfolders, names in os.walk(self.root, followlinks=True):  # videos are often linked in
            seen.add(Path(folder).resolve())
            subfolders[:] = [s for s in sorted(subfolders) if s[0] != "." and Path(folder, s).resolve() not in seen]
            for name in names:
                files[name].append(Path(folder, name))
        return files


def check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path} holds more than {MOST_BYTES // 10**6} MB of text, which is the limit. Split it.")


def as_text(value: Any) -> str:
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def read_text(path: Path) -> str:
    check_size(path, path.stat().st_size)
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f'{path}, line {line}: the text is not UTF-8. Save the file as UTF-8 ("CSV UTF-8").') from None


def read_json(path: Path) -> list[Any]:
    """The items of a JSON list, or the values of JSON Lines. The paper's code gives both the name .json."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    gap = re.compile(r"\s*")
    values = []
    place = len(text) - len(text.lstrip())
    while place < len(text):
        try:
            value, place = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError) as error:
            fault = "is nested too deeply" if isinstance(error, RecursionError) else "has a number that is too long"
            raise InputError(f"{path}, line {text.count(chr(10), 0, place) + 1}: this JSON {fault}.") from None
        values.append(value)
        place = next(gap.finditer(text, place)).end()
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if re.search(r"\\u[dD][89a-fA-F]", text):  # half of a character, perhaps with its other half
        for number, row in enumerate(rows, 1):
            with at_row(path, number):
                check_unicode(json.dumps(row, ensure_ascii=False), "it")
    return rows


@contextmanager
def at_row(path: Path, number: int) -> Iterator[None]:
    """Whatever is wrong with a row is reported with its file and number."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path}, row {number}: there is no {error}. Is this the right file?") from None
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}, row {number}: {first_line(error)}.") from None
