"""A picture and a sound on one time axis."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Protocol

import numpy as np

from madlib.errors import InputError
from madlib.media.container import CODEC_PADDING, list_contents
from madlib.media.decord_film import DecordFilm
from madlib.media.film import Film
from madlib.media.sound import SAMPLE_RATE, Sound
from madlib.media.still import Still, read_still

READERS = ("pyav", "decord")
LONGEST_SOUND = 3 * 3600  # seconds

PathLike = str | os.PathLike[str]


class Picture(Protocol):
    origin: float  # the first frame's time on the file's clock
    duration: float
    rate: float
    size: tuple[int, int]  # height, width

    def frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        """The frame on show at each time, in seconds from the first frame and in ascending order."""


@dataclass(frozen=True)
class MediaFile:
    """A file as it is now: the same name with new contents is another MediaFile."""

    path: Path
    version: tuple[int, ...]

    @classmethod
    def find(cls, name: PathLike) -> "MediaFile":
        if not isinstance(name, str | os.PathLike):
            raise InputError(f"Expected the path of a media file, not a {type(name).__name__}.")
        path = Path(name).expanduser().absolute()
        try:
            status = path.stat()
        except OSError as error:
            raise InputError(f"{name} cannot be opened: {error.strerror}.") from None
        if not path.is_file():
            raise InputError(f"{name} is not a file.")
        if not status.st_size:
            raise InputError(f"{name} is empty.")
        return cls(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@dataclass(frozen=True)
class ClipSource:
    """Everything that decides a clip's contents, so equal sources can share a model's work."""

    media: MediaFile
    audio: MediaFile | None
    start: float
    end: float | None
    reader: str

    @classmethod
    def find(
        cls, path: PathLike, audio: PathLike | None, start: float | None, end: float | None, reader: str | None
    ) -> "ClipSource":
        if reader not in (None, *READERS):
            raise InputError(f"Unknown reader {reader!r}. Choose from {', '.join(READERS)}.")
        for name, time in (("start", start), ("end", end)):
            if time is not None and not (isinstance(time, Real) and 0 <= time < math.inf):
                raise InputError(f"{name} must be a number of seconds, 0 or more, not {time!r}.")
        if end is not None and end <= (start or 0):
            raise InputError(f"end ({end:g} s) must come after start ({start or 0:g} s).")
        sound_file = None if audio is None else MediaFile.find(audio)
        return cls(MediaFile.find(path), sound_file, start or 0.0, end, reader or READERS[0])


class Clip:
    """What `read_clip` returns. Times are seconds from its first frame. Frames and sound are decoded on request."""

    def __init__(self, source: ClipSource) -> None:
        self.source, self.path = source, source.media.path
        picture, sound, video_note = _read_streams(source.media.path, source.reader)
        if source.audio:
            if picture is None:
                raise InputError(f"{self.path} has no picture to go with the sound of {source.audio.path}.")
            if (sound := _read_streams(source.audio.path, READERS[0])[1]) is None:
                raise InputError(f"{source.audio.path} has no sound.")
        # Which stream of each kind is used, where the file has several.
        notes = {"video": video_note, "audio": sound and sound.track.note}
        self.tracks = {kind: note for kind, note in notes.items() if note}
        self.is_still = isinstance(picture, Still)
        picture_end = picture.duration if picture else 0.0
        sound_start, sound_end = sound.span if sound else (0.0, 0.0)
        whole = picture_end if picture_end and sound_end < picture_end + CODEC_PADDING else sound_end
        if source.start and source.start >= whole:
            raise InputError(f"start is {source.start:g} s, but {self.path} lasts {whole:.2f} s.")
        end = min(source.end or whole, whole)
        self.duration = end - source.start
        self._picture = picture if self.is_still or picture_end > source.start else None
        self._sound = sound if sound_start < end and sound_end > source.start else None
        self._samples: dict[int, np.ndarray] = {}
        self.has_video, self.has_audio = self._picture is not None, self._sound is not None
        self.sound_duration = min(end, sound_end) - source.start if self._sound else 0.0
        self.sound_rate = (self._sound and self._sound.track.sample_rate) or SAMPLE_RATE  # the file's own
        self.size = self._picture.size if self._picture else (0, 0)
        # Frame i is on show at i / frame_rate. Where the file's rate varies, held frames count more than once.
        self.frame_rate = self._picture.rate if self._picture else 0.0
        shown = (min(end, picture_end) - source.start) * self.frame_rate
        self.frame_count = max(math.ceil(shown - 1e-3), 1) if self._picture else 0

    def __repr__(self) -> str:
        picture = f"{self.size[1]}x{self.size[0]}" if self.has_video else "no picture"
        return f"<Clip {self.path.name}: {self.duration:.2f} s, {picture}, {'sound' if self.has_audio else 'no sound'}>"

    def frames(self, times: Sequence[float]) -> np.ndarray:
        """The frame on show at each second: uint8 [time, height, width, 3], upright and with square pixels."""
        order = np.argsort(times)
        frames = np.empty((len(times), *self.size, 3), np.uint8)
        for index, frame in zip(order, self.iter_frames([times[i] for i in order]), strict=True):
            frames[index] = frame
        return frames

    def iter_frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        """Like `frames`, for ascending times, holding one frame at a time."""
        if self._picture is None:
            raise InputError(f"{self.path} has no picture.")
        for time in times:
            if not 0 <= time <= self.duration + 1e-6:
                raise InputError(f"{self.path} has no frame at {time:g} s: the clip lasts {self.duration:g} s.")
        self._check_unchanged()
        last = (self.frame_count - 1) / self.frame_rate if self.frame_rate else 0
        return self._picture.frames([self.source.start + min(time, last) for time in times])

    def sound(self, rate: int = SAMPLE_RATE) -> np.ndarray:
        """Float32 mono samples, by default at 16 kHz. Sample 0 is the moment of the first frame."""
        if self._sound is None:
            raise InputError(f"{self.path} has no sound.")
        if self.sound_duration > LONGEST_SOUND:
            raise too_long(self, f"sound is read up to {LONGEST_SOUND // 3600} hours at a time")
        if rate not in self._samples:
            self._check_unchanged()
            self._samples = {rate: self._sound.samples(self.source.start, self.source.end, rate)}
        return self._samples[rate].copy()

    def _check_unchanged(self) -> None:
        for file in filter(None, (self.source.media, self.source.audio)):
            if MediaFile.find(file.path).version[:3] != file.version[:3]:  # a new owner or mode is no change
                raise InputError(f"{file.path} has changed since it was read. Call read_clip again.")


def read_clip(
    path: PathLike,
    audio: PathLike | None = None,
    start: float | None = None,
    end: float | None = None,
    reader: str | None = None,
) -> Clip:
    """Open a video, a sound or a still image.

    `audio` replaces the file's own sound. `start` and `end` are seconds from the first frame. `reader="decord"` takes
    the frames from decord, as the paper's code does, in place of PyAV.
    """
    return Clip(ClipSource.find(path, audio, start, end, reader))


def too_long(clip: Clip, cause: str) -> InputError:
    return InputError(
        f"{clip.path} ({clip.duration:.0f} s) is too long: {cause}. "
        "Choose a part of it with --start and --end (start= and end= in Python, --window when recording)."
    )


def _read_streams(path: Path, reader: str) -> tuple[Picture | None, Sound | None, str]:
    """The third is the note on which video stream this is."""
    if still := read_still(path):
        return still, None, ""
    contents = list_contents(path)
    picture: Picture | None = None
    note = ""
    if contents.video and reader == "decord":
        picture = DecordFilm(path, contents.video.start)
    elif contents.video:
        picture, note = Film(path, contents.video, contents.indexed), contents.video.note
    sound = Sound(path, contents.audio, picture.origin if picture else None) if contents.audio else None
    return picture, sound, note
