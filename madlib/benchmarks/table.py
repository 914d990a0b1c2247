"""A user's own table of clips and questions."""

import re
import unicodedata
from dataclasses import replace
from itertools import product

from madlib.benchmarks.files import Row, at_row
from madlib.benchmarks.question import Question, free_text, multiple_choice, short_answer, yes_no
from madlib.benchmarks.sheets import Columns, Sheet, cell, plain
from madlib.benchmarks.table_options import OptionColumns
from madlib.benchmarks.words import typed_words
from madlib.common.errors import InputError

# A column of times is named by its edge and its unit, as "End (s)" and "start_time_ms" are.
EDGES = {"start": ("start", "begin"), "end": ("end", "stop", "finish")}
AROUND_AN_EDGE = ("{}", "{} time", "{} timestamp", "time {}", "t {}", "clip {}", "segment {}", "video {}")
UNITS = {
    "": ("", "s", "sec", "secs", "second", "seconds", "in seconds"),
    " ms": ("ms", "msec", "milliseconds"),
    " min": ("min", "mins", "minutes"),
    " frame": ("frame", "frames"),
}
SECONDS_IN = {"": 1.0, " ms": 0.001, " min": 60.0}
COLUMNS = Columns(
    {
        "id": ["question id", "qid"],
        "video": [
            *("clip", "file", "path", "media", "image"),
            *("video path", "video file", "clip path", "image path", "file path", "file name"),
        ],
        "audio": ["sound", "audio path", "audio file"],
        "question": ["prompt"],
        "answer": ["label", "ground truth", "gt", "correct answer", "correct option", "correct choice"],
        "group": ["category"],
        "form": ["answer form"],
        "options": ["choices", "candidates"],
        **{
            edge + unit: [
                f"{around.format(word)} {ending}"
                for word, around, ending in product(EDGES[edge], AROUND_AN_EDGE, UNITS[unit])
            ]
            for edge, unit in product(EDGES, UNITS)
        },
    },
    required=[("video", "audio"), ("question",)],
)
NO_GROUP = "ungrouped"
YES_NO_SPELLINGS = {"yes": "yes", "y": "yes", "true": "yes", "no": "no", "n": "no", "false": "no"}
FORMS = {"yesno": yes_no, "short": short_answer, "free": free_text}
HEADINGS_SHOWN = 30


def read_table(sheet: Sheet) -> tuple[list[Question], str]:
    """Its questions, and a sentence on which columns were used and which were not."""
    path = sheet.path
    try:
        option_columns = OptionColumns(name for name in sheet.headings if name not in COLUMNS.known)
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None
    used = {*COLUMNS.known, *option_columns.names}
    questions: list[Question] = []
    rows_by_id = dict[str, int]()
    groups = dict[str, str]()
    for number, row in sheet.rows:
        with at_row(path, number):
            question = _question(len(questions) + 1, row, option_columns)
            if (earlier := rows_by_id.setdefault(question.id, number)) != number:
                raise InputError(f"the id {question.id!r} is also that of row {earlier}")
        # A group is one group however it is capitalised, and goes by its first spelling.
        key = unicodedata.normalize("NFKC", question.group).casefold().rstrip(".")
        numbers = {name: value for name, value in sheet.numbers.get(number, {}).items() if name not in used}
        questions.append(replace(question, group=groups.setdefault(key, question.group), fields=row | numbers))
    return questions, f"{path.name}: {_columns_note(sheet.headings, option_columns)}"


def _columns_note(headings: dict[str, str], option_columns: OptionColumns) -> str:
    roles = {name: name for name in COLUMNS.known - {"start frame", "end frame"}}
    roles |= {name: f"option {chr(ord('A') + place)}" for place, name in enumerate(option_columns.names)}
    used = [
        heading if plain(heading) == plain(roles[name]) else f"{heading} (as {roles[name]})"
        for name, heading in headings.items()
        if name in roles
    ]
    unused = [heading for name, heading in headings.items() if name not in roles]
    more = f", and {len(unused) - HEADINGS_SHOWN:,} more" if len(unused) > HEADINGS_SHOWN else ""
    return f"columns used: {', '.join(used)}. Not used: {', '.join(unused[:HEADINGS_SHOWN]) or 'none'}{more}."


def _question(count: int, row: Row, option_columns: OptionColumns) -> Question:
    video, audio = (cell(row, name).replace("\\", "/") for name in ("video", "audio"))
    if not video and not audio:
        raise InputError("it names no clip")
    if "question" not in row:
        raise InputError("it has no question")
    start, end = _seconds(row, "start"), _seconds(row, "end")
    if end is not None and end <= (start or 0):
        raise InputError("the end must come after the start")
    answer = cell(row, "answer")
    question = Question(
        id=cell(row, "id") or str(count),
        video=video or audio,
        group=cell(row, "group") or NO_GROUP,
        prompt=cell(row, "question").replace("\N{NO-BREAK SPACE}", " ").strip(),  # as pasted from a web page
        label=answer or None,
        audio=(video and audio) or None,
        start=start,
        end=end,
        fields=row,
    )
    if options := option_columns.options(row):
        return multiple_choice(
            replace(question, label=option_columns.letter(answer, options) if answer else None), options
        )
    said = typed_words(answer)
    if answer and not said:
        raise InputError(f"the answer {answer!r} has no word in it. Leave the cell empty if there is none")
    spelt = YES_NO_SPELLINGS.get(" ".join(said))
    form = plain(cell(row, "form")) or ("yesno" if spelt else "short" if answer else "free")
    if form not in FORMS:
        raise InputError(f"the form {row['form']!r} is not yes-no, short or free")
    return FORMS[form](replace(question, label=spelt or question.label) if FORMS[form] is yes_no else question)


def _seconds(row: Row, edge: str) -> float | None:
    if (unit := next((unit for unit in UNITS if edge + unit in row), None)) is None:
        return None
    if unit not in SECONDS_IN:
        raise InputError(f"its {edge} is given in frames. Add a column named {edge}, in seconds")
    text = cell(row, edge + unit)
    if clock := re.fullmatch(r"(\d{1,3}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)", text):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    number = text if unit else text.removesuffix("s").rstrip()
    # A comma before three digits could mark thousands or decimals, and 1:30 hours or minutes.
    if not re.fullmatch(r"(\d{1,20}\.?|\d{0,20}(\.\d+|,\d{1,2}|,\d{4,}))([eE][+-]?\d\d?)?", number):
        wanted = f"a number of{unit}" if unit else "a number of seconds, such as 90.5, or a time such as 0:01:30.5"
        raise InputError(f"{edge} must be {wanted}, not {text!r}")
    return float(number.replace(",", ".")) * SECONDS_IN[unit]
