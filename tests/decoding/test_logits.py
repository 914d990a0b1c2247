"""`assess` and `branch_logits` against the oracle."""

import numpy as np
import pytest
import torch
from clips import random_audio, random_frames
from oracle import recipe_video

import madlib

QUESTION = "Is the dog barking?"


def test_the_logits_after_any_tokens_in_any_order_are_the_oracles(model, oracle, clip_path):
    weights, tokens, logits = oracle.mad(QUESTION, recipe_video(random_frames(20), 10), random_audio(2), steps=6)
    assert model.assess(clip_path, QUESTION) == pytest.approx(list(weights.values()), abs=1e-4)
    for step in (3, 4, 5, 5, 0, 2, 1):
        model.branch_logits(
            clip_path, QUESTION, [*tokens[: step // 2], 7, 8]
        )  # another path, which must leave no trace
        model.ask(clip_path, "What else?", max_new_tokens=3)  # which takes its turn in the same KV caches
        found = model.branch_logits(clip_path, QUESTION, torch.tensor(tokens[:step], dtype=torch.long))
        assert list(found) == ["av", "v", "a", "t"]
        for branch, values in found.items():
            np.testing.assert_allclose(values, logits[branch][step], atol=1e-4, rtol=0)
            values[:] = 0  # they are the caller's own


def test_each_further_token_is_one_forward_over_one_token_a_branch(model, clip_path):
    model.branch_logits(clip_path, QUESTION)
    lengths = []
    model.adapter.network.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: lengths.append(ids[0].numel())
    )
    for count in (1, 2, 3):
        model.branch_logits(clip_path, QUESTION, [5] * count)
    assert lengths == [4, 4, 4]


@pytest.mark.parametrize("tokens", [["Yes"], [-1], [10**6], [1.5], "Yes", None, torch.tensor([[4, 5]])])
def test_tokens_that_are_no_ids_are_refused(model, clip_path, tokens):
    with pytest.raises(madlib.InputError, match="list of ids"):
        model.branch_logits(clip_path, QUESTION, tokens)


def test_ask_many_gives_each_questions_answer(model, clip_path):
    questions, options = [QUESTION, "What?"], {"method": "argmax", "max_new_tokens": 4}
    alone = [model.ask(clip_path, question, **options) for question in questions]
    for ours, theirs in zip(model.ask_many(clip_path, questions, **options), alone, strict=True):
        assert (ours.tokens, ours.method, ours.finished) == (theirs.tokens, theirs.method, theirs.finished)


def test_choices_that_begin_with_one_token_are_refused(demo, clip_path):
    with pytest.raises(madlib.InputError, match="cannot tell the choices"):
        demo.ask(clip_path, QUESTION, choices=("a duck", "a dog"))


def test_a_callers_autocast_changes_nothing(model, clip_path):
    with torch.autocast(model.adapter.device.type, torch.bfloat16):
        inside = model.branch_logits(clip_path, QUESTION)
    model.forget()
    np.testing.assert_equal(inside, model.branch_logits(clip_path, QUESTION))
