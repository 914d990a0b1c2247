"""A clip that is read from files."""

import math
import os
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from madlib.common.errors import InputError
from madlib.common.paths import user_path
from madlib.media.audio import PyAVAudio
from madlib.media.clip import Clip, Video
from madlib.media.container import list_contents
from madlib.media.decord_video import DecordVideo
from madlib.media.still import read_still
from madlib.media.video import PyAVVideo

READERS = ("pyav", "decord")

PathLike = str | os.PathLike[str]


def check_reader(reader: object) -> None:
    if reader not in READERS:
        raise InputError(f"Unknown reader {reader!r}. Choose from {', '.join(READERS)}.")


@dataclass(frozen=True)
class MediaFile:
    """A file as it is now: the same name with new contents is another MediaFile."""

    path: Path
    version: tuple[int, ...]

    @classmethod
    def find(cls, name: PathLike) -> "MediaFile":
        if not isinstance(name, str | os.PathLike):
            raise InputError(f"Expected the path of a media file, not a {type(name).__name__}.")
        path = user_path(name).absolute()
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
        check_reader(READERS[0] if reader is None else reader)
        for name, time in (("start", start), ("end", end)):
            if time is not None and not (isinstance(time, Real) and 0 <= time < math.inf):
                raise InputError(f"{name} must be a number of seconds, 0 or more, not {time!r}.")
        if end is not None and end <= (start or 0):
            raise InputError(f"end ({end:g} s) must come after start ({start or 0:g} s).")
        audio_file = None if audio is None else MediaFile.find(audio)
        return cls(MediaFile.find(path), audio_file, start or 0.0, end, reader or READERS[0])


class FileClip(Clip):
    def __init__(self, source: ClipSource) -> None:
        self.source, self.path = source, source.media.path
        video, audio, video_note = _open_streams(self.path, source.reader)
        if source.audio:
            if video is None:
                raise InputError(f"{self.path} has no video to go with the audio of {source.audio.path}.")
            _, audio, _ = _open_streams(source.audio.path, READERS[0])
            if audio is None:
                raise InputError(f"{source.audio.path} has no audio.")
        super().__init__(str(self.path), source, video, audio, source.start, source.end)
        notes = {"video": video_note, "audio": audio and audio.track.note}
        self.tracks = {stream: note for stream, note in notes.items() if note}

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
    """Open a video, an audio file or a still image. Frames and audio are decoded on request.

    - `audio`: a file that replaces the video's own audio.
    - `start`, `end`: the part to use, in seconds from the first frame.
    - `reader`: `"decord"` takes the frames from decord, as the paper's code does, in place of PyAV.
    """
    return FileClip(ClipSource.find(path, audio, start, end, reader))


def _open_streams(path: Path, reader: str) -> tuple[Video | None, PyAVAudio | None, str]:
    """The video, the audio, and a note on which video track this is."""
    if still := read_still(path):
        return still, None, ""
    contents = list_contents(path)
    video: Video | None = None
    note = ""
    if contents.video and reader == "decord":
        video = DecordVideo(path, contents.video.start)
    elif contents.video:
        video = PyAVVideo(path, contents.video, contents.indexed)
        note = contents.video.note
    audio = PyAVAudio(path, contents.audio, video.origin if video else None) if contents.audio else None
    return video, audio, note
