"""Recording: crashes, failures, resuming and ranks."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

import madlib
from madlib.cli import main


def assert_same_records(folder, expected):
    """Read as a user would, with pandas alone."""
    ours, theirs = (pd.read_parquet(run / "logits").set_index("id").sort_index() for run in (folder, expected.folder))
    exact = ["clip", "error", "given", "tokens", "texts"]
    pd.testing.assert_frame_equal(ours[exact], theirs[exact])
    for column in ("av", "v", "a", "t"):
        np.testing.assert_allclose(np.concatenate(list(ours[column])), np.concatenate(list(theirs[column])), atol=1e-4)
    pd.testing.assert_frame_equal(madlib.Run(folder).predict(), expected.predict())


def command(data, out):
    return ["-m", "madlib", "record", "cmm", str(data / "cmm"), "--model", "demo", "--out", str(out)]


@pytest.fixture
def reads(demo, monkeypatch):
    """The clips that the demo model has read. A function under a clip's name is called first."""
    seen, before, stock = [], {}, demo.adapter.read

    def read(clip, *limits):
        seen.append(clip.path.name)
        before.get(clip.path.name, lambda: None)()
        return stock(clip, *limits)

    monkeypatch.setattr(demo.adapter, "read", read)
    return seen, before


def test_clips_are_known_by_content_and_read_once(demo, data, tmp_path, reads):
    run = madlib.record("cmm", data / "cmm", demo, tmp_path)
    assert (len(run.questions), run.questions["video"].nunique(), len(reads[0])) == (24, 24, 12)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 10_000 * 24


def test_a_run_says_how_it_was_made(cmm_run):
    stored = json.loads((cmm_run.folder / "run.json").read_text())
    assert (stored["format"], stored["model"], stored["dtype"], len(stored["revision"])) == (2, "demo", "float32", 20)
    assert "You are Qwen" in stored["chat_prompt"]
    assert (stored["media"]["frame_rate"], stored["environments"][0]["torch"][:4]) == (2, torch.__version__[:4])
    assert cmm_run.questions["given"][0].startswith("4 frames at 84x84")


def test_a_killed_run_resumes_to_the_same_records(demo, data, cmm_run, tmp_path, reads):
    with subprocess.Popen([sys.executable, *command(data, tmp_path)], stderr=subprocess.DEVNULL) as process:
        while len(list(tmp_path.glob("logits/[0-9]*"))) < 3 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    kept = len(list(tmp_path.glob("logits/[0-9]*")))
    assert 3 <= kept < 12
    assert madlib.Run(tmp_path).score().loc["overall", ["n", "failed"]].tolist() == [24, 24 - 2 * kept]
    madlib.record("cmm", data / "cmm", demo, tmp_path)
    assert len(reads[0]) == 12 - kept
    assert_same_records(tmp_path, cmm_run)


def test_two_torchrun_ranks_give_the_single_runs_records(data, cmm_run, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = subprocess.run(
        [*launcher, "--nproc-per-node", "2", *command(data, tmp_path)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank} of 2: 100%" in result.stderr for rank in (0, 1))
    assert_same_records(tmp_path, cmm_run)


@settings(max_examples=4)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3), st.integers(0, 9)), min_size=1, max_size=2))
def test_any_ranks_resume_after_a_full_disk_at_any_write(demo, data, cmm_run, tmp_path_factory, attempts):
    out = tmp_path_factory.mktemp("run")
    for rank, ranks, room in attempts:

        def fsync(descriptor, writes=itertools.count(), room=room):  # noqa: B008
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RANK", str(rank % ranks))
            patch.setenv("WORLD_SIZE", str(ranks))
            patch.setattr(os, "fsync", fsync)
            try:
                madlib.record("cmm", data / "cmm", demo, out)
            except madlib.InputError as error:
                assert "No space left on device. The same command resumes" in str(error)  # noqa: PT017
    madlib.record("cmm", data / "cmm", demo, out)
    assert_same_records(out, cmm_run)


def test_a_second_writer_is_turned_away(demo, data, tmp_path):
    with FileLock(tmp_path / ".rank-0.lock"), pytest.raises(madlib.InputError, match="Another process"):
        madlib.record("cmm", data / "cmm", demo, tmp_path)


def test_one_with_nothing_to_add_is_not(data, cmm_run):
    with FileLock(cmm_run.folder / ".rank-0.lock"):
        assert madlib.record("cmm", data / "cmm", "demo", cmm_run.folder).failures.empty


