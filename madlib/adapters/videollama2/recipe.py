"""Which frames and which audio VideoLLaMA2 is given, and how they become its encoders' inputs."""

import math
import warnings
from fractions import Fraction
from functools import cache

import av
import numpy as np
import torch
from PIL import Image
from scipy.signal import resample
from torch import Tensor
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from madlib.media import SAMPLE_RATE

FRAME_SIDE = 384
AUDIO_SECONDS = 30  # the audio tower always takes this much, padded with silence
WINDOWS, WINDOW_SECONDS = 8, 2
AUDIO_TOKENS = 1496
FULL_SCALE = 2**15
FILTERBANK_MEAN = 15.41663
FILTERBANK_SPREAD = 2 * 6.55582


def frame_indices(frame_count: int, wanted: int) -> list[int]:
    """The middle of each of `wanted` equal parts. A short clip repeats frames."""
    return [((2 * part + 1) * (frame_count - 1) + wanted) // (2 * wanted) for part in range(wanted)]


def stretched(frame: np.ndarray) -> np.ndarray:
    """Training padded frames to a square, but the makers' inference does not, whatever the config says."""
    return np.asarray(Image.fromarray(frame).resize((FRAME_SIDE, FRAME_SIDE), Image.Resampling.BICUBIC))


def pixel_values(frames: np.ndarray) -> Tensor:
    """uint8 [time, height, width, 3] gives [time, 3, height, width], from -1 to 1."""
    return (torch.from_numpy(frames).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5


def track_windows(samples: int) -> list[slice]:
    """They overlap in audio of under 18 s, leave gaps in a longer one, and never reach its end."""
    step = Fraction(max(samples / SAMPLE_RATE - WINDOW_SECONDS, 0)) / WINDOWS  # the makers' mix of float and fraction
    starts = (math.floor(SAMPLE_RATE * step * window) for window in range(WINDOWS))
    return [slice(start, min(start + WINDOW_SECONDS * SAMPLE_RATE, samples)) for start in starts]


def track_audio(audio: np.ndarray, rate: int) -> tuple[np.ndarray, float]:
    """The audio that goes with the video, and how many seconds of the original it covers."""
    block = av.AudioFrame.from_ndarray(audio[None], "fltp", "mono")
    block.rate = rate
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)  # as the ffmpeg program resamples
    pieces = [piece.to_ndarray()[0] for piece in (*resampler.resample(block), *resampler.resample(None))]
    samples = np.concatenate([np.zeros(0, np.int16), *pieces])
    windows = track_windows(len(samples))
    covered = min(windows[-1].stop, sum(window.stop - window.start for window in windows))
    return np.concatenate([samples[window] for window in windows]) / FULL_SCALE, covered / SAMPLE_RATE


def file_audio(audio: np.ndarray, rate: int) -> np.ndarray:
    """The audio of a branch with no video: the middle 30 s, where the makers' code draws them at random."""
    length = AUDIO_SECONDS * rate
    middle = audio[max(len(audio) - length, 0) // 2 :][:length].astype(np.float64)
    padded = np.pad(middle, (0, length - len(middle)))
    return padded if rate == SAMPLE_RATE else resample(padded, AUDIO_SECONDS * SAMPLE_RATE)


def filterbank(audio: np.ndarray) -> Tensor:
    """Kaldi's log mel energies of the audio, padded to 30 s: [2998, 128]."""
    floor = 2.0**-23
    frame = 400
    hop = 160
    frames = (AUDIO_SECONDS * SAMPLE_RATE - frame) // hop + 1
    # Silence is the floor in every bin, so only the frames that touch the audio are computed.
    energies = spectrogram(
        FULL_SCALE * np.pad(audio, (0, frame))[: AUDIO_SECONDS * SAMPLE_RATE],
        window_function(frame, "povey", periodic=False),
        frame_length=frame,
        hop_length=hop,
        fft_length=512,
        power=2.0,
        center=False,
        preemphasis=0.97,
        mel_filters=_mel_filters(),
        mel_floor=floor,
        log_mel="log",
        remove_dc_offset=True,
    ).T
    return torch.from_numpy(np.pad(energies, ((0, frames - len(energies)), (0, 0)), constant_values=math.log(floor)))


def normalised(energies: Tensor) -> Tensor:
    """Through bfloat16 first, whatever the model's dtype, as the makers' code has it."""
    return (energies.bfloat16().float() - FILTERBANK_MEAN) / FILTERBANK_SPREAD


@cache
def _mel_filters() -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # one filter covers no bin, in the original too
        return mel_filter_bank(257, 128, 20, 8000, SAMPLE_RATE, mel_scale="kaldi", triangularize_in_mel_space=True)
