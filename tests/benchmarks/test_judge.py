"""What a reply is taken to say, whoever made it."""

import json
import shutil
import string
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from num2words import num2words

import madlib
from madlib.benchmarks.parsing import Rubric, judge, parse_reply
from madlib.benchmarks.question import YES_NO

RIGHT = {
    "indoor": ["Indoors.", "It is inside"],
    "drum": ["Drums", "The drums, I think"],
    "bagpipe": ["Bagpipes"],
    "congas": ["Conga"],
    "puppies": ["A puppy"],
    "horse": ["Horses."],
    "bass": ["Basses"],
    "left": ["On the left.", "The left side", "The one on the left", "Answer: left"],
    "on the left": ["Left"],
    "piano": ["The piano", "**Piano** (a grand)", "I hear a piano."],
    "dog": ["A dog", "It's a dog barking"],
    "acoustic_guitar": ["Acoustic guitar"],
    "black and white": ["Black & white"],
    "zero": ["None", "0"],
    "middle": ["Center", "In the centre."],
    "simultaneously": ["At the same time"],
    "12": ["twelve", "12.0", "There are twelve dogs."],
    "two": ["2", "Two: one violin and one cello", "Two (2)"],
    "1000": ["1,000", "A thousand"],
    "-5": ["Minus five", "\N{MINUS SIGN}5"],
    "0.5": [".50", "zero point five"],
    "more than ten": ["More than 10"],
    "C#": ["c\N{MUSIC SHARP SIGN}."],
    "A-": ["A-", "It is an A-."],
    "A": ["A.", "The answer is A"],
    "It is raining": ["Raining", "it's raining"],
    "answer": ["An answer."],
    "no one": ["No-one"],
    "काम": ["काम।"],
    "caf\u00e9": ["CAFE\u0301"],
}
WRONG = {
    "C": ["C#", "C sharp", "C++", "Cello"],
    "5": ["-5", "0.5", ".5", "<5", "5.5", "5th", "5:30", "fifty five"],
    "A-": ["A+", "A"],
    "AB+": ["AB-"],
    "A": ["A dog", "A-"],
    "2": ["2/3", "2-3", "2nd"],
    "twenty": ["Twenty-one"],
    "one": ["No one", "One hundred"],
    "no": ["No one knows"],
    "$5": ["€5"],
    "right": ["The right answer is left"],
    "in the box": ["On the box"],
    "piano": ["Not a piano", "Violin"],
    "acoustic_guitar": ["Guitar"],
    "कम": ["काम"],
    "दिन": ["दीन", "दान"],
    "ปี": ["ปู", "ป่า"],
    "ไม่": ["ไม้"],
}
HEDGED = {
    "one": [
        "One or two",
        "One, maybe two",
        "One to three dogs",
        "One violin or two",
        "1 / 2",
        "One and a half",
        "1 dozen",
    ],
    "piano": ["Piano and violin", "Piano, or perhaps an organ", "Piano/organ", "Violin or piano", "", "..."],
}


def pairs(table):
    return [(label, reply) for label, replies in table.items() for reply in replies]


@pytest.mark.parametrize(("label", "reply"), pairs(RIGHT))
def test_a_natural_way_to_give_the_answer_is_right(label, reply):
    assert judge(reply, Rubric(label)) == label


@pytest.mark.parametrize(("label", "reply"), pairs(WRONG))
def test_another_answer_is_wrong_and_not_unparsed(label, reply):
    assert judge(reply, Rubric(label)) == reply


@pytest.mark.parametrize(("label", "reply"), pairs(HEDGED))
def test_several_answers_or_none_are_unparsed(label, reply):
    assert judge(reply, Rubric(label)) is None


@given(st.integers(0, 999_999))
def test_a_number_in_words_is_that_number_alone(number):
    reply = num2words(number).replace(",", "")
    assert [judge(reply, Rubric(str(each))) == str(each) for each in (number, number + 1)] == [True, False]


@pytest.mark.parametrize(
    ("parsed", "reply"),
    pairs({"no": ["No, that is not correct.", "\n> _no_.", "No- it is not", "No dog is barking", "No, no dog"]})
    + pairs({"yes": ["**YES**", '"Yes"\u2014a dog', "The answer is yes.", "Yes, no doubt", "Yes, and it is loud"]})
    + pairs({None: ["Not sure", "Piano", "Nobody", "Yesterday", "I think yes", "", "No's", "There is no sound"]})
    + pairs({None: ["Yes/No", "Yes or no", "Yes, no", "Yes and no", "No one knows", "No idea", "No way to tell"]}),
)
def test_yes_and_no(parsed, reply):
    assert parse_reply(reply, YES_NO) == parsed


