"""A network that its owner goes on using and training."""

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from chat_models import ChatOracle, Qwen3Oracle
from clips import random_audio, random_frames
from oracle import QwenOracle, assert_agrees, recipe_video, resized

import madlib

QUESTION = "Is the dog barking?"
VIDEO, AUDIO = recipe_video(random_frames(20), 10), random_audio(2)


@pytest.fixture
def own(checkpoint):
    """The user's network and processor, which the oracle runs as they stand."""
    return QwenOracle(checkpoint)


def assert_follows(model, own, clip_path):
    answer = model.ask(clip_path, QUESTION, max_new_tokens=3, keep_logits=True)
    assert_agrees(answer, own.mad(QUESTION, VIDEO, AUDIO, steps=3), at_least=3)
    np.testing.assert_array_equal(model.branch_logits(clip_path, QUESTION)["t"], answer.steps[0].logits["t"])
    return answer.steps[0].logits["fused"].tolist()


def with_lora(network, **options):
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj", "gate_proj"]
    return peft.get_peft_model(network, peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options))


def test_a_peft_adapter_is_followed_as_it_is_added_switched_off_and_merged(own, clip_path):
    before = madlib.wrap(own.network, own.processor)
    plain = assert_follows(before, own, clip_path)
    tuned = with_lora(own.network, modules_to_save=["lm_head"]).eval()
    after = madlib.wrap(tuned, own.processor)
    assert assert_follows(before, own, clip_path) == assert_follows(after, own, clip_path) != plain
    with tuned.disable_adapter():
        assert assert_follows(after, own, clip_path) == pytest.approx(plain, abs=1e-4)
    assert assert_follows(after, own, clip_path) != plain
    tuned.merge_and_unload()
    assert assert_follows(after, own, clip_path) != plain


def swap(tensor, dim):
    tensor.copy_(tensor.index_select(dim, torch.tensor([2, 1, 0, *range(3, tensor.shape[dim])])))


@pytest.mark.parametrize(
    "change",
    [lambda w: w[5, 7].add_(1e-3), torch.Tensor.neg_, lambda w: swap(w, 0), lambda w: swap(w, 1)],
    ids=["one weight", "every sign", "two rows", "two columns"],
)
def test_a_change_through_data_drops_the_caches_and_ends_the_run(own, clip_path, tmp_path, change):
    model = madlib.wrap(own.network, own.processor)
    table = pd.DataFrame({"video": clip_path, "question": ["Is it?", "Is it not?"], "answer": "yes"})
    madlib.record("table", table[:1], model, tmp_path)
    before = model.branch_logits(clip_path, QUESTION)
    change(own.network.get_decoder().layers[0].self_attn.k_proj.weight.data)
    fresh = madlib.wrap(own.network, own.processor).branch_logits(clip_path, QUESTION)
    np.testing.assert_equal(model.branch_logits(clip_path, QUESTION), fresh)
    assert (fresh["av"] != before["av"]).any()
    with pytest.raises(madlib.InputError, match="other weights"):
        madlib.record("table", table, model, tmp_path)
    assert len(madlib.Run(tmp_path).questions) == 1


def test_the_same_weights_keep_their_caches_and_resume_their_run(own, checkpoint, clip_path, tmp_path, monkeypatch):
    model, again = madlib.wrap(own.network, own.processor), QwenOracle(checkpoint)
    table = pd.DataFrame({"video": clip_path, "question": ["Is it?", "Is it not?"], "answer": "yes"})
    madlib.record("table", table[:1], model, tmp_path)
    assert len(madlib.record("table", table, madlib.wrap(again.network, again.processor), tmp_path).recorded) == 2
    model.assess(clip_path, QUESTION)
    monkeypatch.setattr(type(model.adapter.decoder), "prefill", None)
    model.assess(clip_path, "Another?")


def test_it_answers_without_dropout_and_leaves_the_network_fit_to_train(own, clip_path):
    tuned = with_lora(own.network, lora_dropout=0.5).train()
    own.network.get_encoder("audio").eval()
    tuned.gradient_checkpointing_enable()
    tuned.enable_input_require_grads()
    modes, model = [module.training for module in tuned.modules()], madlib.wrap(tuned, own.processor)
    in_training = model.ask(clip_path, QUESTION, max_new_tokens=3, keep_logits=True).steps[0].logits["fused"].tolist()
    assert [module.training for module in tuned.modules()] == modes
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in own.network.modules())

    optimiser = torch.optim.SGD([weight for weight in tuned.parameters() if weight.requires_grad], lr=1)
    in_eval = assert_follows_in_eval(model, own, clip_path, tuned)
    tuned(**own.inputs(QUESTION, VIDEO, AUDIO), use_cache=False).logits[0, -1].logsumexp(0).backward()
    optimiser.step()
    assert in_training == in_eval != assert_follows_in_eval(model, own, clip_path, tuned)


def assert_follows_in_eval(model, own, clip_path, tuned):
    tuned.eval()
    logits = assert_follows(model, own, clip_path)
    tuned.train()
    return logits


@pytest.mark.parametrize("family", ["qwen2.5-omni", "qwen3_omni", "sighted"])
def test_its_owners_generate_is_the_same_before_and_after(families, clip_path, family):
    own = {"qwen2.5-omni": QwenOracle, "qwen3_omni": Qwen3Oracle, "sighted": ChatOracle}[family](families[family])
    frames, side = random_frames(4, 64, 64), {"qwen2.5-omni": 56, "qwen3_omni": 64}.get(family)
    inputs = own.inputs(QUESTION, (resized(frames, (side, side)) if side else frames, 2), None)
    before = own.network.generate(**inputs, max_new_tokens=5, do_sample=False)
    offsets = {module: module.rope_deltas for module in own.network.modules() if "rope_deltas" in vars(module)}
    ours, loaded = madlib.wrap(own.network, own.processor), madlib.load(families[family], "cpu")
    np.testing.assert_equal(ours.branch_logits(clip_path, QUESTION), loaded.branch_logits(clip_path, QUESTION))
    assert offsets
    assert all(module.rope_deltas is deltas for module, deltas in offsets.items())
    assert own.network.generate(**inputs, max_new_tokens=5, do_sample=False).equal(before)


def test_what_cannot_be_wrapped_is_refused(own, data, tmp_path):
    prompt_tuned = peft.get_peft_model(
        own.network,
        peft.PromptTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=2, token_dim=64, num_layers=2, num_attention_heads=4
        ),
    )
    for network, processor, cause in [
        ("demo", own.processor, "use load"),
        (own.network, own.processor.tokenizer, "AutoProcessor"),
        (prompt_tuned, own.processor, "changes the prompt"),
    ]:
        with pytest.raises(madlib.InputError, match=cause):
            madlib.wrap(network, processor)
    with pytest.raises(madlib.InputError, match=r"madlib\.wrap"):
        madlib.record("cmm", data / "cmm", own.network, tmp_path)
