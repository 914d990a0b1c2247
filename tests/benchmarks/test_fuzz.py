"""Whatever the parsers that we wrote are given, they give a result or an InputError."""

import io
import json
import os
import shutil
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

import madlib
from madlib.benchmarks import BENCHMARKS, read_benchmark
from madlib.benchmarks.parsing import Rubric, judge
from madlib.benchmarks.question import split_options
from madlib.runs.plan import question_rows
from madlib.runs.predictions import Predictions
from madlib.runs.store import Store

EXAMPLES = int(os.environ.get("MADLIB_FUZZ_EXAMPLES", 100))
PIECES = [
    *("yes", "no", "A", "B", "a", "the", "on", "or", "and", "answer", "is", "one", "hundred", "point", "1", "0:01:30"),
    *" \t\n\r\0,;|\"'`[](){}\\/.:-+#~e",
    *("A. ", "B. ", "1e99", "nan", "[" * 300, "9" * 400, "\u0663", "\u00b2", "\u0301", "\u200b", "\ud800", "{[]:1}"),
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=8)
SCALARS = TEXTS | st.none() | st.booleans() | st.integers() | st.floats()
VALUES = SCALARS | st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=2)
)
HEADINGS = ["id", "video", "audio", "question", "answer", "group", "form", "start", "end_ms", "options", "A", "option2"]
CSV = b'id,video,question,answer,A,B,start\n1,a.mp4,"Which, then?",dog,cat,dog,1.5\n2,b.mp4,Is it?,yes,,,\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def read_and_store(name, path):
    """What is read must also be fit to store and to score."""
    with suppress(madlib.InputError):
        found, store = read_benchmark(name, path, ["all"]), Store(path.parent / "run")
        store.folder.mkdir(exist_ok=True)
        settings = madlib.runs.settings.RecordOptions().settings(name)
        about = {"model": "none", "disclaimer": "", "missing_modality": None}
        (store.folder / "questions.parquet").unlink(missing_ok=True)
        store.describe(settings | about, question_rows(found, settings, store))
        assert madlib.Run(store.folder).score("base", by="group")["accuracy"].max() == 0


@st.composite
def damaged(draw, contents):
    for _ in range(draw(st.integers(1, 3))):
        place, piece = draw(st.integers(0, len(contents))), draw(TEXTS).encode(errors="surrogatepass")
        contents = contents[:place] + piece + contents[place + draw(st.integers(0, 6)) :]
    return contents


@settings(max_examples=5 * EXAMPLES)
@given(TEXTS, TEXTS, TEXTS)
def test_the_judge_and_the_options(reply, label, option):
    assert judge(reply, Rubric(label)) in (label, reply.strip(), None)
    assert judge(reply, Rubric("A", ("A", "B"), (label, option))) in ("A", "B", None)
    assert all(isinstance(each, str) for each in split_options(reply))


@settings(max_examples=EXAMPLES)
@given(damaged(CSV))
def test_a_csv(folder, contents):
    (folder / "t.csv").write_bytes(contents)
    read_and_store("table", folder / "t.csv")


@settings(max_examples=EXAMPLES)
@given(st.dictionaries(st.sampled_from(HEADINGS) | TEXTS, VALUES, max_size=3))
def test_json_lines(folder, cells):
    (folder / "t.jsonl").write_text(json.dumps({"video": "a.mp4", "question": "Why?", "answer": "yes"} | cells))
    read_and_store("table", folder / "t.jsonl")


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_an_xlsx(folder, data):
    book = Workbook()
    for line in CSV.decode().replace(", then", "").splitlines():
        book.active.append(line.split(","))
    book.active.merge_cells("B2:B3")
    book.save(clean := io.BytesIO())
    with zipfile.ZipFile(clean) as parts, zipfile.ZipFile(folder / "t.xlsx", "w") as changed:
        for name in parts.namelist():
            changed.writestr(name, data.draw(damaged(parts.read(name))) if "sheet1" in name else parts.read(name))
    read_and_store("table", folder / "t.xlsx")


@pytest.mark.parametrize("name", ["cmm", "avhbench", "video-mme", "omnibench", "worldsense", "music-avqa"])
@settings(max_examples=EXAMPLES // 2)
@given(drawn=st.data())
def test_a_benchmarks_row(folder, data, name, drawn):
    benchmark = BENCHMARKS[name]
    path = next(path for pattern in benchmark.annotations for path in (data / name).rglob(pattern))
    row = next(iter(benchmark.rows(path)))
    row[drawn.draw(st.sampled_from(sorted(row)))] = drawn.draw(VALUES)
    (folder / "rows.json").write_text(json.dumps({"v": row | {"task0": row}} if name == "worldsense" else [row]))
    read_and_store(name, folder / "rows.json")


@settings(max_examples=EXAMPLES)
@given(st.sampled_from(["sub_category", "video_path", "audio_path", "question", "answer", "pred"]), VALUES)
def test_a_file_of_predictions(folder, key, value):
    row = {"sub_category": "x", "video_path": "a.mp4", "question": "Is it?", "answer": "yes", "pred": "Yes"}
    (folder / "answers.json").write_text(json.dumps([row, row | {key: value}]))
    with suppress(madlib.InputError):
        assert Predictions(folder / "answers.json").score().loc["overall", "n"] == 2


@pytest.mark.parametrize(
    "text", ["", "\0\0", "[1]", "3", "null", "[" * 100_000, "stamps"], ids=lambda text: repr(text[:6])
)
def test_a_damaged_cache_of_digests_is_made_again(cmm_run, data, tmp_path, monkeypatch, text):
    out = shutil.copytree(cmm_run.folder, tmp_path / "run")
    stamps = json.loads((out / ".digests.json").read_text())
    (out / ".digests.json").write_text(json.dumps(dict.fromkeys(stamps, 7)) if text == "stamps" else text)
    monkeypatch.setattr("madlib.model.load", None)
    assert madlib.record("cmm", data / "cmm", "demo", out).predict().equals(cmm_run.predict())


def test_a_damaged_run_json_is_named(cmm_run, tmp_path):
    out = shutil.copytree(cmm_run.folder, tmp_path / "run")
    whole = json.loads((out / "run.json").read_text())
    for text in ["[" * 100_000, json.dumps(whole | {"queries": 1}), json.dumps({"format": 2})]:
        (out / "run.json").write_text(text)
        with pytest.raises(madlib.InputError, match=r"run\.json is damaged"):
            madlib.Run(out)
