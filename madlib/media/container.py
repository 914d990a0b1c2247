"""Opening a media file, and listing its packets without decoding them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from madlib.common.errors import InputError

# These state their true length and every frame's time, so they can be checked for truncation and searched by time.
INDEXED_FORMATS = ("mov", "matroska")
UNKNOWN_RIFF_SIZE = 0x7FFF0000  # a program that writes to a pipe states this much or more
CODEC_PADDING = 0.1  # seconds of silence that an encoder may add to audio
TRUNCATION_SLACK = 0.5  # seconds by which a whole file's stated length may exceed its packets
LONGEST_STEP_BACK, LONGEST_LEAP = 0.5, 10.0  # seconds; after a larger one, the timestamps are another recording's


@dataclass
class Track:
    """One stream's packets. Times are in the file's own seconds unless they are called stamps."""

    index: int
    stamps: list[int] = field(default_factory=list)  # in the file's order
    key_stamps: list[int] = field(default_factory=list)
    start: float = float("inf")
    end: float = float("-inf")
    sample_rate: int = 0
    first_byte: int = 0  # where its first packet begins
    last_byte: int = 0  # and its last
    step_back: float = 0.0  # the largest, from one packet to the next
    leap: float = 0.0  # likewise, forwards
    is_timed: bool = True  # False where the timestamps do not tell when its audio is played
    note: str = ""  # which one it is, if the file has others of its kind


@dataclass
class Contents:
    video: Track | None
    audio: Track | None
    indexed: bool


@contextmanager
def open_container(path: Path, first_byte: int = 0) -> Iterator[InputContainer]:
    """Open a file so that any failure to read it, now or while decoding, is an InputError."""
    try:
        # A file object and no protocols: FFmpeg neither parses the name nor follows a playlist to other addresses.
        options = {"protocol_whitelist": "none", "skip_initial_bytes": str(first_byte)}
        with path.open("rb") as file, av.open(file, "r", container_options=options) as opened:
            yield opened
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except av.error.PatchWelcomeError:
        raise InputError(f"{path} changes its format part way, or has one that FFmpeg cannot read.") from None
    except (av.FFmpegError, OSError) as error:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise InputError(f"{path} is a Git LFS pointer, not the media itself. Run `git lfs pull`.") from None
        raise InputError(f"{path} is not a media file, or is truncated or damaged ({error.strerror}).") from None


def list_contents(path: Path) -> Contents:
    with open_container(path) as container:
        if container.format.name == "tty":  # FFmpeg would render a text file as a video
            raise InputError(f"{path} is text, not a media file.")
        tracks = _list_packets(container)
        indexed = container.format.name.split(",")[0] in INDEXED_FORMATS
        _check_not_truncated(path, container, tracks, indexed)
        videos = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
        video, audio = (_played(path, streams, tracks) for streams in (videos, container.streams.audio))
        if not (played := [track for track in (video, audio) if track]):
            raise InputError(f"{path} holds neither video nor audio.")
        if _goes_on_in_other_streams(path, container, tracks, played):
            raise InputError(f"{path} is several recordings joined end to end, in different streams. Split it.")
        if (is_joined := _clock_jumps(container, played)) and video:
            raise InputError(
                f"{path} is several recordings joined end to end, and its timestamps start again. "
                "Give it one clock, as with `ffmpeg -i joined.ts -c copy whole.mp4`."
            )
        if audio and isinstance(stream := container.streams[audio.index], av.AudioStream):
            audio.sample_rate = stream.cctx.sample_rate
            # Bare AAC has no timestamps. FFmpeg makes them up from its first sample rate, which may change.
            audio.is_timed = not is_joined and container.format.name != "aac"
            if stream.duration and stream.time_base:
                stated_end = audio.start + float(stream.duration * stream.time_base)
                audio.end = stated_end if 0 < audio.end - stated_end < CODEC_PADDING else audio.end
        return Contents(video, audio, indexed)


def _played(path: Path, streams: Sequence[Stream], tracks: dict[int, Track]) -> Track | None:
    """The stream that a player would take: the first decodable one, preferring those marked as the default."""
    if not (filled := [stream for stream in streams if stream.index in tracks]):
        return None
    stream = min(filled, key=lambda each: (each.cctx is None, not each.disposition & Disposition.default))
    if stream.cctx is None:
        raise InputError(f"{path} has {stream.type} in a codec that PyAV cannot decode.")
    track = tracks[stream.index]
    if len(filled) > 1:
        tags = [tag for name in ("language", "title") if (tag := stream.metadata.get(name, "und")) != "und"]
        place = f"{stream.type} track {filled.index(stream) + 1} of {len(filled)}"
        track.note = f"only {place} ({', '.join(tags)[:80]})" if tags else f"only {place}"
    return track


def _clock_jumps(container: InputContainer, played: list[Track]) -> bool:
    if any(track.step_back > LONGEST_STEP_BACK for track in played):
        return True
    # Elsewhere a long gap is meant, as in a screen recording where nothing moves.
    may_leap = container.format.flags & av.format.Flags.ts_discont.value
    return bool(may_leap) and all(track.leap > LONGEST_LEAP for track in played)


def _goes_on_in_other_streams(
    path: Path, container: InputContainer, tracks: dict[int, Track], played: list[Track]
) -> bool:
    """Whether an MPEG-TS file continues in new streams. FFmpeg finds those only if the rest is opened anew."""
    if container.format.name != "mpegts":
        return False
    last_byte = max(track.last_byte for track in played)
    earlier = {container.streams[track.index].id for track in tracks.values() if track.first_byte <= last_byte}
    with suppress(InputError), open_container(path, last_byte) as rest:
        later = (rest.streams[index] for index in _list_packets(rest))
        return any(stream.type in ("video", "audio") and stream.id not in earlier for stream in later)
    return False


def _check_not_truncated(path: Path, container: InputContainer, tracks: dict[int, Track], indexed: bool) -> None:
    if (stated_size := _stated_size(path, container)) > (size := path.stat().st_size) * 1.01 + 1024:
        raise InputError(f"{path} is truncated: it has {size:,} of the {stated_size:,} bytes that it states.")
    if container.duration and (indexed or container.format.name == "flac"):
        stated = container.duration / av.time_base
        start = min([0, *(track.start for track in tracks.values())])
        found = max((track.end for track in tracks.values()), default=0) - start
        if found < stated - TRUNCATION_SLACK:
            raise InputError(f"{path} is truncated: it holds {found:.1f} s of the {stated:.1f} s that it states.")


def _stated_size(path: Path, container: InputContainer) -> int:
    """The size in bytes that an mp3 or RIFF header states, which FFmpeg does not check. Otherwise 0."""
    if container.format.name == "mp3":
        stream = container.streams.audio[0]
        return round((stream.cctx.bit_rate or 0) / 8 * (container.duration or 0) / av.time_base)
    with path.open("rb") as file:
        kind = file.read(4)
        size = int.from_bytes(file.read(4), "little")
    return size if kind == b"RIFF" and size < UNKNOWN_RIFF_SIZE else 0


def _list_packets(container: InputContainer) -> dict[int, Track]:
    tracks: dict[int, Track] = {}
    latest: dict[int, float] = {}  # decoding times, which B-frames leave in order
    for packet in container.demux():
        if not packet.size:
            continue
        index = packet.stream_index
        stamp = packet.pts or 0
        tick = float(packet.time_base or 0)
        track = tracks.get(index) or tracks.setdefault(index, Track(index, first_byte=packet.pos or 0))
        track.last_byte = packet.pos or track.last_byte
        if packet.is_keyframe:
            track.key_stamps.append(stamp)
        if not packet.is_discard:  # an edit list hides these, as after a cut by stream copy
            track.stamps.append(stamp)
            track.start = min(track.start, stamp * tick)
            track.end = max(track.end, (stamp + (packet.duration or 0)) * tick)
            if packet.dts is not None:
                time = packet.dts * tick
                step = time - latest.get(index, time)
                latest[index] = time
                track.step_back, track.leap = max(track.step_back, -step), max(track.leap, step)
    return {index: track for index, track in tracks.items() if track.stamps}