@given(
    st.text(string.punctuation.translate(str.maketrans("", "", "'/&")) + " \n"),
    st.sampled_from(["yes", "no", "maybe"]),
    st.sampled_from([str.upper, str.title, str]),
    st.sampled_from(" .,!*)\n"),
    st.text(),
)
def test_punctuation_case_and_later_words_do_not_matter(before, word, case, stop, rest):
    assert parse_reply(f"{before}{case(word)}{stop}it is {rest}", YES_NO) == (word if word in YES_NO else None)


@pytest.mark.parametrize(
    ("letter", "reply"),
    pairs({"B": ["**B**", "(B)", "Answer: B", "b.", "B. A dog.", "The correct option is B", "A dog", "B is right"]})
    + pairs({"A": ["Cello", "A", "A. Cello", "A is the one"]})
    + pairs({None: ["D", "Banjo", "A or B", "A, B", "A duck", "A. dog", "C#"]}),
)
def test_letters(letter, reply):
    assert parse_reply(reply, tuple("ABC"), ("Cello", "A dog.", "Flute")) == letter


def test_words_that_fit_two_options_name_neither():
    options = ("In the box", "On the box", "A drum", "Drums")
    assert [parse_reply(text, tuple("ABCD"), options) for text in ("Box", "Drum", "on a box")] == [None, None, "B"]


def test_a_benchmarks_vocabulary_tells_a_list_from_an_answer():
    choices = ("piano", "steel", "steel_drum", "two", "violin", "yes")
    replies = ["Steel drums, I think", "steel.", "Piano, violin", "Two: piano and violin", "Yes, piano", "Kazoo"]
    assert parse_reply("The left one", ("left", "one")) == "left"
    assert [parse_reply(text, choices) for text in replies] == ["steel_drum", "steel", None, "two", "yes", None]


@pytest.fixture(scope="module")
def run(demo, clip_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replies")
    rows = ["007,Is it?,yes,", "b,Which?,dog,cat|dog", "c,What?,hot,", "d,What else?,hot dog,", "e,Note?,C,"]
    rows += ["f,Other note?,C#,", "g,Describe it.,,"]
    (folder / "t.csv").write_text(
        "\n".join(["id,question,answer,options,video", *(f"{row},{clip_path}" for row in rows)])
    )
    return madlib.record("table", folder / "t.csv", demo, folder / "run")


def test_replies_made_elsewhere_are_judged_row_by_row(run, caplog):
    replies = pd.Series({"f": "C", "e": "C", "c": "Hot dog", "b": "Answer: B", "007": "ERROR: no memory", "g": "Hm."})
    predicted = run.predict(replies)
    assert predicted["prediction"].fillna("").tolist() == ["failed", "B", "hot", "failed", "C", "C", ""]
    assert predicted["correct"].tolist() == [False, True, True, False, True, False, pd.NA]
    assert run.score(replies).loc["overall", ["accuracy", "n", "failed", "unparsed"]].tolist() == [50, 6, 2, 0]
    assert "1 of the 6 questions with an answer have no reply" in caplog.text


def test_a_reply_that_pandas_read_as_a_number_is_text(run):
    assert run.predict(pd.Series({"c": 2, "d": None}))["prediction"][2:4].tolist() == ["2.0", "failed"]


def test_a_runs_own_texts_score_as_the_run_does(cmm_run):
    replies = cmm_run.predict("mad").set_index("id")["text"].sample(frac=1, random_state=0).rename(index=int)
    assert cmm_run.score(replies).equals(cmm_run.score("mad"))
    assert cmm_run.compare(replies, "base").equals(cmm_run.compare("mad", "base"))


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        (pd.Series({7: "Yes"}), "No question has the id '7'"),
        (pd.Series(["A", "B"], ["b", "b"]), "'b' has several replies"),
        (pd.Series({"b": ["A"]}), "The reply to 'b' must be text"),
        (pd.Series({"b": "\ud83d"}, dtype=object), "not valid Unicode"),
    ],
)
def test_replies_that_cannot_be_matched_are_refused(run, replies, cause):
    with pytest.raises(madlib.InputError, match=cause):
        run.score(replies)


def test_a_format_1_table_gets_back_the_label_that_another_row_replaced(tmp_path):
    """0.2.0 stored the answer C# as C if an earlier row had that."""
    folder = shutil.copytree(Path(__file__).parents[1] / "runs" / "format-1", tmp_path / "run")
    table = pq.read_table(folder / "questions.parquet")
    rows = table.to_pylist()
    rows[3] |= {"label": "C", "choices": ["C", "cat"], "fields": json.dumps({"answer": "C#"})}
    pq.write_table(pa.Table.from_pylist(rows, table.schema), folder / "questions.parquet")
    correct = [madlib.Run(folder).predict(pd.Series({"4": reply}))["correct"][3] for reply in ("C", "C#")]
    assert correct == [False, True]
