"""A run on disk: run.json, questions.parquet, and the folders logits/ and answers/ of Parquet parts.

A part is written whole under a new name and never changed, so neither a crash nor a second writer can damage a run.
"""

import json
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from madlib.common.errors import InputError, first_line
from madlib.common.saving import replacing
from madlib.runs import migration
from madlib.runs.digests import FileDigests
from madlib.runs.parts import SCHEMAS, Damaged, open_parquet, parquet_bytes, stated_checksum, write_part

FORMAT_VERSION = 2
ROWS_PER_PART = 256  # what merging holds in memory, and the most that one damaged byte costs
KEYS = {"logits": ["key"], "answers": ["key", "method", "gamma", "version"]}
# All that it takes to plan a recording, and to tell which of two records for one key is the better.
SUMMARY = {
    "logits": [*KEYS["logits"], "id", "error", "bad_input", "modality_logits"],
    "answers": [*KEYS["answers"], "id", "error", "bad_input"],
}
REQUIRED_SETTINGS: dict[Any, tuple[str, ...]] = {
    str: ("benchmark", "model", "distortion", "reader", "disclaimer"),
    list: ("queries", "generated"),
    dict: ("alphas", "prompt", "frames", "sampling"),
    bool: ("forced_choice",),
    int | float | None: ("window", "plausibility"),
    str | None: ("missing_modality",),
}

logger = logging.getLogger("madlib")


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def exists(self) -> bool:
        return (self.folder / "run.json").is_file()

    def digests(self) -> FileDigests:
        return FileDigests(self.folder / ".digests.json")

    def settings(self) -> dict[str, Any]:
        if not self.exists:
            raise InputError(f"{self.folder} is not a run: there is no run.json in it.")
        path = self.folder / "run.json"
        try:
            settings = json.loads(path.read_bytes())
            version = settings["format"]
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{path} is damaged ({first_line(error)}). Restore it from a copy.") from None
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{self.folder} is in run format {version}; this madlib reads up to {FORMAT_VERSION}. Upgrade it."
            )
        settings = migration.SETTINGS | settings if version == 1 else settings
        for kind, names in REQUIRED_SETTINGS.items():
            if wrong := [name for name in names if name not in settings or not isinstance(settings[name], kind)]:
                raise InputError(f"{path} is damaged (its {wrong[0]} is missing or wrong). Restore it from a copy.")
        return settings

    def questions(self) -> pa.Table:
        if not (path := self.folder / "questions.parquet").exists():
            return SCHEMAS["questions"].empty_table()
        settings = self.settings()
        with open_parquet(path) as file:
            table = file.read(use_threads=False)
            if "key" not in table.column_names:
                table = migration.upgraded_questions(table, settings["benchmark"])
            table = table.select(SCHEMAS["questions"].names)
        return self._relocated(table, settings)

    def describe(self, settings: dict[str, Any], questions: list[dict[str, Any]]) -> None:
        """Write the settings and the questions, migrating a run of an earlier format. Call it under the run's lock."""
        if self.exists and self.settings()["format"] < FORMAT_VERSION:
            for kind in KEYS:  # first, while the old questions still tell what each record answers
                self._rewrite(kind, force=True)
        placed = {"format": FORMAT_VERSION, "folder": _full_path(self.folder)}
        with replacing(self.folder / "run.json") as file:
            file.write(json.dumps(placed | settings | placed, indent=2).encode() + b"\n")
        with replacing(self.folder / "questions.parquet") as file:
            file.write(parquet_bytes(pa.Table.from_pylist(questions, SCHEMAS["questions"])))

    def append(self, kind: str, records: list[dict[str, Any]]) -> None:
        if records:
            write_part(self.folder / kind, pa.Table.from_pylist(records, SCHEMAS[kind]))

    def records(self, kind: str, summary: bool = False) -> pa.Table:
        """The best record of each key: a success before a failure, then the fuller, then the later."""
        while True:
            parts = self._parts(kind)
            try:
                table = self._joined(kind, parts, SUMMARY[kind] if summary else SCHEMAS[kind].names)
            except FileNotFoundError:
                if parts == self._parts(kind):  # otherwise a writer has just merged them
                    raise
            else:
                best = _best(kind, table)
                return table if best.all() else table.filter(best)  # a filter copies, even if it keeps everything

    def merge(self) -> None:
        """Join many small parts into few, dropping superseded records. Call it under the run's lock."""
        for kind in KEYS:
            self._rewrite(kind)

    def set_damage_aside(self) -> None:
        """Rename damaged files, so that what they held is recorded again. Call it under the run's lock."""
        try:
            self.questions()
        except Damaged:
            _set_aside(self.folder / "questions.parquet")
        keys = self._format_1_keys()
        for kind in KEYS:
            for part in self._parts(kind):
                try:
                    _read(kind, part, SCHEMAS[kind].names, keys)
                except Damaged:
                    if not stated_checksum(part):
                        for records in migration.intact_records(kind, part, keys):
                            write_part(part.parent, records)
                    _set_aside(part)

    def _rewrite(self, kind: str, force: bool = False) -> None:
        """Rewrite the parts with a row for each question's present id, so that pandas can join them."""
        ids = defaultdict(list)
        for question in self.questions().select(["key", "id"]).to_pylist():
            ids[question["key"]].append(question["id"])
        parts = self._parts(kind)
        summary = self._joined(kind, parts, SUMMARY[kind])
        keys = summary["key"].to_pylist()
        best = _best(kind, summary)
        wanted = [ids.get(key, [None]) if is_best else [] for key, is_best in zip(keys, best, strict=True)]
        found = Counter(zip(keys, summary["id"].to_pylist(), strict=True))
        in_order = found == Counter((key, each) for key, row_ids in zip(keys, wanted, strict=True) for each in row_ids)
        if in_order and len(parts) <= math.ceil(len(keys) / ROWS_PER_PART) and not force:
            return

        held = SCHEMAS[kind].empty_table()
        done = 0
        old_keys = self._format_1_keys()
        for part in parts:
            table = _read(kind, part, SCHEMAS[kind].names, old_keys)
            held = pa.concat_tables([held, _once_for_each_id(table, wanted[done : done + len(table)])])
            done += len(table)
            while len(held) >= ROWS_PER_PART or (len(held) and part == parts[-1]):
                write_part(self.folder / kind, held[:ROWS_PER_PART])
                held = held[min(ROWS_PER_PART, len(held)) :]
        for part in parts:
            part.unlink()

    def _parts(self, kind: str) -> list[Path]:
        return sorted((self.folder / kind).glob("[0-9]*.parquet"))

    def _joined(self, kind: str, parts: Sequence[Path], columns: list[str]) -> pa.Table:
        keys = self._format_1_keys()
        tables = [_read(kind, part, columns, keys) for part in parts]
        return pa.concat_tables(tables) if tables else SCHEMAS[kind].empty_table().select(columns)

    def _format_1_keys(self) -> migration.Keys:
        return migration.keys_by_id_and_clip(self.questions()) if self.exists and self.settings()["format"] == 1 else {}

    def _relocated(self, questions: pa.Table, settings: dict[str, Any]) -> pa.Table:
        """If the run has moved, media that moved with it is found at the same place relative to it."""
        here = _full_path(self.folder)
        if (there := settings.get("folder", here)) == here:
            return questions

        @cache
        def moved(file: str | None) -> str | None:
            if file is None or Path(file).drive != Path(there).drive:
                return file
            beside = _full_path(Path(here, os.path.relpath(file, there)))
            return beside if Path(beside).is_file() else file

        for name in ("video_file", "audio_file"):
            files = pa.array([moved(file) for file in questions[name].to_pylist()], pa.string())
            questions = questions.set_column(questions.column_names.index(name), name, files)
        return questions


