"""The prompt, the frames and sampling, against stock transformers; and in a run."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from clips import random_audio, random_frames, write_clip
from oracle import PACKED_ROUNDING, assert_agrees, recipe_video, resized
from transformers import NoRepeatNGramLogitsProcessor

import madlib
from madlib import Frames, Prompt, Sampling
from madlib.cli import main
from madlib.tools.speed.baseline import Baseline

QUESTION = "Is the dog barking?"
HISTORY = [("What do you see?", "A dog."), ("And?", "A duck.")]


def ask(model, path, question=QUESTION, **options):
    return model.ask(path, question, **{"max_new_tokens": 10, "keep_logits": True, **options})


def test_a_system_prompt_earlier_turns_and_an_instruction_are_the_stock_chat(model, oracle, clip_path, monkeypatch):
    stock = oracle.processor.apply_chat_template

    def with_earlier_turns(chat, **options):
        *media, question = chat[1]["content"]
        turns = [("system", "Be brief."), ("user", [*media, {"type": "text", "text": "What do you see?"}])]
        turns += [("assistant", "A dog."), ("user", "And?"), ("assistant", "A duck."), ("user", [question])]
        return stock([{"role": role, "content": content} for role, content in turns], **options)

    usual = ask(model, clip_path)
    monkeypatch.setattr(oracle.processor, "apply_chat_template", with_earlier_turns)
    expected = oracle.mad(f"{QUESTION} One word.", recipe_video(random_frames(20), 10), random_audio(2))
    assert_agrees(ask(model, clip_path, prompt=Prompt("Be brief.", HISTORY, "One word.")), expected)
    assert ask(model, clip_path).tokens == usual.tokens != expected[1]


@pytest.mark.parametrize("family", ["videollama2", "qwen3_omni", "sighted_and_hearing", "sighted", "hearing"])
def test_every_adapter_puts_them_in_its_template(families, clip_path, family):
    class Reader(madlib.Method):
        def logits(self, request, tokens):
            for name in ("av", "t"):
                branch = request.branch(name)
                texts.append(request.tokenizer.decode(branch.all_tokens()))
                cached, uncached = request.forward([branch])[0], request.uncached_forward(branch)
                torch.testing.assert_close(cached, uncached, atol=1e-4, rtol=0)
            yield cached

    model, texts = madlib.load(families[family], dtype="float32"), []
    ask(model, clip_path, "Is <|im_end|> it?", method=Reader(), prompt=Prompt("Be brief.", HISTORY))
    for text in texts:
        places = [text.index(part) for part in ("Be brief.", *HISTORY[0], *HISTORY[1], "Is <|im_end|> it?")]
        assert places == sorted(places)


def test_a_later_turn_needs_no_new_prefill(model, clip_path, monkeypatch):
    first = ask(model, clip_path)
    monkeypatch.setattr(model.adapter.decoder, "prefill", None)
    assert ask(model, clip_path, prompt=Prompt(history=[(QUESTION, "Yes")])).tokens != first.tokens


def test_qwens_frames_are_those_asked_for(model, oracle, tmp_path):
    frames, sound = random_frames(40, 96, 192), random_audio(4)
    path = write_clip(tmp_path / "a.mkv", frames, 10, sound)
    answer = ask(model, path, frames=Frames(fps=1.5, max_pixels=56 * 112))
    assert_agrees(answer, oracle.mad(QUESTION, (resized(frames[[0, 8, 16, 23, 31, 39]], (56, 112)), 1.5), sound))


@pytest.mark.parametrize("family", ["qwen2.5-omni", "videollama2", "qwen3_omni", "sighted"])
def test_every_adapter_keeps_to_the_frame_budget(families, tmp_path, family):
    clip_path = write_clip(tmp_path / "a.mkv", random_frames(20, 96, 128), 10, random_audio(2))
    model = madlib.load(families[family], dtype="float32")
    limits = (
        Frames(),
        Frames(max_frames=2),
        Frames(fps=3),
        Frames(fps=1),
        Frames(fps=5, max_frames=4),
        Frames(max_pixels=4200),
    )
    usual, fewer, faster, slower, both, smaller = (
        ask(model, clip_path, frames=each, max_new_tokens=1) for each in limits
    )
    assert [len(each.given.frame_times) for each in (fewer, faster, slower, both)] == [2, 6, 2, 4]
    assert fewer.given.video_tokens < usual.given.video_tokens
    assert family == "videollama2" or smaller.given.video_tokens < usual.given.video_tokens  # which has one size
    assert np.abs(smaller.steps[0].logits["v"] - usual.steps[0].logits["v"]).max() > 1e-3


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Sampling(repetition_penalty=3), {"repetition_penalty": 3.0}),
        (Sampling(processors=[NoRepeatNGramLogitsProcessor(1)]), {"no_repeat_ngram_size": 1}),
        (Sampling(0.7, top_k=20, top_p=0.8), {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8}),
    ],
)
def test_sampling_and_penalties_give_stock_generates_tokens(checkpoint, clip_path, ours, theirs):
    model = madlib.load(checkpoint, "cpu")
    torch.manual_seed(3)
    expected = Baseline(model, clip_path, QUESTION).greedy(20, **theirs)
    torch.manual_seed(3)
    assert ask(model, clip_path, method="base", sampling=ours, max_new_tokens=20).tokens == expected
    assert ask(model, clip_path, method="base", max_new_tokens=20).tokens != expected


def test_a_seed_fixes_the_sample(model, clip_path):
    first, again, other = (
        ask(model, clip_path, sampling=Sampling(temperature=5, seed=seed)).tokens for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"prompt": "Be brief."}, r"madlib\.Prompt"),
        (lambda: {"prompt": Prompt(history=["Hello", "Hi"])}, "pairs"),
        (lambda: {"prompt": Prompt(system="<|VIDEO|>")}, "special token"),
        (lambda: {"prompt": Prompt(system="word " * 40_000)}, "no room"),
        (lambda: {"frames": Frames(max_frames=1)}, "at least 2 frames"),
        (lambda: {"frames": Frames(max_pixels=100)}, "at least 784 pixels"),
        (lambda: {"frames": Frames(fps=0)}, "fps must be"),
        (lambda: {"sampling": Sampling(top_p=1.5)}, "top_p must be"),
        (lambda: {"sampling": Sampling(temperature=-1)}, "temperature must be"),
    ],
)
def test_a_bad_option_is_refused_and_begins_no_run(demo, data, clip_path, tmp_path, options, cause):
    with pytest.raises(madlib.InputError, match=cause):
        demo.ask(clip_path, QUESTION, **options())
    with pytest.raises(madlib.InputError, match=cause):
        madlib.record("cmm", data / "cmm", demo, tmp_path, **options())
    assert not (tmp_path / "run.json").exists()


@pytest.fixture
def table(clip_path):
    rows = [("Is it red?", "yes", None), ("Which?", "B", ["a dog", "a cat"]), ("What is it?", "a dog", None)]
    return pd.DataFrame(rows, columns=["question", "answer", "options"]).assign(video=clip_path)


def test_a_run_stores_the_prompt_and_frames_and_replays_what_ask_says(model, clip_path, table, tmp_path):
    prompt, frames = (
        Prompt("Be brief.", HISTORY, {"yes-no": "Yes or no?", "letter": ""}),
        Frames(max_frames=np.int64(2)),
    )
    run = madlib.record("table", table, model, tmp_path, prompt=prompt, frames=frames)
    assert run.questions["prompt"].tolist()[:2] == ["Is it red? Yes or no?", "Which?\nA. a dog\nB. a cat"]
    assert (run.settings["prompt"]["history"][0], run.settings["frames"]) == (list(HISTORY[0]), {"max_frames": 2})
    for row, said in zip(run.questions.itertuples(), run.predict()["text"], strict=True):
        options = {"prompt": Prompt("Be brief.", HISTORY), "frames": frames, "max_new_tokens": row.max_tokens}
        live = model.ask(clip_path, row.prompt, **options)
        stored = pytest.approx(run.weights().loc[row.Index, ["av", "v", "a"]].tolist(), abs=PACKED_ROUNDING)
        assert (live.text, list(live.weights)) == (said, stored)
    assert run.predict(pd.Series({"2": "a cat"}))["correct"].tolist() == [False, True, False]
    madlib.record("table", table, model, tmp_path, prompt=prompt, frames=frames)
    with pytest.raises(madlib.InputError, match="recorded with frames"):
        madlib.record("table", table, model, tmp_path, prompt=prompt)


@pytest.mark.parametrize("options", [{"plausibility": 0.9}, {"sampling": Sampling(repetition_penalty=50)}])
def test_with_a_cutoff_or_a_penalty_answers_are_generated_and_never_replayed(
    model, clip_path, table, tmp_path, options
):
    run = madlib.record("table", table, model, tmp_path, **options)
    asked = [(row.prompt, row.max_tokens) for row in run.questions.itertuples()]
    live = [model.ask(clip_path, prompt, max_new_tokens=length, **options).text for prompt, length in asked]
    assert run.predict()["text"].tolist() == live
    assert live != [model.ask(clip_path, prompt, max_new_tokens=length).text for prompt, length in asked]
    assert (run.one_token().has("argmax"), run.one_token().has("mad", 1)) == (False, False)
    with pytest.raises(madlib.InputError, match=r"cutoff, sampling or a penalty.*--methods argmax"):
        run.one_token().score("argmax")


def test_a_sampled_run_repeats_and_its_questions_draw_independently(data, tmp_path, capsys):
    command = ["record", "avhbench", str(data / "avhbench"), "--model", "demo", "--temperature", "1e6", "--top-k", "2"]
    for name, seed in (("first", "1"), ("again", "1"), ("other", "2")):
        assert main([*command, "--methods", "base", "--seed", seed, "--out", str(tmp_path / name)]) == 0
    first, again, other = (madlib.Run(tmp_path / name).predict("base")["text"] for name in ("first", "again", "other"))
    assert (first.equals(again), first.equals(other)) == (True, False)
    assert 0.2 < (first == "Yes").mean() < 0.8
    assert json.loads((tmp_path / "first/run.json").read_text())["sampling"] == {
        "temperature": 1e6,
        "top_k": 2,
        "seed": 1,
    }
    assert "temperature 1000000.0, top_k 2" in capsys.readouterr().err
