"""From a benchmark's name and a path to its questions and their media files."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from madlib.benchmarks.catalogue import BENCHMARKS, Benchmark, find_benchmark
from madlib.benchmarks.files import DataFolder, at_row
from madlib.benchmarks.modality import modality_questions
from madlib.benchmarks.question import Question, with_vocabulary
from madlib.benchmarks.table import read_table
from madlib.errors import InputError, check_unicode

MISSING_SHOWN = 20
DEMO_WORLD_MARK = "demo-world.txt"  # a file in each of the demo world's sets, whose scores are no benchmark's


class AbsentBenchmark(InputError):
    """The folder does not hold this benchmark at all."""


@dataclass(frozen=True)
class QuestionSet:
    name: str
    questions: list[Question]
    folder: Path
    files: dict[str, Path | None]  # by the names that the questions give; None for one that is missing
    other_groups: set[str]  # of the benchmark, which were not asked for
    columns_note: str  # of a user's table: which columns were used, and which were not

    @property
    def in_demo_world(self) -> bool:
        """A table of the user's beside the demo world's is still the user's."""
        return self.name != "table" and (self.folder / DEMO_WORLD_MARK).exists()

    def check_media(self) -> None:
        if missing := [name for name, path in self.files.items() if path is None]:
            more = f", and {len(missing) - MISSING_SHOWN:,} more" if len(missing) > MISSING_SHOWN else ""
            raise InputError(
                f"{len(missing):,} of {len(self.files):,} media files are missing from {self.folder}: "
                f"{', '.join(missing[:MISSING_SHOWN])}{more}. With --allow-missing, their questions count as failed."
            )


def read_benchmark(name: str, data: str | os.PathLike[str], groups: Sequence[str] | None = None) -> QuestionSet:
    """`data` is the benchmark's folder, or its annotation file. `groups` may be ["all"]; the default is the paper's."""
    benchmark, path = find_benchmark(name), Path(data).expanduser()
    if not path.exists():
        raise AbsentBenchmark(f"{data} does not exist.")
    folder = DataFolder(path if path.is_dir() else path.parent)
    check_unicode(str(path.absolute()), "The path")
    columns_note = ""
    if name == "table":
        if path.is_dir():
            raise InputError(f"{data} is a folder. Name the CSV, JSON Lines or xlsx file.")
        questions, columns_note = read_table(path)
    elif name == "modality":
        questions = modality_questions(_read_annotations(BENCHMARKS["video-mme"], path, folder), folder.root)
    else:
        questions = _read_annotations(benchmark, path, folder)
    if not questions:
        raise InputError(f"{data} has no questions.")
    groups_present = {question.group for question in questions}
    questions = _in_groups(with_vocabulary(questions) if benchmark.has_vocabulary else questions, groups, benchmark)
    folder = DataFolder(folder.root)  # anew, because reading OmniBench may have written its media out
    names = dict.fromkeys(name for question in questions for name in (question.video, question.audio) if name)
    files = {file: _beside(folder.root, file) if name == "table" else folder.media(file) for file in names}
    other_groups = groups_present - {question.group for question in questions}
    return QuestionSet(name, questions, folder.root, files, other_groups, columns_note)


def _read_annotations(benchmark: Benchmark, path: Path, folder: DataFolder) -> list[Question]:
    assert benchmark.question
    files = folder.annotations(benchmark.annotations) if path.is_dir() else [path]
    if not files:
        raise AbsentBenchmark(f"{path} does not hold {benchmark.title}: there is no {benchmark.annotations[0]} in it.")
    if len(files) > 1 and (files[0].suffix != ".parquet" or files[0].parent != files[-1].parent):  # else shards
        raise InputError(f"{benchmark.title}'s questions could be {files[0]} or {files[-1]}. Name the file.")
    questions, uses = list[Question](), Counter[str]()
    for file in files:
        for number, row in enumerate(benchmark.rows(file), 1):
            with at_row(file, number):
                question = benchmark.question(len(questions), row)
            uses[question.id] += 1  # MUSIC-AVQA's older file repeats some ids
            questions.append(replace(question, id=f"{question.id}#{uses[question.id]}".removesuffix("#1")))
    return questions


def _in_groups(questions: list[Question], groups: Sequence[str] | None, benchmark: Benchmark) -> list[Question]:
    present = list(dict.fromkeys(question.group for question in questions))
    asked = [groups] if isinstance(groups, str) else groups
    if unknown := [group for group in asked or () if group not in (*present, "all")]:
        raise InputError(f"There is no group {unknown[0]!r}. Choose from {', '.join(present)}, or all.")
    wanted = set(present if "all" in (asked or ()) else asked or benchmark.paper_groups or present)
    if wanted.isdisjoint(present):
        raise InputError(f"None of the paper's groups is here. With --groups, choose from {', '.join(present)}.")
    return [question for question in questions if question.group in wanted]


def _beside(folder: Path, name: str) -> Path | None:
    """A table's paths start from its own folder. macOS stores an accent apart from its letter."""
    spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    paths = (folder / os.path.expanduser(spelling) for spelling in spellings)  # noqa: PTH111  # it never raises
    return next(filter(os.path.isfile, paths), None)
