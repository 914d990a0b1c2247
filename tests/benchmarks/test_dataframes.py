"""Questions from a DataFrame."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from clips import random_audio, random_frames

import madlib
from madlib.benchmarks import read_benchmark

CSV = "id,Video,Question,Answer,A,B,start\n7,a.mkv,Is it?,TRUE,,,0.5\n8,a.mkv,Which?,B,1,2,\n9,a.mkv,How many?,3,,,\n"


@pytest.mark.parametrize(
    "kind",
    [
        lambda table: table,
        lambda table: table.convert_dtypes(),
        lambda table: table.set_index("id"),
        lambda table: table.assign(Video=Path("a.mkv")).set_axis([5, 3, 3]),
        lambda table: table.astype("category"),
    ],
)
def test_a_dataframe_gives_the_questions_of_its_file(kind, clip_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(clip_path, "a.mkv")
    Path("t.csv").write_text(CSV)
    found = read_benchmark("table", kind(pd.read_csv("t.csv")))
    assert (found.questions, found.files) == (read_benchmark("table", "t.csv").questions, {"a.mkv": tmp_path / "a.mkv"})


def test_clips_from_arrays_are_recorded_by_their_contents(model, checkpoint, clip_path, tmp_path, monkeypatch):
    def table():
        clip = madlib.Clip.from_arrays(random_frames(20), 10, random_audio(2), 16000)
        rows = {
            "video": [clip, clip_path, clip, clip_path],
            "start": [None, None, 1, 1],
            "options": [np.array(["a", "b"])] * 4,
        }
        return pd.DataFrame(rows).assign(question="Which?", answer="a")

    run = madlib.record("table", table(), model, tmp_path)
    whole, of_file, part, of_files_part = map(run.candidates, "1234")
    assert (whole.equals(of_file), part.equals(of_files_part), whole.equals(part)) == (True, True, False)
    monkeypatch.setattr("madlib.model.load", None)
    assert not len(madlib.record("table", table(), checkpoint, tmp_path).failures)


@pytest.mark.parametrize(
    ("benchmark", "table", "cause"),
    [
        ("table", pd.DataFrame({"video": ["a"]}), "no column named 'question'"),
        ("table", pd.DataFrame({"video": [], "question": []}), "no questions"),
        ("table", pd.DataFrame({"video": ["a", None], "question": "Is it?"}), "row 1: it names no clip"),
        ("table", pd.DataFrame({"video": ["a"], "question": "?", "prompt": "?"}), "could each be the question"),
        ("table", [{"video": "a", "question": "?"}], "a DataFrame; not a list"),
        ("cmm", pd.DataFrame({"video": ["a"]}), "must be a path"),
    ],
)
def test_a_bad_dataframe_is_refused(benchmark, table, cause):
    with pytest.raises(madlib.InputError, match=cause):
        read_benchmark(benchmark, table)
