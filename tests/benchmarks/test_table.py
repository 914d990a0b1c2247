"""A user's table, as people really save it."""

import csv
import datetime
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook, load_workbook

from madlib import InputError, record
from madlib.benchmarks import read_benchmark
from madlib.options import LETTER_INSTRUCTION, PHRASE_INSTRUCTION, YES_NO_INSTRUCTION

HEADER = ["id", "video", "question", "answer", "group"]
ROWS = [
    ["007", "clips/caf\u00e9 1.mp4", "Is a dog barking, loudly; or is it not?", "yes", "NA"],
    ["010", "clips/b.mp4", 'Is it "None"?', "no", "01"],
]
EXPECTED = [(row[0], row[1], row[2] + YES_NO_INSTRUCTION, row[3], row[4]) for row in ROWS]


def as_csv(rows=ROWS, header=HEADER, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return text.getvalue()


def read(folder, contents, name="questions.csv"):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_benchmark("table", folder / name).questions


def summary(questions):
    return [(q.id, q.video, q.prompt, q.label, q.group) for q in questions]


@pytest.mark.parametrize(
    "contents",
    [
        as_csv(),
        as_csv(delimiter=";"),
        as_csv(delimiter="\t").encode("utf-16"),
        "\ufeff" + as_csv(lineterminator="\r\n"),
        as_csv(lineterminator="\r"),
        "sep=;\n" + as_csv(delimiter=";"),
        "My questions, second try\n\n" + as_csv(delimiter=";").replace("\n0", "\n;;;;\n\n0"),
        as_csv(header=[" ID", "Clip", "QUESTION ", "Ground_Truth", "Group"]),
        as_csv().replace("clips/", "clips\\"),
        as_csv().replace("a dog", "a\xa0dog"),
        as_csv().replace(",yes", ",YES").replace(",no", ",No."),
        as_csv().replace(",yes", ",TRUE").replace(",no", ", false "),
        as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
        as_csv([[*row, "", ""] for row in ROWS], [*HEADER, "notes", ""]),
        as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
    ],
)
def test_every_way_of_saving_gives_the_same_questions(tmp_path, contents):
    assert summary(read(tmp_path, contents)) == EXPECTED


def test_json_lines_and_xlsx_give_the_same_questions(tmp_path):
    lines = "\r\n\r\n".join(json.dumps(dict(zip(map(str.title, HEADER), row, strict=True))) for row in ROWS)
    assert summary(read(tmp_path, "\ufeff" + lines, "questions.jsonl")) == EXPECTED
    book = Workbook()
    sheet = book.create_sheet("Questions")
    for row in [["A title"], [], HEADER, [7, *ROWS[0][1:3], True, "NA"], [], ROWS[1]]:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "questions.xlsx")
    assert summary(read_benchmark("table", tmp_path / "questions.xlsx").questions) == EXPECTED


@settings(max_examples=60)
@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")).filter(str.strip), min_size=1
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_question_survives_a_csv(tmp_path_factory, texts, delimiter, line_end):
    contents = as_csv(
        [["a.mp4", text] for text in texts], ["video", "question"], delimiter=delimiter, lineterminator=line_end
    )
    assert [q.prompt for q in read(tmp_path_factory.getbasetemp(), contents)] == [
        text.strip().replace("\xa0", " ") for text in texts
    ]


def test_a_group_is_one_however_it_is_capitalised(tmp_path):
    questions = read(tmp_path, "video,question,group\na,Why?,Hearing\na,How?,hearing.\na,When?,C++\na,Where?,C")
    assert [question.group for question in questions] == ["Hearing", "Hearing", "C++", "C"]


