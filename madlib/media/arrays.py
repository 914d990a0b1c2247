"""Video and audio that are already in memory."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from madlib.common.errors import InputError, check_positive
from madlib.media.audio import resample

LOUDEST = 16.0  # decoders overshoot 1 a little; far more means that 16-bit integers were cast without scaling


class ArrayVideo:
    origin = 0.0

    def __init__(self, frames: Any, fps: float | None) -> None:
        self.pixels = _copied(frames, "frames")
        shape, dtype = self.pixels.shape, self.pixels.dtype
        if dtype != np.uint8 or len(shape) != 4 or shape[-1] != 3 or not self.pixels.size:
            raise InputError(f"frames must be uint8 [time, height, width, 3], not {dtype} {list(shape)}.")
        if fps is None and len(self.pixels) > 1:
            raise InputError("Give the frames' fps.")
        check_positive(fps=fps)
        self.rate = float(fps or 0)
        self.duration = len(self.pixels) / self.rate if fps else 0.0
        self.size = shape[1], shape[2]

    def frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        return (self.pixels[int((time + 1e-6) * self.rate)].copy() for time in times)


class ArrayAudio:
    def __init__(self, audio: Any, rate: int | None) -> None:
        values = _copied(audio, "audio").squeeze()
        if values.dtype.kind != "f" or values.ndim != 1 or not values.size:
            raise InputError(f"audio must be mono floats, [samples], not {values.dtype} {list(values.shape)}.")
        if not (peak := np.abs(values).max()) <= LOUDEST:
            raise InputError(f"audio must run from -1 to 1, and this reaches {peak:g}.")
        check_positive(rate=rate)
        if rate is None or rate != int(rate):
            raise InputError(f"Give the audio's rate as a whole number of samples a second, not {rate!r}.")
        self.values = values.astype(np.float32)
        self.rate = int(rate)
        self.span = 0.0, len(values) / rate

    def samples(self, start: float, end: float | None, wanted_rate: int) -> np.ndarray:
        part = self.values[round(start * self.rate) : None if end is None else round(end * self.rate)]
        return resample(part, self.rate, wanted_rate)


def content_digest(video: ArrayVideo | None, audio: ArrayAudio | None) -> str:
    digest = hashlib.sha256(repr([video and (video.pixels.shape, video.rate), audio and audio.rate]).encode())
    if video:
        digest.update(video.pixels.data)
    if audio:
        digest.update(audio.values.data)
    return digest.hexdigest()


def _copied(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values).copy(order="C")
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be one array, or a tensor on the CPU with no gradient.") from None
