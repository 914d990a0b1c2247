"""A run that is taken up again: after edits, damage, a move, or an upgrade."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import madlib
from madlib.demo import Scene
from madlib.runs.parts import Damaged, open_parquet

TESTS = Path(__file__).parents[1]
THINGS = ["duck", "dog", "cat", "bell", "car", "drum"]


@pytest.fixture
def asked(demo, monkeypatch):
    """The prompts whose logits the demo model has been made to compute."""
    from madlib.runs.passes import Passes

    prompts, stock = [], Passes._logits
    monkeypatch.setattr(Passes, "_logits", lambda *args: prompts.append(args[-1].question) or stock(*args))
    return prompts


@pytest.fixture
def record(demo, tmp_path):
    """Records rows of (thing in the clip, thing asked about)."""
    for thing in THINGS:
        Scene(thing, thing).write(tmp_path / f"{thing}.mp4")

    def record(rows, out="run", **options):
        lines = [f"{clip}.mp4,Do you see a {thing}?,{'yes' if clip == thing else 'no'}" for clip, thing in rows]
        (tmp_path / "t.csv").write_text("\n".join(["video,question,answer", *lines]))
        return madlib.record("table", tmp_path / "t.csv", demo, tmp_path / out, **options)

    return record


def flip(path, place):
    contents = bytearray(path.read_bytes())
    contents[place] ^= 0x10
    path.write_bytes(contents)


@pytest.mark.parametrize("deleted", [False, True])
def test_an_edited_question_is_recorded_and_never_given_the_old_logits(record, tmp_path, asked, deleted):
    assert record([("duck", "duck"), ("dog", "dog")]).predict("base")["text"].tolist() == ["Yes", "Yes"]
    if deleted:
        (tmp_path / "run" / "questions.parquet").unlink()
    assert record([("duck", "car"), ("dog", "dog")]).predict("base")["text"].tolist() == ["No", "Yes"]
    assert len(asked) == 3


def test_rows_can_be_added_removed_and_repeated_and_pandas_still_joins_them(record, tmp_path, asked):
    record([("duck", "duck"), ("dog", "dog"), ("cat", "car")])
    rows = [("bell", "bell"), ("cat", "car"), ("duck", "duck"), ("duck", "duck")]
    run = record(rows)
    assert (len(asked), run.predict("base")["text"].tolist()) == (4, ["Yes", "No", "Yes", "Yes"])
    questions, logits = (pd.read_parquet(tmp_path / "run" / name) for name in ("questions.parquet", "logits"))
    joined = questions.merge(logits, on=["id", "clip"])
    assert (joined["id"].tolist(), joined["key_x"].equals(joined["key_y"])) == (["1", "2", "3", "4"], True)
    assert (len(record([*rows, ("dog", "dog")]).questions), len(asked)) == (5, 4)  # the removed row was kept


def test_a_limit_takes_added_rows_and_deletes_no_record(record, tmp_path, asked):
    rows = [(thing, thing) for thing in THINGS]
    for count in range(2, 7):
        run = record(rows[:count], limit=2)
        assert (len(run.questions), len(run.failures)) == (2, 0)
    assert run.predict().equals(record(rows, "fresh", limit=2).predict())
    assert (run.settings["sample"], record(rows).settings["sample"]) == (True, False)
    asked.clear()
    assert record(rows, limit=2).predict().equals(run.predict())
    assert (len(madlib.Run(tmp_path / "run").recorded), asked) == (6, [])


def test_recording_fewer_groups_keeps_the_others(demo, data, cmm_run, tmp_path):
    out = shutil.copytree(cmm_run.folder, tmp_path / "run")
    assert set(madlib.record("cmm", data / "cmm", demo, out, groups=["audio"]).questions["group"]) == {"audio"}
    assert madlib.Run(out).score()["accuracy"].equals(cmm_run.score()["accuracy"])


def test_samples_and_intervals_do_not_follow_the_files_bytes(demo, data, tmp_path):
    folder = shutil.copytree(data / "avhbench", tmp_path / "data")
    first = madlib.record("avhbench", folder, demo, tmp_path / "a", limit=4)
    for path in folder.rglob("*.mp4"):
        path.write_bytes(path.read_bytes() + b"\0\0\0\x08free")
    second = madlib.record("avhbench", folder, demo, tmp_path / "b", limit=4)
    assert not set(first.questions["clip"]) & set(second.questions["clip"])
    assert first.predict().equals(second.predict())
    assert (first.score().equals(second.score()), first.compare().equals(second.compare())) == (True, True)


def test_missing_media_keeps_its_own_records_when_rows_shift(record, tmp_path):
    record([("duck", "duck"), ("dog", "duck")])
    (tmp_path / "dog.mp4").unlink()
    run = record([("dog", "duck"), ("duck", "duck")], allow_missing=True)
    assert run.predict("base")["text"].tolist() == ["No", "Yes"]


def test_a_flipped_byte_anywhere_in_a_part_is_noticed(cmm_run, tmp_path):
    [part] = (cmm_run.folder / "logits").iterdir()
    size = part.stat().st_size
    for place in [*range(40), *range(40, size, 97), *range(size - 40, size)]:
        flip(copy := Path(shutil.copy(part, tmp_path)), place)
        with pytest.raises(Damaged), open_parquet(copy):
            pass


def test_what_a_damaged_file_held_is_recorded_again_and_no_more(record, tmp_path, asked, monkeypatch):
    monkeypatch.setattr("madlib.runs.store.ROWS_PER_PART", 2)
    rows = [(thing, thing) for thing in THINGS]
    expected = record(rows, "whole")
    record(rows[:5])
    flip(min((tmp_path / "run" / "logits").iterdir()), 700)
    flip(tmp_path / "run" / "questions.parquet", 30)
    asked.clear()
    run = record(rows)
    assert len(asked) == 2 + 1
    assert all(run.candidates(name).equals(expected.candidates(name)) for name in run.questions["id"])


def test_media_is_found_after_the_project_or_only_the_run_has_moved(demo, data, tmp_path):
    shutil.copytree(data / "cmm", tmp_path / "here" / "data")
    madlib.record("cmm", tmp_path / "here" / "data", demo, tmp_path / "here" / "runs" / "cmm", limit=2)
    alone = shutil.copytree(tmp_path / "here" / "runs" / "cmm", tmp_path / "alone")
    assert all(Path(file).is_file() for file in madlib.Run(alone).questions["video_file"])
    moved = (tmp_path / "here").rename(tmp_path / "there")
    files = madlib.Run(moved / "runs" / "cmm").questions[["video_file", "audio_file"]].stack().dropna()
    assert all(Path(file).is_relative_to(moved) and Path(file).is_file() for file in files)


def test_an_unknown_keyword_is_refused_by_name_even_if_no_model_would_load(data, cmm_run):
    with pytest.raises(madlib.InputError, match=r"'limt' is not an option.*Did you mean limit"):
        madlib.record("cmm", data / "cmm", "demo", cmm_run.folder, limt=2)


@pytest.fixture
def format_1(tmp_path):
    """Recorded by 0.2.0, with a repeated question, generated answers and a failure. Never record it again."""
    for name in ("h264.mp4", "mono_16k.wav", "text.mp4"):
        shutil.copy(TESTS / "media" / name, tmp_path)
    table = Path(shutil.copy(TESTS / "runs" / "format-1-resumable.csv", tmp_path))
    out = shutil.copytree(TESTS / "runs" / "format-1-resumable", tmp_path / "run")
    model = TESTS / "adapters" / "videollama2" / "checkpoint"
    return table, out, lambda: madlib.record("table", table, model, out, dtype="float32", retry=False)


def test_a_run_of_format_1_is_migrated_whole_and_without_the_model(format_1, monkeypatch):
    _, out, resume = format_1
    before = madlib.Run(out)
    monkeypatch.setattr("madlib.model.load", None)
    after = resume()
    assert (before.settings["format"], json.loads((out / "run.json").read_text())["format"]) == (1, 2)
    assert all(after.predict(method).equals(before.predict(method)) for method in ("base", "mad"))
    assert (after.candidates("2").equals(before.candidates("2")), len(after.failures)) == (True, 1)


@pytest.mark.parametrize(("deleted", "recorded"), [(False, 1), (True, 3)])
def test_format_1_records_are_not_given_to_an_edited_question(format_1, asked, deleted, recorded):
    table, out, resume = format_1
    table.write_text(table.read_text().replace("Is it red?,yes", "Is it blue?,yes"))
    if deleted:
        (out / "questions.parquet").unlink()
    run = resume()
    assert (len(asked), run.candidates("1").equals(run.candidates("2"))) == (recorded, False)


def test_a_damaged_file_of_format_1_costs_only_its_damaged_row_group(format_1, asked):
    _, out, resume = format_1
    [part] = (out / "logits").iterdir()
    records = pq.read_table(part).sort_by("id")
    pq.write_table(records, part, row_group_size=1, write_page_checksum=True)
    column = pq.read_metadata(part).row_group(2).column(records.column_names.index("av"))
    flip(part, column.data_page_offset - 3)
    assert (len(resume().recorded), [prompt[:11] for prompt in asked]) == (3, ["What is it?"])


def test_a_migration_that_is_cut_short_loses_nothing(format_1, monkeypatch):
    _, out, resume = format_1
    before = madlib.Run(out).predict()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr("madlib.runs.store.replacing", lambda path: 1 / 0)
        resume()
    assert (madlib.Run(out).predict().equals(before), resume().predict().equals(before)) == (True, True)


def test_what_a_run_of_format_1_lacks_is_refused_with_the_remedy(format_1):
    table, out, resume = format_1

    def rule(weights, gamma, evidence):
        return {"av": 1}

    for run in (madlib.Run(out), resume()):
        assert not run.has(rule)
        for call in (lambda: run.score(rule), run.probabilities, run.calibration, lambda: run.choice_logits("1")):  # noqa: B023
            with pytest.raises(madlib.InputError, match=r"madlib 0\.2 recorded .* into a new folder"):
                call()
    with pytest.raises(madlib.InputError, match="recorded with prompt"):
        madlib.record("table", table, run.settings["model"], out, prompt=madlib.Prompt(instruction=""))
