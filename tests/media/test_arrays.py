"""Clips from arrays."""

import numpy as np
import pytest
import torch
from clips import random_audio, random_frames, write_clip, write_wav
from PIL import Image

from madlib import Clip, InputError, read_clip

FRAMES, AUDIO = random_frames(20), random_audio(2)  # what the `clip_path` fixture holds


@pytest.mark.parametrize("streams", ["both", "video", "audio", "still"])
def test_arrays_give_the_logits_of_a_lossless_file(model, clip_path, tmp_path, streams):
    wav = write_wav(tmp_path / "a.wav", AUDIO)
    Image.fromarray(FRAMES[0]).save(tmp_path / "a.png")
    from_arrays, from_file = {
        "both": (Clip.from_arrays(torch.tensor(FRAMES), 10, AUDIO[None].astype(float), 16000), clip_path),
        "video": (Clip.from_arrays(list(FRAMES), 10), write_clip(tmp_path / "a.mkv", FRAMES, 10)),
        "audio": (Clip.from_arrays(audio=AUDIO, rate=16000), wav),
        "still": (Clip.from_arrays(FRAMES[:1], audio=AUDIO, rate=16000), read_clip(tmp_path / "a.png", wav)),
    }[streams]
    np.testing.assert_equal(model.branch_logits(from_arrays, "Is it?"), model.branch_logits(from_file, "Is it?"))


def test_audio_is_resampled_and_frames_are_found_at_any_rate():
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    clip = Clip.from_arrays(FRAMES, 30000 / 1001, tone, 44100)
    assert (len(clip.sound()), np.abs(np.fft.rfft(clip.sound())).argmax()) == (16000, 440)
    np.testing.assert_array_equal(clip.frames([index / clip.frame_rate for index in range(20)]), FRAMES)


def test_editing_an_array_changes_no_clip_and_meets_no_old_cache(model):
    frames = FRAMES.copy()
    clip = Clip.from_arrays(frames, 10)
    before = model.assess(clip, "Is it?")
    frames[:] = 0
    assert model.assess(Clip.from_arrays(frames, 10), "Is it?") != before
    model.forget()
    assert model.assess(clip, "Is it?") == before


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, "needs frames"),
        ({"frames": FRAMES}, "fps"),
        ({"frames": FRAMES, "fps": -1}, "fps must be"),
        ({"frames": FRAMES / 255, "fps": 10}, "uint8"),
        ({"frames": FRAMES.transpose(0, 3, 1, 2), "fps": 10}, r"\[20, 3, 48, 64\]"),
        ({"frames": FRAMES[:0], "fps": 10}, r"\[0, 48"),
        ({"frames": [FRAMES[0], FRAMES[0, 1:]], "fps": 10}, "one array"),
        ({"audio": AUDIO}, "rate"),
        ({"audio": (AUDIO * 2**15).astype(np.int16), "rate": 16000}, "floats"),
        ({"audio": AUDIO * 2**15, "rate": 16000}, "from -1 to 1"),
        ({"audio": AUDIO * np.nan, "rate": 16000}, "reaches nan"),
        ({"audio": np.stack([AUDIO, AUDIO]), "rate": 16000}, "mono"),
    ],
)
def test_arrays_that_could_be_misread_are_refused(arrays, cause):
    with pytest.raises(InputError, match=cause):
        Clip.from_arrays(**arrays)
