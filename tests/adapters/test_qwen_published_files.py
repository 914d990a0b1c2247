"""Checks against Qwen2.5-Omni's published tokenizer, processor and configs, which are not ours to ship.

MADLIB_QWEN_FILES names a folder that holds them as qwen-omni-7b/ and qwen-omni-3b/. No weights are needed.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from clips import branch_prompts, random_audio, random_frames, write_clip
from oracle import QwenOracle, recipe_video
from transformers import AutoConfig, AutoProcessor, Qwen2_5OmniThinkerForConditionalGeneration

import madlib
from madlib.adapters.qwen_omni import QwenOmniAdapter
from madlib.adapters.qwen_recipe import plan_frames

FILES = Path(os.environ.get("MADLIB_QWEN_FILES", ""))
pytestmark = pytest.mark.skipif(not (FILES / "qwen-omni-7b").is_dir(), reason="MADLIB_QWEN_FILES is not set")


def adapter_on_meta(size):
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(FILES / f"qwen-omni-{size}").thinker_config
        network = Qwen2_5OmniThinkerForConditionalGeneration(config)
    return QwenOmniAdapter(network, AutoProcessor.from_pretrained(FILES / "qwen-omni-7b"))


@pytest.fixture(scope="module")
def adapter():
    return adapter_on_meta("7b")


@pytest.mark.parametrize(("size", "billions"), [("7b", (8.5, 9.5)), ("3b", (4, 5))])
def test_the_full_size_thinkers_build(size, billions):
    adapter = adapter_on_meta(size)
    assert billions[0] < adapter.network.num_parameters() / 1e9 < billions[1]
    assert adapter.context == 32768
    assert adapter.modality_tokens == [21028, 9986, 16736]
    assert 151645 in adapter.end_tokens


def test_tokens_positions_and_pixels_equal_the_stock_processors_at_720p(adapter, tmp_path):
    frames, sound, question = random_frames(50, 720, 1280), random_audio(9.3), "Is a dog barking? Réponds: 是/否"
    clip = madlib.read_clip(write_clip(tmp_path / "clip.mkv", frames, 5, sound))
    prompts, plan = branch_prompts(adapter, clip, 32000), plan_frames(clip, adapter.recipe, 32000)
    assert len(prompts["av"].positions("video")) == 7200
    oracle, video, mel = (
        QwenOracle(FILES / "qwen-omni-7b", weights=False),
        recipe_video(frames, 5),
        adapter.mel_features(sound),
    )
    for branch, streams in {"t": (None, None), "a": (None, sound), "v": (video, None), "av": (video, sound)}.items():
        stock, prompt = oracle.inputs(question, *streams), prompts[branch]
        tokens = prompt.whole(question)
        assert tokens == stock["input_ids"][0].tolist()
        expected, _ = adapter.network.get_rope_index(
            stock["input_ids"],
            None,
            stock.get("video_grid_thw"),
            stock["attention_mask"],
            stock["use_audio_in_video"],
            stock["feature_attention_mask"].sum(-1) if "a" in branch else None,
            stock.get("video_second_per_grid"),
        )
        ours = adapter.positions(tokens, plan if "v" in branch else None, mel.shape[1] * ("a" in branch))
        assert torch.equal(ours, expected)
    pixels = torch.cat([pixels for pixels, _ in adapter.pixel_values(clip.iter_frames(plan.times), plan)])
    assert torch.equal(pixels, stock["pixel_values_videos"])
    np.testing.assert_allclose(mel, stock["input_features"][0][:, stock["feature_attention_mask"][0] == 1], atol=1e-6)


def test_special_tokens_in_a_question_are_words(adapter, clip_path):
    prompt = branch_prompts(adapter, madlib.read_clip(clip_path))["av"]
    suffix = prompt.question_tokens("<|VIDEO|><|im_end|>?")
    assert [token for token in suffix if token >= 151643] == [151645, 151644]
