"""The fast path against the oracle, on a tiny random checkpoint in float32."""

import itertools
import json
import shutil

import numpy as np
import pytest
from clips import random_audio, random_frames, write_clip, write_wav
from oracle import assert_agrees, recipe_image, recipe_video, resized
from PIL import Image

import madlib

QUESTION = "Is the dog barking?"


def ask(model, path, question=QUESTION, **options):
    return model.ask(path, question, **{"max_new_tokens": 10, "keep_logits": True, **options})


@pytest.fixture
def with_context(checkpoint, tmp_path):
    def load(tokens):
        config_file = shutil.copytree(checkpoint, tmp_path / "short") / "config.json"
        config = json.loads(config_file.read_text())
        config["thinker_config"]["text_config"]["max_position_embeddings"] = tokens
        config_file.write_text(json.dumps(config))
        return madlib.load(config_file.parent)

    return load


@pytest.mark.parametrize(
    ("video_seconds", "audio_seconds"),
    [(5.3, 5.3), (5, 1.23), (2, 4.71), (0.7, 0.7), (3, None)],
    ids=["video with sound", "shorter sound", "longer sound", "under four frames at 2 a second", "silent video"],
)
def test_video(model, oracle, tmp_path, video_seconds, audio_seconds):
    frames, sound = random_frames(round(10 * video_seconds)), audio_seconds and random_audio(audio_seconds)
    answer = ask(model, write_clip(tmp_path / "clip.mkv", frames, 10, sound))
    assert_agrees(answer, oracle.mad(QUESTION, recipe_video(frames, 10), sound))


@pytest.mark.parametrize("own_sound", [None, random_audio(3, seed=5)], ids=["silent", "with its own sound"])
def test_separate_audio_reaches_every_branch(model, oracle, tmp_path, own_sound):
    frames, sound = random_frames(30), random_audio(2.5)
    path = write_clip(tmp_path / "clip.mkv", frames, 10, own_sound)
    answer = ask(model, path, audio=write_wav(tmp_path / "sound.wav", sound))
    assert_agrees(answer, oracle.mad(QUESTION, recipe_video(frames, 10), sound))


@pytest.mark.parametrize("seconds", [0.05, 3.333])
def test_audio_alone(model, oracle, tmp_path, seconds):
    sound = random_audio(seconds)
    assert_agrees(ask(model, write_wav(tmp_path / "sound.wav", sound)), oracle.mad(QUESTION, None, sound))


@pytest.mark.parametrize("sound", [random_audio(2.2), None], ids=["with sound", "alone"])
def test_still_image(model, oracle, tmp_path, sound):
    [pixels] = random_frames(1, 120, 200)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    answer = ask(model, tmp_path / "photo.png", audio=None if sound is None else write_wav(tmp_path / "a.wav", sound))
    assert_agrees(answer, oracle.mad(QUESTION, recipe_image(pixels), sound))


def test_a_window_equals_the_cut_clip(model, oracle, tmp_path):
    frames, sound = random_frames(60), random_audio(6)
    answer = ask(model, write_clip(tmp_path / "clip.mkv", frames, 10, sound), start=1.5, end=4.5)
    assert_agrees(answer, oracle.mad(QUESTION, recipe_video(frames[15:45], 10), sound[24000:72000]))


def test_clips_and_questions_in_any_order(model, oracle, tmp_path):
    # The long question outgrows the cache's spare rows; the third clip pushes another out of the cache.
    questions = [QUESTION, "\n Describe what you hear. ", "Is the dog visible? " * 70]
    expected = {}
    for seed, seconds in enumerate([2, 0.9, 2.6]):
        frames, sound = random_frames(20, seed=seed), random_audio(seconds, seed)
        path = write_clip(tmp_path / f"{seed}.mkv", frames, 10, sound)
        expected |= {(path, question): oracle.mad(question, recipe_video(frames, 10), sound) for question in questions}
    order = list(expected) * 2
    for index in np.random.default_rng(0).permutation(len(order)):
        assert_agrees(ask(model, *order[index]), expected[order[index]])


