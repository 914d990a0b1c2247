"""What a recording has to do: its questions, and what the run lacks of them. Free of torch."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from madlib.benchmarks import QuestionSet
from madlib.benchmarks.files import Row
from madlib.benchmarks.formats import stored_fields
from madlib.benchmarks.question import reinstructed
from madlib.runs.digests import digest, question_key
from madlib.runs.logits import StoredLogits
from madlib.runs.methods import AnswerKey, RunMethod
from madlib.runs.store import Store

Retry = Callable[[Row], bool]  # whether to try again what this failed record stands for


@dataclass
class Task:
    """A question, and what the run lacks of it."""

    question: Row
    needs_logits: bool = False
    methods: list[RunMethod] = field(default_factory=list)  # whose answers are to be generated
    is_retry: bool = False


def question_rows(found: QuestionSet, settings: Mapping[str, Any], store: Store) -> list[Row]:
    """The rows of questions.parquet, with `has_media` and any clip from `arrays`.

    `clip` is the same for the same contents under any name.
    """
    digests = store.digests().of_files(dict.fromkeys(filter(None, found.files.values())))
    contents = {name: digests[file] for name, file in found.files.items() if file in digests}
    contents |= {name: str(clip.key) for name, clip in found.arrays.items()}
    earlier = {_media(row): row["clip"] for row in store.questions().to_pylist()}

    def full_path(name: str | None) -> str | None:
        return name and str((found.files.get(name) or found.folder / name).absolute())

    rows = []
    for question in found.questions:
        names = [name for name in (question.video, question.audio) if name]
        end = question.end
        if settings["window"] is not None:
            end = min(end or math.inf, (question.start or 0) + settings["window"])
        row = vars(reinstructed(question, settings["prompt"].get("instruction"))) | {
            "end": end,
            "video_file": full_path(question.video),
            "audio_file": full_path(question.audio),
            "fields": stored_fields(question.fields),
            "clip": digest(
                [contents.get(name, name) for name in names], float(question.start or 0), end and float(end)
            ),
            "has_media": all(name in contents for name in names),
            "arrays": found.arrays.get(question.video),
        }
        if not row["has_media"]:  # media that has since gone missing leaves its records standing
            row["clip"] = earlier.get(_media(row), row["clip"])
        rows.append(row | {"key": question_key(row)})
    return rows


def listed_questions(store: Store, found: QuestionSet, rows: list[Row], chosen: list[Row]) -> list[Row]:
    """The chosen questions, and those that the run had and that only `limit` or `groups` leaves out this time."""
    earlier = store.questions().to_pylist()
    keys = {row["key"] for row in earlier + chosen}
    ids = {row["id"] for row in rows}
    other_groups = [row for row in earlier if row["group"] in found.other_groups and row["id"] not in ids]
    return [row for row in rows if row["key"] in keys] + other_groups


def pending_tasks(
    store: Store, questions: list[Row], queries: int, methods: Sequence[RunMethod], retry: Retry
) -> list[Task]:
    """A task for each question that lacks logits for so many queries, or lacks a generated answer."""
    logits = {record["key"]: record for record in store.records("logits", summary=True).to_pylist()}
    answers = {answer_key(record): record for record in store.records("answers", summary=True).to_pylist()}
    answer_keys = _answer_keys(store, questions, methods, answers)
    planned: set[str | AnswerKey] = set()  # questions that ask the same of the same clip share their records

    tasks = []
    for row, question in enumerate(questions):
        record = logits.get(question["key"])
        has_failed = bool(record and record["error"])
        if record and (not question["has_media"] or (has_failed and not retry(record))):
            continue
        task = Task(question, is_retry=has_failed)
        if question["key"] not in planned:
            task.needs_logits = not record or len(record["modality_logits"] or ()) < queries
        for method, keys in zip(methods, answer_keys, strict=True):
            if (key := keys[row]) is None or not method.generates(question["max_tokens"]):
                continue
            if key in planned and method.is_built_in:  # a user's may tell them apart by their rows
                continue
            answer = answers.get(key)
            if not answer or (answer["error"] and retry(answer)):
                task.methods.append(method)
                task.is_retry |= bool(answer)
            planned.add(key)
        planned.add(question["key"])
        if task.needs_logits or task.methods:
            tasks.append(task)
    return tasks


def answer_key(record: Row) -> AnswerKey:
    return AnswerKey(*(record[name] for name in AnswerKey._fields))


def _answer_keys(
    store: Store, questions: list[Row], methods: Sequence[RunMethod], stored: Container[AnswerKey]
) -> list[Sequence[AnswerKey | None]]:
    """For each method, the key of each question's answer. None where a gate is known to be shut."""
    if not store.exists or all(method.is_built_in and not method.gated for method in methods):
        return [[method.answer_key(question["key"]) for question in questions] for method in methods]
    logits = StoredLogits(store.records("logits"), pd.DataFrame(questions), store.settings()["missing_modality"])
    return [
        [
            None if is_shut else key
            for key, is_shut in zip(logits.answer_keys(each, stored), logits.shut(each), strict=True)
        ]
        for each in methods
    ]


def _media(question: Row) -> tuple[object, ...]:
    return question["video"], question["audio"], question["start"], question["end"]
