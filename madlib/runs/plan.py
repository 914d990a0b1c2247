"""What a recording has to do: its questions, and what the run lacks of them. Free of torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from madlib.benchmarks import QuestionSet
from madlib.benchmarks.files import Row
from madlib.benchmarks.formats import stored_fields
from madlib.fusion import RULES
from madlib.options import AnswerKey
from madlib.runs.digests import digest, question_key
from madlib.runs.store import Store

Retry = Callable[[Row], bool]  # whether to try again what this failed record stands for


@dataclass
class Task:
    """A question, and what the run lacks of it."""

    question: Row
    needs_logits: bool
    answers: list[AnswerKey] = field(default_factory=list)
    is_retry: bool = False


def question_rows(found: QuestionSet, window: float | None, store: Store) -> list[Row]:
    """The rows of questions.parquet, and `has_media`. `clip` is the same for the same contents under any name."""
    contents = store.digests().of_files(dict.fromkeys(filter(None, found.files.values())))
    earlier = {_media(row): row["clip"] for row in store.questions().to_pylist()}
    rows = []
    for question in found.questions:
        names = {key: name for key, name in (("video_file", question.video), ("audio_file", question.audio)) if name}
        files = {key: found.files[name] or found.folder / name for key, name in names.items()}
        end = question.end if window is None else min(question.end or math.inf, (question.start or 0) + window)
        paths = {"audio_file": None} | {key: str(file.absolute()) for key, file in files.items()}
        row = vars(question) | paths | {"end": end, "fields": stored_fields(question.fields)}
        row["has_media"] = all(file in contents for file in files.values())
        row["clip"] = digest(
            [contents.get(files[key], names[key]) for key in names], float(question.start or 0), end and float(end)
        )
        if not row["has_media"]:  # media that has since gone missing leaves its records standing
            row["clip"] = earlier.get(_media(row), row["clip"])
        rows.append(row | {"key": question_key(row)})
    return rows


def listed_questions(store: Store, found: QuestionSet, rows: list[Row], chosen: list[Row]) -> list[Row]:
    """The chosen questions, and those that the run had and that only `limit` or `groups` leaves out this time."""
    earlier = store.questions().to_pylist()
    keys, ids = {row["key"] for row in earlier + chosen}, {row["id"] for row in rows}
    other_groups = [row for row in earlier if row["group"] in found.other_groups and row["id"] not in ids]
    return [row for row in rows if row["key"] in keys] + other_groups


def pending_tasks(
    store: Store, questions: list[Row], queries: int, generated: Sequence[AnswerKey], retry: Retry
) -> list[Task]:
    """One for each distinct question that lacks logits for so many queries, or one of the generated answers."""
    logits = {record["key"]: record for record in store.records("logits", summary=True).to_pylist()}
    answers = {
        (record["key"], record["method"], record["gamma"]): record
        for record in store.records("answers", summary=True).to_pylist()
    }
    tasks = []
    for key, question in {question["key"]: question for question in questions}.items():
        record = logits.get(key)
        failed = bool(record and record["error"])
        if record and (not question["has_media"] or (failed and not retry(record))):
            continue
        task = Task(question, not record or len(record["modality_logits"] or ()) < queries, is_retry=failed)
        for method, gamma in generated:
            if question["max_tokens"] == 1 and method in RULES:  # it is replayed
                continue
            answer = answers.get((key, method, gamma))
            if not answer or (answer["error"] and retry(answer)):
                task.answers.append((method, gamma))
                task.is_retry |= bool(answer)
        if task.needs_logits or task.answers:
            tasks.append(task)
    return tasks


def _media(question: Row) -> tuple[object, ...]:
    return question["video"], question["audio"], question["start"], question["end"]
