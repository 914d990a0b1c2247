"""Distortions, VCD and AVCD against plain versions written here."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from clips import branch_prompts, random_audio, random_frames, write_clip
from oracle import recipe_video
from transformers import AttentionInterface

import madlib
from madlib.distortion import distorter

QUESTION = "Is the dog barking?"
VIDEO, AUDIO = recipe_video(random_frames(20), 10), random_audio(2)  # what the `clip_path` fixture holds


def ask(model, path, **options):
    return model.ask(path, QUESTION, **{"max_new_tokens": 3, "keep_logits": True, **options})


def test_the_noise_is_vcds_at_step_500():
    zeros, ones = (distorter("noise", [np.arange(3)])(torch.full((200_000,), value)) for value in (0.0, 1.0))
    assert (ones - zeros).mean() == pytest.approx(0.8630, abs=5e-5)
    assert zeros.std() == pytest.approx(0.5052, abs=2e-3)
    assert not torch.equal(zeros, distorter("noise", [np.arange(4)])(torch.zeros(200_000)))


def test_noise_depends_on_the_clip_alone(model, checkpoint, clip_path, tmp_path, monkeypatch):
    expected = ask(model, clip_path, distortion="noise").steps[0].logits
    other = madlib.load(checkpoint)
    ask(other, write_clip(tmp_path / "other.mkv", random_frames(8, seed=3), 4, random_audio(1)), distortion="noise")
    monkeypatch.setattr("madlib.adapters.qwen_omni.VISION_BATCH_TOKENS", {"cpu": 1, "accelerator": 1})
    found = ask(other, write_clip(tmp_path / "renamed.mkv", random_frames(20), 10, AUDIO), distortion="noise")
    for branch, logits in expected.items():
        np.testing.assert_allclose(found.steps[0].logits[branch], logits, atol=1e-4)


def test_masking_zeroes_a_streams_input_and_keeps_its_tokens(model, oracle, clip_path):
    logits = ask(model, clip_path, distortion="masking").steps[0].logits
    for branch, masked in {
        "v": ["input_features"],
        "a": ["pixel_values_videos"],
        "t": ["input_features", "pixel_values_videos"],
    }.items():
        inputs = oracle.inputs(QUESTION, VIDEO, AUDIO)
        inputs |= {name: torch.zeros_like(inputs[name]) for name in masked}
        np.testing.assert_allclose(logits[branch], oracle.next_logits(inputs, []), atol=1e-4)


def test_vcd_contrasts_noised_frames_and_bars_the_implausible(model, oracle, clip_path):
    answer, clean = ask(model, clip_path, method="vcd"), oracle.inputs(QUESTION, VIDEO, AUDIO)
    frames = model.adapter.read(madlib.read_clip(clip_path), 30_000).frames
    noised = clean | {"pixel_values_videos": distorter("noise", frames)(clean["pixel_values_videos"])}
    for count, step in enumerate(answer.steps):
        z, z_noised = (oracle.next_logits(inputs, answer.tokens[:count]) for inputs in (clean, noised))
        expected = np.where(z < z.max() + math.log(0.1), -np.inf, 2 * z - z_noised)
        np.testing.assert_allclose(step.logits["fused"], expected, atol=1e-4)
        assert (np.abs(z - z_noised).max() > 0.01, np.isinf(expected).any()) == (True, True)


class EagerAvcd:
    """AVCD with whole attention matrices and no cache. `forward(tokens)` is a stock pass with those answer tokens."""

    def __init__(self, network, forward, video, audio, text_start):
        self.forward, self.video, self.audio, self.text_start = forward, video, audio, text_start
        self.layers = network.get_decoder().config.num_hidden_layers
        AttentionInterface.register("eager_avcd", self.attend)
        network.get_decoder().config._attn_implementation = "eager_avcd"

    def attend(self, module, query, key, value, mask, scaling, **_):
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * scaling
        weights = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf).softmax(-1)[0]
        if module.layer_idx < self.layers - 1:
            self.seen.append(weights[:, -1].clone())
            for head, last in enumerate(self.seen[-1]):
                weights[head, [place for place in self.masked if last[place] > self.threshold]] = 0
        return (weights[None] @ value).transpose(1, 2), None

    def run(self, tokens, masked=()):
        self.seen, self.masked = [], masked
        return self.forward(tokens)

    def logits(self, tokens, alpha):
        z = self.run(tokens)
        probabilities = torch.tensor(z).double().softmax(0)
        if -(probabilities * probabilities.log()).sum() < 0.6:
            return z, False
        attention = torch.stack(self.seen).cpu().numpy()
        spans = [self.video, self.audio, list(range(self.text_start, attention.shape[-1]))]
        p, q, _ = sorted(spans, key=lambda span: attention[:, :, span].mean())
        self.threshold = np.median(attention.mean(axis=0), axis=1).mean()
        fused = (2 + 2 * alpha) * z + self.run(tokens, p) + self.run(tokens, q) - 2 * alpha * self.run(tokens, p + q)
        return fused, True


def assert_avcd_agrees(answer, eager, alpha):
    contrasted = []
    for count, step in enumerate(answer.steps):
        (expected, was_contrasted), z = eager.logits(answer.tokens[:count], alpha), step.logits["av"]
        allowed = z >= z.max() + math.log(0.2)
        np.testing.assert_allclose(step.logits["fused"], np.where(allowed, expected, -np.inf), atol=2e-4)
        np.testing.assert_allclose(step.uncut_logits, expected, atol=2e-4)
        assert not was_contrasted or np.abs(expected - 4 * z).max() > 0.01
        contrasted.append(was_contrasted)
    return contrasted


@pytest.mark.parametrize(("sharpness", "expected"), [(1, {True}), (12, {True, False})])
def test_avcd_on_qwen_equals_an_eager_version(model, checkpoint, oracle, clip_path, sharpness, expected):
    stock = type(oracle)(checkpoint)
    for network in (model.adapter.network, stock.network):
        network.lm_head.weight.data *= sharpness  # so that some tokens are confident enough to pass uncontrasted
    inputs, config = stock.inputs(QUESTION, VIDEO, AUDIO), stock.network.config
    ids = inputs["input_ids"][0].tolist()
    video, audio = (
        [i for i, t in enumerate(ids) if t == mark] for mark in (config.video_token_id, config.audio_token_id)
    )
    text_start = ids.index(config.vision_end_token_id) + 1
    eager = EagerAvcd(stock.network, lambda tokens: stock.next_logits(inputs, tokens), video, audio, text_start)
    assert set(assert_avcd_agrees(ask(model, clip_path, method="avcd", max_new_tokens=6), eager, 0.5)) == expected


def test_avcd_on_videollama2_equals_an_eager_version(clip_path):
    model = madlib.load(Path(__file__).parents[1] / "adapters" / "videollama2" / "checkpoint", "cpu", "float32")
    answer, network = ask(model, clip_path, method="avcd", alpha=2.5, max_new_tokens=2), model.adapter.network
    prompt = branch_prompts(model.adapter, madlib.read_clip(clip_path))["av"]
    start, ids = prompt.prefill_length - 676 - 1496, prompt.whole(QUESTION)

    @torch.inference_mode()
    def forward(tokens):
        return network(**prompt.inputs(ids + tokens)).logits[0, -1].numpy()

    spans = list(range(start, start + 676)), list(range(start + 676, prompt.prefill_length))
    assert all(assert_avcd_agrees(answer, EagerAvcd(network, forward, *spans, prompt.prefill_length), 2.5))


def test_avcd_never_builds_an_attention_matrix(model, tmp_path):
    path = write_clip(tmp_path / "long.mkv", random_frames(40), 2, random_audio(20))
    rows = ask(model, path, method="base").given.video_tokens
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        ask(model, path, method="avcd", max_new_tokens=1)
    assert rows * 64 < max(event.self_cpu_memory_usage for event in profile.events()) < rows**2


def test_avcd_reports_no_coefficients_and_no_option_passes_unused(model, clip_path, caplog):
    answer = ask(model, clip_path, method="avcd", gamma=1, max_new_tokens=1)
    assert [answer.to_dict()[name] for name in ("coefficients", "gamma", "alpha")] == [None, None, 0.5]
    assert "avcd takes no gamma" in caplog.text
    for option in ({"distortion": "noise"}, {"every_branch": True}):
        with pytest.raises(madlib.InputError, match=f"takes no {min(option)}"):
            ask(model, clip_path, method="avcd", **option)


def test_avcd_is_refused_where_it_is_not_defined(folders, clip_path):
    with pytest.raises(madlib.InputError, match="avcd is available only for"):
        ask(madlib.load(folders["sighted"]), clip_path, method="avcd")
