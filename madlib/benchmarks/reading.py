"""From a benchmark's name and a path to its questions and their media files."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from madlib.benchmarks.catalogue import BENCHMARKS, Benchmark, find_benchmark
from madlib.benchmarks.files import DataFolder, at_row
from madlib.benchmarks.modality import modality_questions
from madlib.benchmarks.question import Question, with_vocabulary
from madlib.benchmarks.sheets import Sheet
from madlib.benchmarks.table import COLUMNS, read_table
from madlib.common.errors import InputError, check_unicode
from madlib.common.paths import user_path

if TYPE_CHECKING:
    import pandas as pd

    from madlib.media import Clip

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
    columns_note: str = ""  # of a user's table: which columns were used, and which were not
    arrays: dict[str, "Clip"] = field(default_factory=dict)  # a DataFrame's clips that have no file, by name

    @property
    def in_demo_world(self) -> bool:
        """Whether this is one of the demo world's sets. A user's table never is, even in such a folder."""
        return self.name != "table" and (self.folder / DEMO_WORLD_MARK).exists()

    def check_media(self) -> None:
        if missing := [name for name, path in self.files.items() if path is None]:
            more = f", and {len(missing) - MISSING_SHOWN:,} more" if len(missing) > MISSING_SHOWN else ""
            raise InputError(
                f"{len(missing):,} of {len(self.files):,} media files are missing from {self.folder}: "
                f"{', '.join(missing[:MISSING_SHOWN])}{more}. With --allow-missing, their questions count as failed."
            )


def read_benchmark(
    name: str, data: "str | os.PathLike[str] | pd.DataFrame", groups: Sequence[str] | None = None
) -> QuestionSet:
    """Read the questions of these groups, by default the paper's, from a folder, a file or a DataFrame."""
    benchmark = find_benchmark(name)
    if name == "table":
        return _read_own_table(data, groups)
    path = _existing(data)
    folder = DataFolder(path if path.is_dir() else path.parent)
    if name == "modality":
        questions = modality_questions(_read_annotations(BENCHMARKS["video-mme"], path, folder), folder.root)
    else:
        questions = _read_annotations(benchmark, path, folder)
    if benchmark.has_vocabulary:
        questions = with_vocabulary(questions)
    questions, other_groups = _in_groups(path, questions, groups, benchmark)
    folder = DataFolder(folder.root)  # anew, because reading OmniBench may have written its media out
    return QuestionSet(
        name, questions, folder.root, {each: folder.media(each) for each in _media(questions)}, other_groups
    )


def _read_own_table(data: "str | os.PathLike[str] | pd.DataFrame", groups: Sequence[str] | None) -> QuestionSet:
    sheet: Sheet
    if hasattr(data, "columns"):
        from madlib.benchmarks.dataframes import DataFrameSheet

        sheet = DataFrameSheet(data, COLUMNS)
        folder = Path.cwd()
        arrays = sheet.arrays
    elif (path := _existing(data)).is_dir():
        raise InputError(f"{data} is a folder. Name the CSV, JSON Lines or xlsx file.")
    else:
        sheet = Sheet(path, COLUMNS)
        folder = path.parent
        arrays = {}
    questions, columns_note = read_table(sheet)
    questions, other_groups = _in_groups(sheet.path, questions, groups, BENCHMARKS["table"])
    files = {name: _beside(folder, name) for name in _media(questions) if name not in arrays}
    return QuestionSet("table", questions, folder, files, other_groups, columns_note, arrays)


def _existing(data: object) -> Path:
    if not isinstance(data, str | os.PathLike):
        raise InputError(f'data must be a path or, for "table", a DataFrame; not a {type(data).__name__}.')
    if not (path := user_path(data)).exists():
        raise AbsentBenchmark(f"{data} does not exist.")
    check_unicode(str(path.absolute()), "The path")
    return path


def _media(questions: list[Question]) -> list[str]:
    return list(dict.fromkeys(name for question in questions for name in (question.video, question.audio) if name))


def _read_annotations(benchmark: Benchmark, path: Path, folder: DataFolder) -> list[Question]:
    assert benchmark.question
    files = folder.annotations(benchmark.annotations) if path.is_dir() else [path]
    if not files:
        raise AbsentBenchmark(f"{path} does not hold {benchmark.title}: there is no {benchmark.annotations[0]} in it.")
    if len(files) > 1 and (files[0].suffix != ".parquet" or files[0].parent != files[-1].parent):  # else shards
        raise InputError(f"{benchmark.title}'s questions could be {files[0]} or {files[-1]}. Name the file.")
    questions = list[Question]()
    uses = Counter[str]()
    for file in files:
        for number, row in enumerate(benchmark.rows(file), 1):
            with at_row(file, number):
                question = benchmark.question(len(questions), row)
            uses[question.id] += 1  # MUSIC-AVQA's older file repeats some ids
            questions.append(replace(question, id=f"{question.id}#{uses[question.id]}".removesuffix("#1")))
    return questions


def _in_groups(
    source: Path, questions: list[Question], groups: Sequence[str] | None, benchmark: Benchmark
) -> tuple[list[Question], set[str]]:
    """The questions of these groups, and the names of the other groups."""
    if not questions:
        raise InputError(f"{source} has no questions.")
    present = list(dict.fromkeys(question.group for question in questions))
    asked = [groups] if isinstance(groups, str) else groups
    if unknown := [group for group in asked or () if group not in (*present, "all")]:
        raise InputError(f"There is no group {unknown[0]!r}. Choose from {', '.join(present)}, or all.")
    wanted = set(present if "all" in (asked or ()) else asked or benchmark.paper_groups or present)
    if wanted.isdisjoint(present):
        raise InputError(f"None of the paper's groups is here. With --groups, choose from {', '.join(present)}.")
    return [question for question in questions if question.group in wanted], set(present) - wanted


def _beside(folder: Path, name: str) -> Path | None:
    """Find a file from the table's folder, in either Unicode form: macOS stores an accent apart from its letter."""
    spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    paths = (folder / user_path(spelling) for spelling in spellings)
    return next(filter(os.path.isfile, paths), None)
