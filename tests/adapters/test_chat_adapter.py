"""The general adapter against the oracle: four tiny random families, and SmolVLM2's real weights."""

import pytest
import torch
from chat_models import ChatOracle, Qwen3Oracle
from clips import random_audio, random_frames, write_clip, write_wav
from huggingface_hub import hf_hub_download
from oracle import PACKED_ROUNDING, assert_agrees, resized
from PIL import Image

import madlib
from madlib.demo import Scene

QUESTION = "Is the dog barking?"
FRAMES, AUDIO = random_frames(20), random_audio(2)  # what the `clip_path` fixture holds
SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


def ask(model, path, question=QUESTION, **options):
    return model.ask(path, question, **{"max_new_tokens": 10, "keep_logits": True, **options})


def test_a_model_with_both_modalities_is_exact_and_encodes_each_stream_once(folders, clip_path):
    model, oracle = madlib.load(folders["sighted_and_hearing"]), ChatOracle(folders["sighted_and_hearing"])
    encoded = []
    for modality in ("image", "audio"):
        first_part = next(model.adapter.network.get_encoder(modality).children())
        first_part.register_forward_hook(lambda *_, modality=modality: encoded.append(modality))
    for question in (QUESTION, "What?"):
        assert_agrees(ask(model, clip_path, question), oracle.mad(question, (FRAMES, 10), AUDIO))
    assert sorted(encoded) == ["audio", "image"]


def test_layers_that_borrow_their_keys_are_not_prefilled_and_stay_exact_as_the_cache_grows(
    folders, clip_path, monkeypatch
):
    monkeypatch.setattr("madlib.adapters.kv_cache.SPARE_ROWS", 3)
    model, oracle = madlib.load(folders["sighted_and_hearing"]), ChatOracle(folders["sighted_and_hearing"])
    rows = []
    first_borrower = model.adapter.network.get_decoder().layers[2]
    first_borrower.register_forward_hook(lambda layer, args, output: rows.append(output.shape[1]))
    answer = ask(model, clip_path)
    assert_agrees(answer, oracle.mad(QUESTION, (FRAMES, 10), AUDIO))
    assert 0 < max(rows) < answer.given.video_tokens


def test_a_still_image_with_audio(folders, tmp_path):
    model, oracle = madlib.load(folders["sighted_and_hearing"]), ChatOracle(folders["sighted_and_hearing"])
    (image := Image.fromarray(FRAMES[0])).save(tmp_path / "photo.png")
    answer = ask(model, tmp_path / "photo.png", audio=write_wav(tmp_path / "sound.wav", AUDIO))
    assert_agrees(answer, oracle.mad(QUESTION, image, AUDIO))


def test_a_model_with_no_audio_encoder_is_exact_and_says_once_that_it_ignores_the_audio(
    folders, clip_path, media, caplog
):
    model = madlib.load(folders["sighted"])
    answer = ask(model, clip_path)
    assert_agrees(answer, ChatOracle(folders["sighted"], " ", (1, 1, 0)).mad(QUESTION, (FRAMES, 10)))
    assert "no audio" in str(answer.given)
    ask(model, media / "h264.mp4")
    assert caplog.text.count("ignores the audio") == 1
    with pytest.raises(madlib.InputError, match="takes no audio"):
        ask(model, media / "audio.flac")


@pytest.mark.parametrize(
    ("rate", "seconds", "chosen", "stated_rate"),
    [(10, 2, [0, 6, 13, 19], 2.0), (1, 7, [0, 1, 2, 4, 5, 6], 6 / 7)],
    ids=["the recipe's rate", "a slower film, whose positions are not whole"],
)
def test_qwen3_omni(folders, tmp_path, rate, seconds, chosen, stated_rate):
    frames, sound = random_frames(rate * seconds, 64, 96), random_audio(1.7)
    answer = ask(madlib.load(folders["qwen3_omni"]), write_clip(tmp_path / "a.mkv", frames, rate, sound))
    video = resized(frames[chosen], (64, 96)), stated_rate
    assert_agrees(answer, Qwen3Oracle(folders["qwen3_omni"]).mad(QUESTION, video, sound))


def test_qwen3_omni_hears_long_audio_whole_and_says_when_it_lowers_the_video(folders, tmp_path):
    model = madlib.load(folders["qwen3_omni"])
    model.adapter.context = 1400
    path = write_clip(tmp_path / "a.mkv", random_frames(80, 192, 256), 2, random_audio(40))
    given = ask(model, path, max_new_tokens=1).given
    assert (given.audio_seconds, given.audio_tokens >= 40 * 13, "resolution lowered" in str(given)) == (40, True, True)
    with pytest.raises(madlib.InputError, match="--start and --end"):
        ask(model, write_wav(tmp_path / "longer.wav", random_audio(70)))


