"""Questions and methods that share their forwards give what each gives alone."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import PACKED_ROUNDING

import madlib
from madlib.distortion import BRANCHES
from madlib.fusion import RULES

QUESTIONS = ["Is it?", "Is it so?", "What do you see?", "Is it?", "What do you hear, and why?"]


@pytest.fixture
def forwards(model):
    """The number of tokens in each forward."""
    counts = []
    model.adapter.network.get_decoder().layers[0].register_forward_hook(
        lambda _, args, __: counts.append(args[0].shape[1])
    )
    return counts


@pytest.mark.parametrize("family", ["qwen2.5-omni", "videollama2", "sighted_and_hearing", "qwen3_omni"])
def test_ask_many_equals_ask(families, family, clip_path, monkeypatch):
    monkeypatch.setattr("madlib.adapters.packed.PACKED_TOKENS", 150)
    model = madlib.load(families[family], dtype="float32")
    for method in ("mad", "secret", "mad-dola"):
        options = {"method": method, "max_new_tokens": 5, "keep_logits": True}
        together = model.ask_many(clip_path, QUESTIONS, **options)
        for question, ours in zip(QUESTIONS, together, strict=True):
            alone = model.ask(clip_path, question, **options)
            assert (ours.tokens, ours.weights) == (alone.tokens, pytest.approx(alone.weights, abs=PACKED_ROUNDING))
            np.testing.assert_allclose(ours.steps[-1].logits["fused"], alone.steps[-1].logits["fused"], atol=1e-3)


def test_more_questions_than_fit_at_once_keep_their_order_their_seed_and_their_stream(model, clip_path):
    questions = [f"Is it {number}?" for number in range(11)]
    options = {"sampling": madlib.Sampling(temperature=3, seed=4), "max_new_tokens": 4}
    alone, pieces = [model.ask(clip_path, each, **options).text for each in questions], []
    assert [each.text for each in model.ask_many(clip_path, questions, **options)] == alone
    model.ask_many(clip_path, questions, stream=pieces.append, **options)
    assert ("".join(pieces), model.ask_many(clip_path, [])) == ("".join(alone), [])


def test_questions_share_each_forward_and_the_words_that_they_begin_with(model, clip_path, forwards):
    model.ask(clip_path, "Why?", max_new_tokens=1)
    forwards.clear()
    model.ask_many(clip_path, ["Is it?"], max_new_tokens=3)
    one = forwards.copy()
    forwards.clear()
    model.ask_many(clip_path, ["Is it?"] * 3, max_new_tokens=3)
    assert forwards == one == [*one[:2], 4, 4]


def test_a_recordings_rules_share_forwards_and_say_what_ask_says(model, clip_path, tmp_path, forwards):
    table = pd.DataFrame({"video": clip_path, "question": QUESTIONS[:3], "answer": "a dog"})
    run = madlib.record("table", table, model, tmp_path, methods=list(RULES))
    assert len(forwards) < 4 + 3 + 2 + 16  # prefills, assessments with no clip, first tokens, later tokens
    for method in RULES:
        live = [
            model.ask(clip_path, prompt, method=method, max_new_tokens=16).text for prompt in run.questions["prompt"]
        ]
        assert run.predict(method)["text"].tolist() == live


def test_a_users_own_class_answers_one_question_at_a_time(model, clip_path):
    order = []

    class Mine(madlib.Method):
        def logits(self, request, tokens):
            while True:
                order.append(request.question)
                yield request.branch_logits(tokens)["v"]

    model.ask_many(clip_path, ["A?", "B?"], method=Mine(), max_new_tokens=2)
    assert order == ["A?", "A?", "B?", "B?"]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_one_leaves_nothing_held(model, clip_path, error):
    def rule(weights, gamma, evidence):
        if evidence.question["prompt"] == QUESTIONS[2]:
            raise error
        return {"av": 1}

    expected = model.ask(clip_path, "Is it?", max_new_tokens=4).tokens
    with pytest.raises(error):
        model.ask_many(clip_path, QUESTIONS, method=rule)
    gc.collect()
    [(_, clip)] = model._clips.values()
    cache = weakref.ref(clip.prompt("av").kv_cache)
    assert (cache().rows_in_use(), model.ask(clip_path, "Is it?", max_new_tokens=4).tokens) == (set(), expected)


@pytest.fixture(scope="module")
def models(families):
    """The second has a sliding window."""
    return [madlib.load(families[name]) for name in ("qwen2.5-omni", "sighted_and_hearing")]


STEP = st.tuples(st.sets(st.integers(0, 5), min_size=1), st.lists(st.integers(30, 32), max_size=12), st.booleans())


@settings(max_examples=15)
@given(st.lists(STEP, min_size=2, max_size=6), st.integers(0, 1))
def test_branches_that_grow_rewind_and_die_in_any_order_equal_uncached_passes(models, clip_path, steps, which):
    class Probe(madlib.Method):
        def logits(self, request, tokens):
            def new(number):
                hooks = [{}, {}, {}, {"on_layer": lambda *_: None}, {"on_mask": lambda *_: None}, {}][number]
                return request.branch(BRANCHES[number // 5], question=QUESTIONS[number % 2], **hooks)

            branches = [new(number) for number in range(6)]
            for chosen, answer, is_renewed in steps:
                packed = request.forward([branches[number] for number in chosen], answer)
                expected = [request.uncached_forward(new(number), answer) for number in chosen]
                torch.testing.assert_close(packed, torch.stack(expected), atol=1e-4, rtol=0)
                if is_renewed:
                    branches[min(chosen)] = new(min(chosen))
            yield packed[0]

    assert models[which].ask(clip_path, "Is it?", method=Probe(), max_new_tokens=1).tokens
