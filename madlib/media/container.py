"""Opening a media file, and listing its packets without decoding them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import av
from av.container import InputContainer

from madlib.errors import InputError

# These state their true length and every frame's time, so they can be checked for truncation and searched by time.
INDEXED_FORMATS = ("mov", "matroska")
HEIF_BRANDS = ("heic", "heix", "mif1")
UNKNOWN_RIFF_SIZE = 0x7FFF0000  # a program that writes to a pipe states this much or more
CODEC_PADDING = 0.1  # seconds of silence that an encoder may add to a sound
TRUNCATION_SLACK = 0.5  # seconds by which a whole file's stated length may exceed its packets


@dataclass
class Track:
    """One stream's packets. Times are in the file's own seconds unless they are called stamps."""

    index: int
    stamps: list[int] = field(default_factory=list)
    key_stamps: list[int] = field(default_factory=list)
    start: float = float("inf")
    end: float = float("-inf")
    sample_rate: int = 0


@dataclass
class Contents:
    video: Track | None
    audio: Track | None
    indexed: bool


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Open a file so that any failure to read it, now or while decoding, is an InputError."""
    try:
        # A file object and no protocols: FFmpeg neither parses the name nor follows a playlist to other addresses.
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options={"protocol_whitelist": "none"}) as opened,
        ):
            yield opened
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (av.FFmpegError, OSError) as error:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise InputError(f"{path} is a Git LFS pointer, not the media itself. Run `git lfs pull`.") from None
        raise InputError(f"{path} is not a media file, or is truncated or damaged ({error.strerror}).") from None


def list_contents(path: Path) -> Contents:
    with open_container(path) as container:
        if container.format.name == "tty":  # FFmpeg would render a text file as a film
            raise InputError(f"{path} is text, not a media file.")
        if container.metadata.get("major_brand") in HEIF_BRANDS:  # FFmpeg would give one tile of it
            raise InputError(f"{path} is a HEIC photo, which madlib does not read. Save it as JPEG.")
        if (stated_size := _stated_size(path, container)) > (size := path.stat().st_size) * 1.01 + 1024:
            raise InputError(f"{path} is truncated: it has {size:,} of the {stated_size:,} bytes that it states.")
        tracks = _list_packets(container)
        indexed = container.format.name.split(",")[0] in INDEXED_FORMATS
        if container.duration and (indexed or container.format.name == "flac"):
            stated = container.duration / av.time_base
            found = max((track.end for track in tracks.values()), default=0) - min(
                [0, *(track.start for track in tracks.values())]
            )
            if found < stated - TRUNCATION_SLACK:
                raise InputError(f"{path} is truncated: it holds {found:.1f} s of the {stated:.1f} s that it states.")
        films = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        sound = container.streams.best("audio")
        video, audio = tracks.get(films[0].index) if films else None, tracks.get(sound.index) if sound else None
        if not video and not audio:
            raise InputError(f"{path} holds neither a picture nor sound.")
        for stream in (container.streams[track.index] for track in (video, audio) if track):
            if stream.cctx is None:
                raise InputError(f"{path} has {stream.type} in a codec that PyAV cannot decode.")
        if audio and isinstance(sound, av.AudioStream):
            audio.sample_rate = sound.cctx.sample_rate
        if audio and sound and sound.duration and sound.time_base:
            stated_end = audio.start + float(sound.duration * sound.time_base)
            audio.end = stated_end if 0 < audio.end - stated_end < CODEC_PADDING else audio.end
        return Contents(video, audio, indexed)


def _stated_size(path: Path, container: InputContainer) -> int:
    """For formats whose stated length FFmpeg cuts down to what it finds, or may have guessed; otherwise 0."""
    if container.format.name == "mp3":
        stream = container.streams.audio[0]
        return round((stream.cctx.bit_rate or 0) / 8 * (container.duration or 0) / av.time_base)
    with path.open("rb") as file:
        kind, size = file.read(4), int.from_bytes(file.read(4), "little")
    return size if kind == b"RIFF" and size < UNKNOWN_RIFF_SIZE else 0


def _list_packets(container: InputContainer) -> dict[int, Track]:
    tracks: dict[int, Track] = {}
    for packet in container.demux():
        if not packet.size:
            continue
        index, stamp, tick = packet.stream_index, packet.pts or 0, float(packet.time_base or 0)
        track = tracks.get(index) or tracks.setdefault(index, Track(index))
        if packet.is_keyframe:
            track.key_stamps.append(stamp)
        if not packet.is_discard:  # an edit list hides these, as after a cut by stream copy
            track.stamps.append(stamp)
            track.start = min(track.start, stamp * tick)
            track.end = max(track.end, (stamp + (packet.duration or 0)) * tick)
    return {index: track for index, track in tracks.items() if track.stamps}
