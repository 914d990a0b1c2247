"""Video and audio on one time axis."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from madlib.common.errors import InputError
from madlib.media.arrays import ArrayAudio, ArrayVideo, content_digest
from madlib.media.audio import SAMPLE_RATE
from madlib.media.container import CODEC_PADDING

LONGEST_AUDIO = 3 * 3600  # seconds


class Video(Protocol):
    origin: float  # the first frame's time on the file's clock
    duration: float
    rate: float  # 0 for a still image
    size: tuple[int, int]  # height, width

    def frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        """The frame on show at each time, in seconds from the first frame and in ascending order."""


class Audio(Protocol):
    @property
    def rate(self) -> int: ...

    @property
    def span(self) -> tuple[float, float]:
        """When it starts and ends, in seconds from the first frame."""

    def samples(self, start: float, end: float | None, wanted_rate: int) -> np.ndarray: ...


class Clip:
    """What `read_clip` and `Clip.from_arrays` return. Times are seconds from its first frame.

    It has a `duration`, a `size` (height, width), a `frame_rate`, `has_video` and `has_audio`.
    """

    def __init__(
        self,
        name: str,
        key: Hashable,
        video: Video | None,
        audio: Audio | None,
        start: float = 0.0,
        end: float | None = None,
    ) -> None:
        self.name = name
        self.key = key  # equal for clips with the same contents, so that they share a KV cache
        self.tracks: dict[str, str] = {}  # which track is used of "video" and "audio", where a file has several
        self.is_still = video is not None and not video.rate
        self._start, self._end = start, end

        video_end = video.duration if video else 0.0
        audio_start, audio_end = audio.span if audio else (0.0, 0.0)
        whole = video_end if video_end and audio_end < video_end + CODEC_PADDING else audio_end
        if start and start >= whole:
            raise InputError(f"start is {start:g} s, but {name} lasts {whole:.2f} s.")
        end = min(end or whole, whole)
        self.duration = end - start

        self._video = video if self.is_still or video_end > start else None
        self.has_video = self._video is not None
        self.size = self._video.size if self._video else (0, 0)
        # Frame i is on show at i / frame_rate. Where the file's rate varies, held frames count more than once.
        self.frame_rate = self._video.rate if self._video else 0.0
        shown = (min(end, video_end) - start) * self.frame_rate
        self.frame_count = max(math.ceil(shown - 1e-3), 1) if self._video else 0

        self._audio = audio if audio_start < end and audio_end > start else None
        self.has_audio = self._audio is not None
        self.audio_duration = min(end, audio_end) - start if self._audio else 0.0
        self.audio_rate = self._audio.rate if self._audio else SAMPLE_RATE  # the source's own
        self._samples: dict[int, np.ndarray] = {}

    @staticmethod
    def from_arrays(frames: Any = None, fps: float | None = None, audio: Any = None, rate: int | None = None) -> "Clip":
        """A clip of frames, audio or both, which start together. The arrays are copied.

        - `frames`: uint8 RGB, [time, height, width, 3], at `fps` a second. One frame with no `fps` is a still image.
        - `audio`: mono floats from -1 to 1, at `rate` samples a second.
        """
        if frames is None and audio is None:
            raise InputError("A clip needs frames, audio or both.")
        video = None if frames is None else ArrayVideo(frames, fps)
        track = None if audio is None else ArrayAudio(audio, rate)
        return Clip("the clip from arrays", content_digest(video, track), video, track)

    def __repr__(self) -> str:
        video = f"{self.size[1]}x{self.size[0]}" if self.has_video else "no video"
        return f"<Clip {self.name}: {self.duration:.2f} s, {video}, {'audio' if self.has_audio else 'no audio'}>"

    def frames(self, times: Sequence[float]) -> np.ndarray:
        """The frame on show at each second: uint8 [time, height, width, 3], upright and with square pixels."""
        order = np.argsort(times)
        frames = np.empty((len(times), *self.size, 3), np.uint8)
        for index, frame in zip(order, self.iter_frames([times[i] for i in order]), strict=True):
            frames[index] = frame
        return frames

    def iter_frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        """Like `frames`, for ascending times, holding one frame at a time."""
        if self._video is None:
            raise InputError(f"{self.name} has no video.")
        for time in times:
            if not 0 <= time <= self.duration + 1e-6:
                raise InputError(f"{self.name} has no frame at {time:g} s: the clip lasts {self.duration:g} s.")
        self._check_unchanged()
        last = (self.frame_count - 1) / self.frame_rate if self.frame_rate else 0
        return self._video.frames([self._start + min(time, last) for time in times])

    def sound(self, rate: int = SAMPLE_RATE) -> np.ndarray:
        """The audio as float32 mono samples, by default at 16 kHz. Sample 0 is the moment of the first frame."""
        if self._audio is None:
            raise InputError(f"{self.name} has no audio.")
        if self.audio_duration > LONGEST_AUDIO:
            raise too_long(self, f"audio is read up to {LONGEST_AUDIO // 3600} hours at a time")
        if rate not in self._samples:
            self._check_unchanged()
            self._samples = {rate: self._audio.samples(self._start, self._end, rate)}
        return self._samples[rate].copy()

    def part(self, start: float | None, end: float | None) -> "Clip":
        """For a clip from arrays, what `start` and `end` are to `read_clip`."""
        return Clip(self.name, (self.key, start, end), self._video, self._audio, start or 0.0, end)

    def _check_unchanged(self) -> None:
        """Files are decoded on request, so a clip of files checks here that they are still the same."""


def too_long(clip: Clip, cause: str) -> InputError:
    return InputError(
        f"{clip.name} ({clip.duration:.0f} s) is too long: {cause}. "
        "Choose a part of it with --start and --end (start= and end= in Python, --window when recording)."
    )