def test_the_form_of_each_question(tmp_path):
    text = (
        "video,audio,question,answer,A,B,form,start,end\n"
        "a.mp4,,Which?,Dog,cat,dog,,,\n"
        'a.mp4,b.wav,Which?,a,cat,dog,,1,"2,5"\n'
        ",b.wav,How many?,2,,,,,\n"
        "a.mp4,,How many?,Two.,,,,,\n"
        "a.mp4,,Describe it.,,,,,,\n"
        "a.mp4,,Is it?,,,,Yes/No,,\n"
    )
    questions = read(tmp_path, text)
    assert [(q.prompt, q.label, q.choices, q.max_tokens > 1) for q in questions] == [
        ("Which?\nA. cat\nB. dog" + LETTER_INSTRUCTION, "B", ("A", "B"), False),
        ("Which?\nA. cat\nB. dog" + LETTER_INSTRUCTION, "A", ("A", "B"), False),
        *[("How many?" + PHRASE_INSTRUCTION, label, (), True) for label in ("2", "Two.")],
        ("Describe it.", None, (), True),
        ("Is it?" + YES_NO_INSTRUCTION, None, ("yes", "no"), False),
    ]
    assert [(q.video, q.audio, q.start, q.end) for q in questions[1:3]] == [
        ("a.mp4", "b.wav", 1, 2.5),
        ("b.wav", None, None, None),
    ]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "no header row"),
        ("video,query\na.mp4,Why?", "no header row with a column named 'question'"),
        ("video,question\n", "no questions"),
        ("video,clip,question\na,b,c", "row 1: the columns 'video' and 'clip'"),
        ("video,question\na.mp4,Why?\na.mp4,Red, or blue?", "row 3: it has more cells"),
        ('video,question\na.mp4,"Why?\nb.mp4,How?', "row 2: a quote is open"),
        ("video,question\na.mp4,Why?\n,How?", "row 3: it names no clip"),
        ("video,question\na.mp4,", "row 2: it has no question"),
        ("id,video,question\n1,a.mp4,Why?\n1,a.mp4,How?", "row 3: the id '1' is also that of row 2"),
        ("video,question,answer,options\na.mp4,Which?,A,B|A", "row 2: the answer 'A' could be option A or B"),
        ("video,question,answer,options\na.mp4,Which?,C,x|y", "row 2: the answer 'C' is none of the options"),
        ("video,question,start\na.mp4,Why?,1:30", "row 2: start must be a number of seconds"),
        ("video,question\na.mp4,Caf\u00e9?".encode("cp1252"), "line 2: the text is not UTF-8"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named_with_its_row(tmp_path, contents, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, contents)


def test_a_path_starts_from_the_table_and_is_never_an_address(tmp_path):
    (tmp_path / "cafe\u0301.mp4").write_text("x")
    read(tmp_path, "video,question\ncaf\u00e9.mp4,Why?\nhttp://localhost/a.mp4,Why?")
    assert list(read_benchmark("table", tmp_path / "questions.csv").files.values()) == [
        tmp_path / "cafe\u0301.mp4",
        None,
    ]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("start_time,end_time", "1.5,90"),
        ("Start (s),End (s)", "1.5 s,90s"),
        ("begin,stop", "0:00:01.5,00:01:30"),
        ("start_ms,End [min]", "1500,1.5"),
        ("start_frame,end_frame,clip_start_sec,t_end", "36,2160,1.5,90"),
    ],
)
def test_the_usual_names_and_units_of_a_window(tmp_path, header, cells):
    [question] = read(tmp_path, f"video,question,{header}\na.mp4,Why?,{cells}")
    assert (question.start, question.end) == (1.5, 90)


@pytest.mark.parametrize(
    ("header", "answer"),
    [
        ("option1,option2,option3", "2"),
        ("Option 1,Option 2,Option 3", "option 2"),
        ("a0,a1,a2", "1"),
        ("choice_a,choice_b,choice_c", "The dogs"),
        ("answer A,answer B,answer C", "(b)"),
    ],
)
def test_the_usual_names_of_options(tmp_path, header, answer):
    [question] = read(tmp_path, f"video,question,{header},answer,X\na.mp4,Which?,cat,dog,duck,{answer},12")
    assert (question.prompt, question.label) == ("Which?\nA. cat\nB. dog\nC. duck" + LETTER_INSTRUCTION, "B")