def test_a_long_answer_outgrows_the_cache_and_stays_exact(model, oracle, tmp_path, monkeypatch):
    monkeypatch.setattr("madlib.adapters.kv_cache.SPARE_ROWS", 3)
    sound = random_audio(1)
    answer = ask(model, write_wav(tmp_path / "sound.wav", sound), gamma=0.5, max_new_tokens=24)
    assert_agrees(answer, oracle.mad(QUESTION, None, sound, gamma=0.5, steps=24), at_least=24)


def test_a_long_clip_loses_resolution_first(with_context, oracle, tmp_path):
    frames, sound = random_frames(40, 360, 640), random_audio(4)
    answer = ask(with_context(1536), write_clip(tmp_path / "clip.mkv", frames, 10, sound))
    assert len(answer.given.frame_times) == 8
    assert "resolution lowered from 644x364" in str(answer.given)
    chosen = frames[np.round(np.linspace(0, 39, 8)).astype(int)]
    assert_agrees(answer, oracle.mad(QUESTION, (resized(chosen, answer.given.frame_size), 2.0), sound))


def test_a_longer_clip_loses_frames_and_keeps_its_time_axis(with_context, oracle, tmp_path, caplog):
    frames, sound = random_frames(50), random_audio(10)
    answer = ask(with_context(1380), write_clip(tmp_path / "clip.mkv", frames, 5, sound))
    assert len(answer.given.frame_times) == 8
    assert "frame rate lowered to 0.80 a second" in str(answer.given)
    assert str(answer.given) in caplog.text
    chosen = frames[np.round(np.linspace(0, 49, 8)).astype(int)]
    assert_agrees(answer, oracle.mad(QUESTION, (resized(chosen, answer.given.frame_size), 0.8), sound))


def test_a_fitted_clips_answer_does_not_depend_on_earlier_questions(with_context, tmp_path):
    model, path = with_context(2048), write_clip(tmp_path / "clip.mkv", random_frames(60), 5, random_audio(12))
    first, long_answer_allowed, again = (
        ask(model, path),
        ask(model, path, max_new_tokens=600, method="base"),
        ask(model, path),
    )
    assert long_answer_allowed.given.video_tokens < first.given.video_tokens
    assert again == first


def test_a_video_slower_than_the_recipe_keeps_its_time_axis(model, oracle, tmp_path):
    frames, sound = random_frames(6), random_audio(6)
    answer = ask(model, write_clip(tmp_path / "clip.mkv", frames, 1, sound))
    assert_agrees(answer, oracle.mad(QUESTION, (recipe_video(frames, 1)[0], 1.0), sound))


def test_audio_past_300_seconds_is_heard(model, oracle, tmp_path):
    sound = random_audio(304)
    answer = ask(model, write_wav(tmp_path / "long.wav", sound), max_new_tokens=1)
    assert answer.given.audio_tokens == 304 * 25
    assert_agrees(answer, oracle.mad(QUESTION, None, sound, steps=1), at_least=1)


@pytest.mark.parametrize(("seconds", "with_video"), [(30, False), (14, True)])
def test_what_cannot_fit_is_refused_before_the_model_runs(with_context, tmp_path, seconds, with_video):
    model, sound = with_context(1024), random_audio(seconds)
    path = (
        write_clip(tmp_path / "a.mkv", random_frames(28), 2, sound)
        if with_video
        else write_wav(tmp_path / "a.wav", sound)
    )
    model.adapter.decoder = None
    with pytest.raises(madlib.InputError, match="--start and --end"):
        ask(model, path)


def test_each_stream_changes_only_the_branches_that_hold_it(model, tmp_path):
    logits = {}
    for seeds in itertools.product(range(2), repeat=2):
        path = write_clip(tmp_path / "clip.mkv", random_frames(20, seed=seeds[0]), 10, random_audio(2, seeds[1]))
        logits[seeds] = ask(model, path).steps[0].logits  # the same name each time: a rewritten file is a new clip

    def changed(seeds):
        return {name for name, values in logits[0, 0].items() if np.abs(values - logits[seeds][name]).max() > 1e-5}

    assert changed((1, 0)) == {"av", "v", "fused"}
    assert changed((0, 1)) == {"av", "a", "fused"}