def test_a_run_leaves_out_the_modality_that_its_model_lacks_unless_an_older_release_began_it(
    folders, clip_path, tmp_path, caplog
):
    model, table = madlib.load(folders["sighted"]), tmp_path / "table.csv"
    table.write_text(f"video,question,answer\n{clip_path},Is it?,yes\n{clip_path},What?,a dog\n")
    run = madlib.record("table", table, model, tmp_path / "run")
    for row, question in run.questions.iterrows():
        live = model.ask(clip_path, question["prompt"], max_new_tokens=question["max_tokens"])
        stored = pytest.approx(run.weights().loc[row, ["av", "v", "a"]].tolist(), abs=PACKED_ROUNDING)
        assert (live.text, list(live.weights)) == (run.predict()["text"][row], stored)
    assert run.weights()["a"].tolist() == [0, 0]

    described = tmp_path / "run" / "run.json"
    described.write_text(described.read_text().replace('"missing_modality": "audio"', '"missing_modality": null'))
    assert (madlib.record("table", table, model, tmp_path / "run").weights()["a"] > 0).all()
    assert caplog.text.count("Record into a new folder") == 1


def test_a_silent_clip_keeps_the_audio_weight_of_a_model_that_hears(folders, media):
    assert ask(madlib.load(folders["sighted_and_hearing"]), media / "no_audio.mp4", max_new_tokens=1).weights.a > 0


def test_a_model_without_eyes(folders, clip_path):
    assert_agrees(
        ask(madlib.load(folders["hearing"]), clip_path),
        ChatOracle(folders["hearing"], senses=(1, 0, 1)).mad(QUESTION, None, AUDIO),
    )


@pytest.mark.parametrize("name", ["hearing", "sighted_and_hearing"])
def test_audio_that_the_processor_would_cut_is_refused(folders, tmp_path, name):
    model, path = madlib.load(folders[name]), write_wav(tmp_path / "long.wav", random_audio(33))
    with pytest.raises(madlib.InputError, match="--start and --end"):
        ask(model, path)
    assert ask(model, path, start=4, max_new_tokens=1).given.audio_seconds == 29


def test_a_long_video_is_given_fewer_frames_from_end_to_end(folders, tmp_path):
    path = write_clip(tmp_path / "long.mkv", random_frames(400, 96, 96), 2)
    given = ask(madlib.load(folders["sighted"]), path, max_new_tokens=1).given
    assert given.video_tokens <= 2048 - 512
    assert (given.frame_times[0], given.frame_times[-1]) == (0, 199.5)
    assert "frames cut from 400" in str(given)


def test_real_smolvlm2_equals_stock_generate_and_the_oracle(tmp_path):
    try:
        hf_hub_download(SMOLVLM, "model.safetensors")
    except OSError:
        pytest.skip(f"{SMOLVLM} cannot be downloaded")
    path, question = Scene("duck", "dog").write(tmp_path / "duck.mp4"), "Describe this video in one sentence."
    video = madlib.read_clip(path).frames([index / 8 for index in range(16)]), 8
    model, oracle = madlib.load(SMOLVLM), ChatOracle(SMOLVLM, " ", (1, 1, 0))
    inputs = oracle.inputs(question, video, None)
    with torch.inference_mode():
        expected = oracle.network.generate(**inputs, do_sample=False, max_new_tokens=24)
    base, mad = (ask(model, path, question, method=method, max_new_tokens=24) for method in ("base", "mad"))
    assert base.tokens == expected[0, inputs["input_ids"].shape[1] :].tolist()
    assert "duck" in base.text
    assert ("duck" in mad.text, mad.finished, mad.weights.a) == (True, True, 0)
    assert mad.tokens[:1] == oracle.mad(question, video, steps=1)[1]
    # It takes a frame of zeros for padding.
    assert ask(model, path, question, distortion="masking", max_new_tokens=1, frames=madlib.Frames(max_frames=2)).tokens


@pytest.mark.parametrize("family", ["sighted_and_hearing", "qwen3_omni"])
def test_each_stream_is_preprocessed_once(folders, clip_path, family, monkeypatch):
    model, calls = madlib.load(folders[family]), []
    ask(model, clip_path, max_new_tokens=1)  # which also tests that the processor takes audio of this length whole
    model.forget()
    for name in ("video_processor", "feature_extractor"):
        part = type(getattr(model.adapter.processor, name))
        counted = lambda *args, name=name, stock=part.__call__, **options: calls.append(name) or stock(*args, **options)  # noqa: E731
        monkeypatch.setattr(part, "__call__", counted)
    ask(model, clip_path, max_new_tokens=1)
    assert sorted(calls) == ["feature_extractor", "video_processor"]
