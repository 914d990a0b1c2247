"""Replies as files: those that the paper's code writes for CMM and AVHBench, and plain tables."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from madlib.benchmarks import BENCHMARKS
from madlib.benchmarks.files import at_row, read_json
from madlib.common.errors import InputError
from madlib.common.saving import replacing, spreadsheet_csv
from madlib.common.text import printable
from madlib.runs.replies import ERROR_MARK, Judge, Replies, is_scored, text_and_error
from madlib.runs.scoring import Scorer

REPLY_KEYS = {"cmm": "pred", "avhbench": "prediction"}


class Predictions:
    """A file of the paper's code, scored by the same rules as a run."""

    def __init__(self, path: Path) -> None:
        rows = read_json(path)
        keys = rows[0] if rows and isinstance(rows[0], dict) else {}
        if (name := next((name for name, key in REPLY_KEYS.items() if key in keys), None)) is None:
            raise InputError(f"{path} is not a file of predictions: its rows have neither `pred` nor `prediction`.")
        self.benchmark = BENCHMARKS[name]
        judged = []
        assert self.benchmark.question
        for index, row in enumerate(rows):
            with at_row(path, index + 1):
                text, _ = text_and_error(row[REPLY_KEYS[name]], "the reply")
                if name == "avhbench":
                    row = row | {"text": row["question"], "label": row["ground_truth"]}
                else:
                    row = {"audio_path": None} | row | {"video_path": row.get("video_path") or str(index)}
                question = self.benchmark.question(index, row)
            judged.append(vars(question) | {"clip": question.video, "text": text})
        table = pd.DataFrame(judged, dtype=object)
        self._questions = table[is_scored(table)]

    def score(self) -> pd.DataFrame:
        replies = Replies.blank(np.full(len(self._questions), None))
        replies.texts[:] = self._questions["text"]
        return Scorer(self._questions, self.benchmark).score(Judge(self._questions)(replies))


def export(path: Path, benchmark: str, replies: pd.DataFrame, fields: list[dict[str, Any]]) -> None:
    """Write what `Run.predict` gives. `fields` are its questions' rows in the benchmark's own file."""
    suffix = path.suffix.lower()
    if suffix not in (".json", ".jsonl", ".csv", ".xlsx"):
        raise InputError(f"{path} must end in .json, .jsonl, .csv or .xlsx.")
    if suffix == ".csv":
        contents = spreadsheet_csv(replies, index=False).encode("utf-8-sig")  # the mark tells Excel the encoding
    elif suffix == ".xlsx":
        contents = _workbook(replies)
    else:
        rows = _json_rows(benchmark, replies, fields)
        as_lines = suffix == ".jsonl" or benchmark == "cmm"  # the paper's code writes CMM's lines to a .json
        parts = [json.dumps(row) for row in rows] if as_lines else [json.dumps(rows, indent=2)]
        contents = "".join(f"{part}\n" for part in parts).encode()
    with replacing(path) as file:
        file.write(contents)


def _json_rows(benchmark: str, replies: pd.DataFrame, fields: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = json.loads(replies.to_json(orient="records"))
    said = [row["text"] if row["error"] is None else f"{ERROR_MARK} {row['error']}" for row in rows]
    if benchmark == "cmm":
        return [source | {"pred": text} for source, text in zip(fields, said, strict=True)]
    if benchmark == "avhbench":
        return [
            {"video_id": source["video_id"], "task": source["task"], "question": row["prompt"]}
            | {"ground_truth": source["label"], "prediction": text}
            for source, row, text in zip(fields, rows, said, strict=True)
        ]
    return rows


def _workbook(table: pd.DataFrame) -> bytes:
    from openpyxl import Workbook

    book = Workbook()
    contents = io.BytesIO()
    values = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    for row, items in enumerate([list(table.columns), *values], 1):
        for column, item in enumerate(items, 1):
            is_text = isinstance(item, str)
            cell = book.active.cell(row, column, printable(item) if is_text else item)
            if is_text:
                cell.data_type = "s"  # openpyxl takes text that starts with = for a formula
    book.save(contents)
    return contents.getvalue()