def _read(kind: str, part: Path, columns: list[str], format_1_keys: migration.Keys) -> pa.Table:
    with open_parquet(part) as file:
        if "key" in file.schema_arrow.names:
            return file.read(columns, use_threads=False).select(columns)
        return migration.upgraded_records(kind, file.read(use_threads=False), format_1_keys).select(columns)


def _best(kind: str, table: pa.Table) -> np.ndarray:
    worth = [error is None for error in table["error"].to_pylist()]
    if kind == "logits":
        worth = table["modality_logits"].combine_chunks().value_lengths().fill_null(0).to_pylist()
    keys = list(zip(*(table[name].to_pylist() for name in KEYS[kind]), strict=True))
    winners = {keys[row]: row for row in np.argsort(worth, kind="stable")}
    return np.isin(np.arange(len(table)), list(winners.values()))


def _once_for_each_id(records: pa.Table, ids: list[list[str | None]]) -> pa.Table:
    repeated = records.take(np.arange(len(records)).repeat([len(row_ids) for row_ids in ids]))
    column = pa.array([each for row_ids in ids for each in row_ids], pa.string())
    return repeated.set_column(records.column_names.index("id"), "id", column)


def _set_aside(path: Path) -> None:
    logger.warning("%s is damaged. It is set aside, and what it held will be recorded again.", path)
    path.replace(path.with_name(f".damaged-{path.name}"))


def _full_path(path: Path) -> str:
    return os.path.abspath(path)  # noqa: PTH100  # Path.resolve would follow links, which move with the project
