"""The demo model is judged by plain decoding and self-assessment alone, never by how MAD scores."""

import re
from dataclasses import replace

import numpy as np
import pytest
from oracle import QwenOracle, assert_agrees, resized

import madlib
from madlib.common.hub import DEMO_FOLDER
from madlib.demo import THINGS, Scene, random_scene
from madlib.demo.benchmarks import write_benchmark
from madlib.demo.questions import can_ask, make_question, with_options
from madlib.demo.wordings import KINDS, wordings
from madlib.tools.training import train
from madlib.tools.training.evaluation import evaluate, naming, summarise


def test_it_is_right_when_the_streams_agree_hallucinates_when_not_and_names_the_right_modality(demo):
    """One test, so that the two test processes do not each evaluate the model."""
    scores = summarise(evaluate(demo, clips=120))
    assert scores.loc[["all", "see", "hear"], ("agree", "base")].min() >= 90
    drop = scores["agree", "base"] - scores["disagree", "base"]
    assert drop[["all", "see", "hear"]].min() >= 15
    assert scores.loc["all", ("right modality", "")] >= 90


def test_it_names_what_one_clear_stream_holds_in_any_colour(demo):
    assert demo.adapter.layer_count >= 6
    assert min(naming(demo, repeats=2).values()) >= 98


def test_it_is_small_and_runs_exactly_through_the_real_adapter(demo, tmp_path):
    assert sum(file.stat().st_size for file in DEMO_FOLDER.iterdir()) < 10e6
    clip = madlib.read_clip(Scene("bell", "bell").write(tmp_path / "bell.mp4"))
    answer = demo.ask(clip, "Describe the clip.", keep_logits=True)
    video = resized(clip.frames(answer.given.frame_times), (84, 84)), 2.0
    assert_agrees(answer, QwenOracle(DEMO_FOLDER).mad("Describe the clip.", video, clip.sound(), steps=128))


@pytest.mark.parametrize("name", THINGS)
def test_it_describes_whichever_streams_a_clear_usual_clip_has(demo, tmp_path, name):
    thing = THINGS[name]
    sight, sound = f"see an? {thing.usual_colour} {name}", f"hear a {name} {thing.sounding}"
    expected = {Scene(name, name): f"{sight} and {sound}", Scene(name, None): sight, Scene(None, name): sound}
    for scene, description in expected.items():
        answer = demo.ask(scene.write(tmp_path / "clip.mp4"), "Describe the clip.", method="base")
        assert re.fullmatch(rf"I {description}\.", answer.text)


def test_one_seed_gives_one_clip(tmp_path):
    scenes = [random_scene(np.random.default_rng(seed)) for seed in (7, 7, 8)]
    first, again, other = (scene.write(tmp_path / "clip.mp4").read_bytes() for scene in scenes)
    assert first == again != other


def test_a_benchmarks_clips_decode_to_exactly_what_was_drawn(tmp_path, monkeypatch):
    """So no table depends on the encoder's build."""
    scene, times = Scene("duck", "dog", picture_clarity=0.4), [index / 8 for index in range(16)]
    monkeypatch.setattr("madlib.demo.benchmarks.random_scene", lambda *_, **__: scene)
    write_benchmark("avhbench", tmp_path / "set", 1)
    clip = madlib.read_clip(tmp_path / "set" / "videos" / "00000.mp4")
    np.testing.assert_array_equal(clip.frames(times), list(scene.frames(times)))
    np.testing.assert_array_equal(clip.sound() * 2**15, (scene.sound() * 2**15).round())


def test_labels_are_true_of_the_clip():
    scene, rng = Scene("duck", "dog", "blue"), np.random.default_rng(0)
    for kind, true_word in (("see", "duck"), ("hear", "dog"), ("is colour", "blue"), ("see and hear", "neither")):
        for question in (make_question(scene, kind, rng) for _ in range(50)):
            assert (question.answer == "Yes") == (true_word in question.text)
    for kind, true_word in (("what is seen", "duck"), ("what is heard", "dog"), ("what colour", "blue")):
        question = with_options(make_question(scene, kind, rng), rng)
        assert f"\n{question.answer}. {true_word}" in question.text
    assert not can_ask(replace(scene, heard=None), "hear")
    assert not can_ask(replace(scene, seen=None), "what colour")


def test_held_out_wordings_are_new_but_their_words_are_not():
    def words(texts):
        return {word for text in texts for word in re.findall(r"\w+", text)}

    trained, held_out = ({text for kind in KINDS for text in wordings(kind, held)} for held in (False, True))
    assert len(THINGS) >= 8
    assert all(wordings(kind, True) for kind in KINDS)
    assert not trained & held_out
    assert words(held_out) <= words(trained)


def test_training_writes_a_checkpoint_like_the_shipped_one(demo, tmp_path):
    train(tmp_path / "new", effort=0.004)
    model = madlib.load(tmp_path / "new")
    assert model.adapter.tokenizer.get_vocab() == demo.adapter.tokenizer.get_vocab()
    assert (tmp_path / "new" / "config.json").read_text() == (DEMO_FOLDER / "config.json").read_text()
    assert model.ask(Scene("cat", "cat").write(tmp_path / "cat.mp4"), "What do you see?", max_new_tokens=1).tokens
