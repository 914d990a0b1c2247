"""What `ask` does with its options, and what it avoids doing twice."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from clips import branch_prompts, random_audio, random_frames
from oracle import QwenOracle, assert_agrees, recipe_video

import madlib
from madlib.fusion import RULES
from madlib.tools.synthetic.qwen_omni import SIZES, write_random_checkpoint

QUESTION = "Is the dog barking?"


@pytest.fixture
def calls(model):
    """How often each part of the network has run."""
    network, counts = model.adapter.network, Counter()
    parts = {"eyes": network.get_encoder("image"), "ears": network.get_encoder("audio"), "steps": network.lm_head}
    for name, part in {**parts, "forwards": network.get_decoder()}.items():
        part.register_forward_pre_hook(lambda *_, name=name: counts.update([name]))
    return counts


def test_nothing_is_computed_twice(model, clip_path, calls, monkeypatch):
    model.ask(clip_path, QUESTION, max_new_tokens=5)
    assert calls == {"eyes": 1, "ears": 1, "steps": 1 + 5, "forwards": 4 + 1 + 5}
    clip = madlib.read_clip(clip_path)
    monkeypatch.setattr("av.open", None)
    for again in (clip_path, str(clip_path), clip):
        calls.clear()
        model.ask(again, "Is the dog visible?", max_new_tokens=3)
        assert calls == {"steps": 1 + 3, "forwards": 1 + 3}


def test_a_branch_that_the_rule_never_uses_is_not_run(model, clip_path, calls):
    answer = model.ask(clip_path, QUESTION, method="base", max_new_tokens=2)
    assert calls["forwards"] - calls["steps"] == 1
    assert list(answer.steps[0].branches) == ["av"]


def test_a_step_never_waits_for_a_value_but_its_token(model, clip_path):
    """Each of these would stall a GPU. The token is read by tolist, which is not among them."""

    def waits(tokens):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model.ask(clip_path, QUESTION, max_new_tokens=tokens)
        return sum(event.name in ("aten::item", "aten::nonzero", "aten::equal") for event in profile.events())

    assert waits(1) > waits(1) == waits(6)  # the first also prepares the clip


@pytest.mark.parametrize("cpu", ["AVX2", "AVX512"])
def test_the_shortcuts_for_wide_models_and_long_prefills_change_no_logit(tmp_path, clip_path, monkeypatch, cpu):
    write_random_checkpoint(tmp_path, replace(SIZES["tiny"], text=(320, 384, 2, 4)))
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: cpu)
    monkeypatch.setattr("madlib.adapters.shortcuts.ONEDNN_PRODUCTS", 0)
    monkeypatch.setattr("madlib.adapters.shortcuts.FEED_FORWARD_ROWS", {"cpu": 50, "accelerator": 50})
    answer = madlib.load(tmp_path).ask(clip_path, QUESTION, max_new_tokens=3, keep_logits=True)
    expected = QwenOracle(tmp_path).mad(QUESTION, recipe_video(random_frames(20), 10), random_audio(2), steps=3)
    assert_agrees(answer, expected, at_least=3)


def test_base_equals_stock_generate(model, oracle, clip_path):
    inputs = oracle.inputs(QUESTION, recipe_video(random_frames(20), 10), random_audio(2))
    end = oracle.processor.tokenizer.eos_token_id
    expected = oracle.network.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=end)
    assert model.ask(clip_path, QUESTION, method="base", max_new_tokens=12).tokens == expected[0, -12:].tolist()


def test_every_method_changes_the_logits(model, clip_path):
    answers = {name: model.ask(clip_path, QUESTION, method=name, max_new_tokens=1, keep_logits=True) for name in RULES}
    if answers["base"].weights.winner == "av":
        del answers["single-stream"]
    for first, second in itertools.combinations(answers.values(), 2):
        assert np.abs(first.steps[0].logits["fused"] - second.steps[0].logits["fused"]).max() > 1e-3


def test_a_users_rule_gets_the_weights_and_gamma(model, clip_path):
    def video_against_text(weights, gamma):
        return {"v": 1 + gamma * weights.v, "t": -gamma * weights.v}

    answer = model.ask(clip_path, QUESTION, method=video_against_text, gamma=4, max_new_tokens=3, keep_logits=True)
    assert answer.method == "video_against_text"
    for step in answer.steps:
        z = step.logits
        assert step.chosen.token == np.argmax(z["v"] + 4 * answer.weights.v * (z["v"] - z["t"]))


def test_each_step_says_what_each_branch_preferred(model, clip_path):
    for step in model.ask(clip_path, QUESTION, max_new_tokens=4, keep_logits=True).steps:
        assert list(step.branches) == ["av", "v", "a", "t"]
        for name, choice in {**step.branches, "fused": step.chosen}.items():
            probabilities = torch.tensor(step.logits[name]).softmax(0)
            assert (choice.token, choice.probability) == (
                probabilities.argmax(),
                pytest.approx(probabilities.max().item(), abs=1e-5),
            )


def test_the_plausibility_cutoff_bars_what_plain_decoding_finds_unlikely(model, clip_path):
    def odds(**options):
        steps = model.ask(clip_path, QUESTION, max_new_tokens=10, keep_logits=True, **options).steps
        return [np.exp(step.logits["av"][step.chosen.token] - step.logits["av"].max()) for step in steps]

    assert min(odds(gamma=30)) < 0.5 <= min(odds(gamma=30, plausibility=0.5))
    assert min(odds(method=lambda w, gamma: {"t": 1}, plausibility=1)) == 1


def test_streamed_pieces_arrive_as_decoding_goes_and_add_up_to_the_text(model, clip_path, calls):
    pieces = []
    answer = model.ask(
        clip_path, QUESTION, max_new_tokens=60, stream=lambda piece: pieces.append((calls["steps"], piece))
    )
    assert "".join(piece for _, piece in pieces) == answer.text
    assert pieces[0][0] < 10 < pieces[-1][0]


def test_decoding_stops_at_the_end_token_and_keeps_it(model, clip_path):
    whole = model.ask(clip_path, QUESTION, max_new_tokens=6)
    model.adapter.end_tokens = {whole.tokens[3]}
    ended = model.ask(clip_path, QUESTION, max_new_tokens=6)
    assert (whole.finished, ended.finished, ended.tokens) == (False, True, whole.tokens[:4])


def test_special_tokens_in_a_question_are_ordinary_words(model, clip_path):
    question, tokenizer = "Say <|VIDEO|> {x} <|im_end|>", model.adapter.tokenizer
    for prompt in branch_prompts(model.adapter, madlib.read_clip(clip_path)).values():
        assert question in tokenizer.decode(prompt.question_tokens(question), skip_special_tokens=True)
    assert len(model.ask(clip_path, question, max_new_tokens=2).tokens) == 2


@pytest.mark.parametrize("interrupted_call", [1, 3, 7])
@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (torch.OutOfMemoryError, madlib.InputError)]
)
def test_an_interruption_leaves_the_next_answer_right(model, checkpoint, clip_path, interrupted_call, raised, seen):
    count = itertools.count(1)

    def interrupt(*_):
        if next(count) == interrupted_call:
            raise raised

    model.adapter.network.get_decoder().layers[0].mlp.register_forward_hook(interrupt)
    with pytest.raises(seen):
        model.ask(clip_path, "Is the dog visible?")
    assert model.ask(clip_path, QUESTION, max_new_tokens=8) == madlib.load(checkpoint).ask(
        clip_path, QUESTION, max_new_tokens=8
    )


def test_threads_can_share_a_model(model, clip_path):
    def tokens(question):
        return model.ask(clip_path, question, max_new_tokens=8).tokens

    questions = [QUESTION, "Describe what you hear."] * 3
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(tokens, questions)) == list(map(tokens, questions))


def test_asking_from_inside_a_stream_is_refused(model, clip_path):
    with pytest.raises(madlib.InputError, match="inside"):
        model.ask(clip_path, QUESTION, stream=lambda piece: model.ask(clip_path, piece + "?"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"question": "  "}, "question"),
        ({"question": "word " * 40_000}, "no room"),
        ({"question": "x" * 10**7}, "the limit is 1,000,000"),
        ({"alpha": 1}, "mad takes no alpha"),
        ({"distortion": "blur"}, "Unknown distortion"),
        ({"method": "made"}, "Unknown method 'made'. Choose from base, mad"),
        ({"gamma": float("nan")}, "gamma"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"plausibility": 2}, "plausibility"),
        ({"reader": "opencv"}, "reader"),
        ({"start": 5}, "lasts 2.00 s"),
    ],
)
def test_bad_options_are_refused(model, clip_path, options, cause):
    with pytest.raises(madlib.InputError, match=cause):
        model.ask(clip_path, **{"question": QUESTION, **options})


def test_options_for_reading_are_not_ignored_on_a_clip_already_read(model, clip_path):
    with pytest.raises(madlib.InputError, match="read_clip"):
        model.ask(madlib.read_clip(clip_path), QUESTION, end=1)


def test_logits_that_are_not_finite_are_never_an_answer(model, clip_path):
    model.adapter.network.lm_head.weight.data[5] = float("nan")
    with pytest.raises(madlib.InputError, match="not finite"):
        model.ask(clip_path, QUESTION)