@pytest.mark.parametrize("heading", ["{letter}", "option_{letter}", "option{number}"])
def test_all_twenty_six_options_are_read_in_any_order(tmp_path, heading):
    row = {heading.format(letter=chr(64 + n), number=n): f"thing {n}" for n in range(26, 0, -1)}
    [question] = read(tmp_path, json.dumps(row | {"video": "a", "question": "Which?", "answer": "thing 19"}), "a.jsonl")
    assert (len(question.choices), question.label, "\nZ. thing 26\n" in question.prompt) == (26, "S", True)


def test_recording_says_which_columns_were_used(demo, clip_path, tmp_path, caplog):
    (tmp_path / "t.csv").write_text(f"Clip,question,End (s),option1,option2,notes,N\n{clip_path},Which?,2,x,y,,3")
    record("table", tmp_path / "t.csv", demo, tmp_path / "run")
    assert caplog.messages[0] == (
        "t.csv: columns used: Clip (as video), question, End (s) (as end), option1 (as option A), "
        "option2 (as option B). Not used: notes, N."
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('"answer": ["a", "b"]', "row 1: its answer must be one piece of text"),
        ('"group": {"a": 1}', "row 1: its group must be one piece of text"),
        ('"options": [["a"], "b"]', "each of its options must be one piece of text"),
        ('"answer": "\\ud83d"', "row 1: it is not valid Unicode"),
        ('"notes": ' + "[" * 100_000, "line 1: this JSON is nested too deeply"),
        ('"notes": ' + "9" * 5000, "line 1: this JSON has a number that is too long"),
        ('"start_frame": 30', "its start is given in frames"),
        ('"A": "x", "B": "y", "D": "z"', "the column 'D' leaves a gap"),
        ('"A": "x", "B": "", "C": "z"', "row 1: its 'B' is empty"),
        ('"A": "x", "B": "y", "options": "p|q"', "both in one cell and in columns"),
        ('"option1": "2", "option2": "1", "answer": "2"', "could be option A or B"),
    ],
    ids=lambda value: value[:30],
)
def test_a_json_row_that_cannot_be_meant_is_named(tmp_path, row, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, f'{{"video": "a.mp4", "question": "Why?", {row}}}', "questions.jsonl")


def workbook(path, **cells):
    book = Workbook()
    for row in [["video", "question", "answer", "notes", "end"], ["a.mp4", "Is it?", "yes"], [None, "Or not?", "no"]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    for place, value in cells.items():
        book.active[place] = value
    book.save(path)
    return path


def test_a_stray_cell_and_a_formula_in_an_unused_column_change_nothing(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Z1048576="x", XFD900000="y", D2="=1+1")
    assert [(q.video, q.label) for q in read_benchmark("table", path).questions] == [("a.mp4", "yes"), ("a.mp4", "no")]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"C3": '=IF(1,"no","yes")'}, "row 3: the cell C3 is a formula with no stored value"),
        ({"C2": "#N/A"}, "row 2: the cell C2 holds the error #N/A"),
        ({"G2": "duck"}, "row 2: it has more cells than the header, such as 'duck'. Give it a heading"),
    ],
)
def test_a_cell_without_a_meaning_is_named(tmp_path, cells, cause):
    with pytest.raises(InputError, match=cause):
        read_benchmark("table", workbook(tmp_path / "a.xlsx", **cells))


def test_a_time_that_a_spreadsheet_took_for_hours_is_refused(tmp_path):
    book = load_workbook(path := workbook(tmp_path / "a.xlsx", E2=datetime.time(0, 1, 30), E3=datetime.time(1, 30)))
    book.active["E3"].number_format = "h:mm"
    book.save(path)
    with pytest.raises(InputError, match="row 3: end must be a number of seconds"):
        read_benchmark("table", path)


@pytest.mark.parametrize("limit", ["madlib.benchmarks.sheets.MOST_ROWS", "madlib.benchmarks.files.MOST_BYTES"])
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limit, 1)
    (tmp_path / "a.csv").write_text(as_csv())
    for path in (tmp_path / "a.csv", workbook(tmp_path / "a.xlsx")):
        with pytest.raises(InputError, match="which is the limit"):
            read_benchmark("table", path)