def test_records_written_twice_count_once(cmm_run, tmp_path):
    [part] = (shutil.copytree(cmm_run.folder, tmp_path / "run") / "logits").iterdir()
    shutil.copy(part, part.with_name("1.parquet"))
    pd.testing.assert_frame_equal(madlib.Run(tmp_path / "run").score(), cmm_run.score())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "Qwen/Qwen2.5-Omni-7B"}, "model 'demo', not 'Qwen/Qwen2.5-Omni-7B'"),
        ({"dtype": "bfloat16"}, "dtype 'float32', not 'bfloat16'"),
        ({"distortion": "noise"}, "distortion 'removal', not 'noise'"),
        ({"window": 1}, "window None, not 1"),
    ],
)
def test_other_settings_are_refused_by_name(data, cmm_run, change, cause):
    with pytest.raises(madlib.InputError, match=cause):
        madlib.record("cmm", data / "cmm", out=cmm_run.folder, **{"model": "demo"} | change)


def test_a_checkpoint_is_known_by_its_contents(checkpoint, data, tmp_path):
    first = shutil.copytree(checkpoint, tmp_path / "first")
    madlib.record("worldsense", data / "worldsense", first, tmp_path / "run", limit=1)
    moved = first.rename(tmp_path / "moved")
    madlib.record("worldsense", data / "worldsense", moved, tmp_path / "run", limit=1)
    (moved / "model.safetensors").write_bytes((moved / "model.safetensors").read_bytes()[:-1] + b"\1")
    with pytest.raises(madlib.InputError, match="was recorded with"):
        madlib.record("worldsense", data / "worldsense", moved, tmp_path / "run", limit=1)


