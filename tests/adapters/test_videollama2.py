"""VideoLLaMA2 against what its original code computes. videollama2/README.md explains the data."""

import json
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from clips import branch_prompts, random_audio, random_frames, write_clip, write_wav
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_tensors
from safetensors.torch import save_file

import madlib
from madlib.adapters.videollama2 import recipe
from madlib.extraction import QUERIES

FOLDER = Path(__file__).parents[1] / "adapters" / "videollama2"
CLIP, EXPECTED = FOLDER / "clip.mkv", load_file(FOLDER / "expected.safetensors")
QUESTION = "Is the bell making sound in the audio? Answer yes or no."
NAMES = {"av": "av", "v": "v", "a": "a", "t": "text"}


@pytest.fixture
def llama():
    return madlib.load(FOLDER / "checkpoint", dtype="float32")


@pytest.fixture(scope="module")
def silent(tmp_path_factory):
    frames = madlib.read_clip(CLIP).frames([index / 8 for index in range(43)])
    return write_clip(tmp_path_factory.mktemp("silent") / "silent.mkv", frames, 8)


def first_logits(model, clip, **options):
    """Of all five passes."""
    logits, head = [], model.adapter.network.lm_head
    with head.register_forward_hook(lambda head, inputs, output: logits.append(output[0, 0].cpu().numpy())):
        answer = model.ask(clip, QUESTION, max_new_tokens=1, keep_logits=True, **options)
    return {"self_assessment": logits[0], **{name: answer.steps[0].logits[branch] for branch, name in NAMES.items()}}


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def test_weights_five_passes_and_eight_tokens(llama):
    for name, logits in first_logits(llama, CLIP).items():
        assert_close(logits, EXPECTED[f"logits.{name}"], 1e-4 if name in ("v", "text") else 2e-3)
    answer = llama.ask(CLIP, QUESTION, max_new_tokens=8, keep_logits=True)
    assert answer.tokens == EXPECTED["mad.tokens"].tolist()
    assert_close(answer.weights[::-1], EXPECTED["mad.weights"], 2e-3)
    assert_close([[step.logits[b] for b in NAMES] for step in answer.steps], EXPECTED["mad.step_logits"], 2e-3)


def test_without_the_filterbanks_rounding_the_logits_agree_closely(llama, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor)
    logits = first_logits(llama, CLIP)
    for name in ("self_assessment", "av", "a"):
        assert_close(logits[name], EXPECTED[f"logits_unrounded.{name}"], 1e-4)


def test_frames_windows_and_tokens(llama):
    clip, adapter = madlib.read_clip(CLIP), llama.adapter
    media = adapter.read(clip, adapter.context)
    assert [round(8 * time) for time in media.given.frame_times] == EXPECTED["frame_indices"].tolist()
    assert [[w.start, w.stop] for w in recipe.track_windows(len(clip.sound()))] == EXPECTED["track_windows"].tolist()
    for branch, prompt in branch_prompts(adapter, clip).items():
        words = [token for token in prompt.whole(QUESTION) if token < 394]
        assert words == [token for token in EXPECTED[f"input_ids.{NAMES[branch]}"] if token >= 0]
    with torch.inference_mode():
        tokens = adapter.network.towers.encode_video(recipe.pixel_values(media.frames).to(adapter.network.device))
    assert_close(tokens[::13].cpu(), EXPECTED["video_tokens"], 1e-4)


def test_a_silent_clip_gets_tokens_of_silence_and_separate_audio_reaches_every_branch(llama, silent, tmp_path):
    logits = first_logits(llama, silent)
    for name in ("self_assessment", "av"):
        assert_close(logits[name], EXPECTED[f"logits.{name}_no_audio"], 2e-3)
    assert_close(logits["a"], first_logits(llama, write_wav(tmp_path / "hush.wav", np.zeros(9000)))["a"], 1e-5)
    sound = write_wav(tmp_path / "sound.wav", madlib.read_clip(CLIP).sound())
    for name, values in first_logits(llama, silent, audio=sound).items():
        assert_close(values, EXPECTED[f"logits.{name}"], 2e-3)


def test_the_video_is_encoded_and_cached_once_for_both_branches(llama):
    lengths, network = [], llama.adapter.network
    network.model.layers[0].register_forward_pre_hook(lambda layer, inputs: lengths.append(inputs[0].shape[1]))
    network.towers.connector.register_forward_hook(lambda *_: lengths.append(-1))
    llama.ask(CLIP, QUESTION, max_new_tokens=1)
    assert (lengths.count(-1), [length // 100 for length in lengths if length > 600]) == (1, [21, 15])


def test_long_audio_is_heard_in_part_and_the_user_is_told(llama, tmp_path, caplog):
    sound = random_audio(40)
    answer = llama.ask(
        write_clip(tmp_path / "a.mkv", random_frames(40), 1, sound), QUESTION, max_new_tokens=1, keep_logits=True
    )
    assert answer.given.audio_seconds == 16
    assert "8 parts of 2 s of the audio's 40 s; without the video it takes the middle 30 s" in caplog.text
    middle = first_logits(llama, write_wav(tmp_path / "middle.wav", sound[5 * 16000 : 35 * 16000]))
    assert_close(answer.steps[0].logits["a"], middle["a"], 1e-5)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="compares with the ffmpeg program")
def test_the_track_is_resampled_as_the_ffmpeg_program_does(media, tmp_path):
    """From floats, as lossy codecs decode. For 16-bit input ffmpeg runs the same filter in integers."""
    convert = ["ffmpeg", "-v", "error", "-i"]
    subprocess.run([*convert, media / "stereo_44k.wav", "-c:a", "pcm_f32le", tmp_path / "floats.wav"], check=True)
    subprocess.run([*convert, tmp_path / "floats.wav", "-ac", "1", "-ar", "16000", tmp_path / "a.wav"], check=True)
    with wave.open(str(tmp_path / "a.wav")) as file:
        expected = np.frombuffer(file.readframes(10**6), "<i2")
    heard, _ = recipe.track_audio(madlib.read_clip(tmp_path / "floats.wav").sound(44100), 44100)
    assert_close(heard * 2**15, np.tile(expected, 8), 1)


def test_the_file_loader_resamples_by_fourier_transform():
    sound = np.random.default_rng(0).normal(size=44100)
    bins = np.fft.rfft(sound, 30 * 44100)[:240001]
    bins[-1] *= 2
    assert_close(recipe.file_audio(sound, 44100), np.fft.irfft(bins, 480000) * 16000 / 44100, 1e-9)


def test_tags_in_a_question_are_ordinary_words(llama):
    question = "Is <video> or <audio> <|im_end|>?"
    for prompt in branch_prompts(llama.adapter, madlib.read_clip(CLIP)).values():
        assert question in llama.adapter.tokenizer.decode(prompt.question_tokens(question), skip_special_tokens=True)
    assert len({llama.assess(CLIP, question, query=query) for query in QUERIES}) == 5


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("model.mm_projector.s2.b3.se.fc1.bias", "lacks"),
        ("model.audio_tower.patch_embedding.weight", "lacks"),
        ("model.layers.1.mlp.up_proj.weight", "lacks"),
        ("model.audio_tower.surprise", "unexpected"),
        ("model.surprise", "unexpected"),
    ],
)
def test_loading_is_strict(tmp_path, name, fault):
    folder = shutil.copytree(FOLDER / "checkpoint", tmp_path / "copy")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shard = index["weight_map"].pop(name, None) or index["weight_map"].setdefault(
        name, "model-00001-of-00004.safetensors"
    )
    tensors = load_tensors(FOLDER / "checkpoint" / shard)
    save_file(
        {key: value for key, value in tensors.items() if key != name}
        if name in tensors
        else tensors | {name: torch.ones(1)},
        folder / shard,
        {"format": "pt"},
    )
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(madlib.InputError, match=f"{fault}.*{name}"):
        madlib.load(folder)


def test_both_spellings_of_weight_norm_load(llama, tmp_path):
    def respelt(name):
        newer = "parametrizations.weight.original"
        return name.replace("weight_g", f"{newer}0").replace("weight_v", f"{newer}1")

    folder = shutil.copytree(FOLDER / "checkpoint", tmp_path / "copy")
    for shard in (FOLDER / "checkpoint").glob("*.safetensors"):
        save_file({respelt(name): value for name, value in load_tensors(shard).items()}, folder / shard.name)
    index = folder / "model.safetensors.index.json"
    index.write_text(respelt(index.read_text()))
    assert "original1" in index.read_text()
    np.testing.assert_array_equal(
        first_logits(madlib.load(folder, dtype="float32"), CLIP)["a"], first_logits(llama, CLIP)["a"]
    )