@pytest.mark.parametrize("family", ["qwen", "videollama2"])
def test_a_model_from_the_hub_is_known_by_its_commit(checkpoint, data, tmp_path, family):
    source = checkpoint if family == "qwen" else Path(__file__).parents[1] / "adapters" / "videollama2" / "checkpoint"
    cached = tmp_path / "hub" / "models--maker--model"
    for commit in ("a" * 40, "b" * 40):
        shutil.copytree(source, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    options = {"limit": 1, "cache_dir": tmp_path / "hub", "local_files_only": True, "dtype": "float32"}
    record = partial(madlib.record, "worldsense", data / "worldsense", "maker/model", tmp_path / "run", **options)

    (cached / "refs" / "main").write_text("a" * 40)
    run = record()
    assert (run.settings["revision"], len(run.failures)) == ("a" * 40, 0)
    (cached / "refs" / "main").write_text("b" * 40)
    with pytest.raises(madlib.InputError, match=r"revision 'a+', not 'b+'"):
        record()
    assert record(revision="a" * 40).predict().equals(run.predict())


def test_a_run_can_gain_clips_and_wordings(demo, data, cmm_run, tmp_path, reads):
    assert len(madlib.record("cmm", data / "cmm", demo, tmp_path, limit=5).questions) == 10
    madlib.record("cmm", data / "cmm", demo, tmp_path)
    assert len(reads[0]) == 12
    run = madlib.record("cmm", data / "cmm", demo, tmp_path, queries=3)
    assert not run.weights(2).equals(run.weights(0))
    assert_same_records(tmp_path, cmm_run)


def test_the_data_and_the_folder_are_checked_before_the_model_loads(data, tmp_path, capsys):
    folder = shutil.copytree(data / "avhbench", tmp_path / "data")
    arguments = ["record", "avhbench", str(folder), "--model", "./absent", "--out"]
    assert main([*arguments, str(folder)]) == 1
    assert "is not a run, and is not an empty folder" in capsys.readouterr().err
    (folder / "videos" / "00003.mp4").unlink()
    assert main([*arguments, str(tmp_path / "run")]) == 1
    assert "videos/00003.mp4" in capsys.readouterr().err


def test_each_failure_has_its_reason_stays_in_the_score_and_is_retried(demo, data, tmp_path, reads):
    folder, out = shutil.copytree(data / "avhbench", tmp_path / "data"), tmp_path / "run"
    (folder / "videos" / "00001.mp4").write_text("not a video")
    (folder / "videos" / "00002.mp4").unlink()

    def signal_decoders(number):
        for child in psutil.Process().children():
            if "madlib.media.ahead" in child.cmdline()[-1]:
                child.send_signal(number)
        time.sleep(0.05)

    def exhaust():
        raise torch.OutOfMemoryError

    seen, before = reads
    before |= {"00003.mp4": lambda: signal_decoders(signal.SIGSTOP), "00004.mp4": exhaust}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("madlib.media.ahead.MOST_DECODERS", 1)
        run = madlib.record("avhbench", folder, demo, out, allow_missing=True, timeout=4)
    reasons = run.failures.groupby("video")["error"].first()
    for cause, reason in zip(["not a media file", "cannot be opened", "hung for 4 s", "memory"], reasons, strict=True):
        assert cause in reason
    overall = run.score().loc["pooled"]
    assert (overall["n"], overall["failed"]) == (24, len(run.failures))
    assert (run.predict().query("prediction == 'failed'")["correct"] == False).sum() == 12  # noqa: E712

    before.clear()
    seen.clear()
    shutil.copytree(data / "avhbench", folder, dirs_exist_ok=True)
    assert madlib.record("avhbench", folder, demo, out).failures.empty
    assert sorted(seen) == [f"0000{number}.mp4" for number in (1, 2, 3, 4)]


def test_logits_that_are_not_finite_fail_only_their_question(model, data, tmp_path):
    clip = data / "worldsense" / "videos" / "demo0000.mp4"
    table = pd.DataFrame({"video": clip, "question": ["Is it?", "Is it ~?", "Is it so?"], "answer": "no"})
    methods = ["mad", "secret"]
    clean = madlib.record("table", table, model, tmp_path / "clean", methods=methods)
    model.adapter.network.get_input_embeddings().weight.data[model.adapter.tokenizer.encode("~")] = float("nan")
    run = madlib.record("table", table, model, tmp_path / "spoilt", methods=methods)
    assert run.failures["id"].tolist() == ["2"]
    for method in methods:  # its neighbours shared a forward and a KV cache with it
        assert run.predict(method)["text"].drop(1).equals(clean.predict(method)["text"].drop(1))
    assert "not finite" in run.failures["error"].item()


def test_a_run_in_which_everything_failed_can_still_be_scored(model, data, tmp_path, capsys):
    model.adapter.network.lm_head.weight.data[5] = float("nan")
    run = madlib.record("worldsense", data / "worldsense", model, tmp_path)
    assert run.score().loc["overall", ["accuracy", "n", "failed"]].tolist() == [0, 6, 6]
    shutil.rmtree(tmp_path / "logits")
    assert main(["score", str(tmp_path)]) == 0
    assert "6 x It has not been recorded yet" in capsys.readouterr().err


def test_media_that_has_gone_missing_leaves_its_records_standing(demo, data, tmp_path):
    folder = shutil.copytree(data / "worldsense", tmp_path / "data")
    before = madlib.record("worldsense", folder, demo, tmp_path / "run").predict()
    (folder / "videos" / "demo0000.mp4").unlink()
    assert madlib.record("worldsense", folder, demo, tmp_path / "run", allow_missing=True).predict().equals(before)


def test_a_replaced_clip_is_recorded_again(demo, data, tmp_path):
    folder = shutil.copytree(data / "worldsense", tmp_path / "data")
    first = madlib.record("worldsense", folder, demo, tmp_path / "run").candidates("demo0000-task0")
    shutil.copy(folder / "videos" / "demo0001.mp4", folder / "videos" / "demo0000.mp4")
    assert not madlib.record("worldsense", folder, demo, tmp_path / "run").candidates("demo0000-task0").equals(first)


def test_a_window_is_used_and_recorded(demo, data, tmp_path):
    assert madlib.record("video-mme", data / "video-mme", demo, tmp_path / "a", limit=1).settings["window"] == 900
    run = madlib.record("video-mme", data / "video-mme", demo, tmp_path / "b", limit=1, window=1)
    assert (run.settings["window"], "1.0 s of audio" in run.questions["given"][0]) == (1, True)


def test_a_run_of_format_1_opens_whole():
    """Recorded by the demo model, with a failure, generated answers and two wordings. Never record it again."""
    folder = Path(__file__).parents[1] / "runs" / "format-1"
    run, expected = madlib.Run(folder), json.loads((folder.parent / "format-1.json").read_text())
    for method, replies in expected.items():
        assert (
            json.loads(run.predict(method)[["id", "token", "text", "prediction"]].to_json(orient="values")) == replies
        )
    assert (len(run.failures), len(run.weights(1)), run.score().loc["overall", "n"]) == (1, 5, 5)


def test_a_damaged_or_newer_run_is_refused_by_name(cmm_run, tmp_path):
    [part] = (shutil.copytree(cmm_run.folder, tmp_path / "run") / "logits").iterdir()
    part.write_bytes(part.read_bytes()[:-100])
    with pytest.raises(madlib.InputError, match=f"{part.name} is damaged"):
        madlib.Run(tmp_path / "run")
    (tmp_path / "run" / "run.json").write_text('{"format": 3}')
    with pytest.raises(madlib.InputError, match="format 3"):
        madlib.Run(tmp_path / "run")
