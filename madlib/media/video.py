"""A video stream as upright RGB frames with square pixels."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from madlib.common.errors import InputError
from madlib.media.container import Track, open_container
from madlib.media.pixels import rgb_pixels

VARIABLE_RATE_LIMITS = (10.0, 120.0)
MOST_PIXELS = 8192 * 8192  # twice 8K
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own pass over the transparency of WebM


class PyAVVideo:
    """A video stream, decoded by PyAV. Only frames that a player would show are counted."""

    def __init__(self, path: Path, track: Track, indexed: bool) -> None:
        self._path, self._stream_index = path, track.index
        with open_container(path) as container:
            stream = container.streams[track.index]
            assert isinstance(stream, av.VideoStream)
            assert stream.time_base
            _check_size(path, stream.cctx.height, stream.cctx.width)
            decoded = _decode(container, stream)
            if (first := next(decoded, None)) is None:
                raise InputError(f"{path} has a video stream, but no frame of it can be decoded.")
            self._read_geometry(stream, first)
            _check_size(path, *self.size)
            stated_rate = float(stream.average_rate or stream.guessed_rate or 25)
            tick = float(stream.time_base)
            # Video copied out of AVI has its B-frames' times in the order of decoding, so they find the wrong frame.
            self._indexed = indexed and not (stream.cctx.has_b_frames and track.stamps == sorted(track.stamps))
            if self._indexed:
                self._stamps = sorted(stamp for stamp in track.stamps if stamp >= (first.pts or 0))
            else:  # only decoding tells which packets give a frame, and a raw stream has no times at all
                stamps = [first.pts, *(frame.pts for frame in decoded)]
                self._stamps = sorted(round(i / stated_rate / tick) if s is None else s for i, s in enumerate(stamps))
        self._key_stamps = sorted(track.key_stamps)
        self.origin = self._stamps[0] * tick
        self._times = (np.array(self._stamps) - self._stamps[0]) * tick
        self._read_rate(stated_rate, track.end - self.origin)

    def _read_geometry(self, stream: av.VideoStream, frame: av.VideoFrame) -> None:
        self._stored_size = (frame.height, round(frame.width * (stream.sample_aspect_ratio or 1)))
        side_data = frame.side_data.get("DISPLAYMATRIX")
        matrix = np.eye(3) if side_data is None else np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
        (a, b), (c, d) = matrix[:2, :2].tolist()  # shown x = ax + cy and y = bx + dy
        self._transposed = abs(b) > abs(a)
        self._flipped_axes = tuple(axis for axis, sign in enumerate((b, c) if self._transposed else (d, a)) if sign < 0)
        self.size = self._stored_size[::-1] if self._transposed else self._stored_size

    def _read_rate(self, stated_rate: float, stated_end: float) -> None:
        count = len(self._times)
        last = float(self._times[-1])
        for rate in (stated_rate, (count - 1) / last if last else stated_rate):
            if np.abs(self._times * rate - np.arange(count)).max() < 0.5:
                self.rate = rate
                self.duration = count / rate
                self._times = np.arange(count) / rate  # without the container's rounding
                return
        # A varying rate is sampled as a steady video at its fastest rate would be, with held frames repeated.
        gaps = np.diff(np.unique(self._times))
        self.rate = float(np.clip(1 / gaps.min(initial=np.inf), *VARIABLE_RATE_LIMITS))
        self.duration = max(stated_end, last + 1 / self.rate)

    def frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        indices = np.searchsorted(self._times, np.asarray(times) + 1e-6, side="right") - 1
        height, width = self._stored_size
        reformatter = VideoReformatter()
        with open_container(self._path) as container:
            stream = container.streams[self._stream_index]
            assert isinstance(stream, av.VideoStream)
            stream.cctx.thread_type = "AUTO"
            find = self._seek_frames if self._indexed else self._count_frames
            for frame in find(container, stream, indices.tolist()):
                pixels = rgb_pixels(reformatter, frame, width, height)
                upright = np.flip(pixels.swapaxes(0, 1) if self._transposed else pixels, self._flipped_axes)
                yield np.ascontiguousarray(upright)

    def _seek_frames(
        self, container: InputContainer, stream: av.VideoStream, indices: list[int]
    ) -> Iterator[av.VideoFrame]:
        decoded = _decode(container, stream)
        frame = None
        reached = self._stamps[0]
        for index in indices:
            stamp = self._stamps[index]
            key_index = bisect_right(self._key_stamps, stamp) - 1
            if key_index > 0 and self._key_stamps[key_index] > reached:
                decoded, frame = self._decode_from(container, stream, key_index, stamp)
            while frame is None or (frame.pts or 0) < stamp:
                frame = next(decoded, None) or self._fail(index)
            reached = frame.pts or 0
            yield frame

    def _decode_from(
        self, container: InputContainer, stream: av.VideoStream, key_index: int, stamp: int
    ) -> tuple[Iterator[av.VideoFrame], av.VideoFrame | None]:
        """The frames from a key frame on, and the first of them. A seek that lands past `stamp` goes further back."""
        for key_stamp in self._key_stamps[key_index::-1]:
            container.seek(key_stamp, stream=stream)
            decoded = _decode(container, stream)
            if (frame := next(decoded, None)) and (frame.pts or 0) <= stamp:
                break
        return decoded, frame

    def _count_frames(
        self, container: InputContainer, stream: av.VideoStream, indices: list[int]
    ) -> Iterator[av.VideoFrame]:
        decoded = _decode(container, stream)
        reached = -1
        for index in indices:
            if index > reached:
                frame = next(islice(decoded, index - reached - 1, None), None) or self._fail(index)
                reached = index
            yield frame

    def _fail(self, index: int) -> av.VideoFrame:
        raise InputError(f"{self._path} is damaged: the frame at {self._times[index]:.2f} s cannot be decoded.")


def _decode(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or stream.cctx.name not in ALPHA_DECODERS:
        return container.decode(stream)
    decoder = av.CodecContext.create(ALPHA_DECODERS[stream.cctx.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    return (frame for packet in container.demux(stream) for frame in decoder.decode(packet))


def _check_size(path: Path, height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise InputError(f"{path} is {width}x{height}; a video may have up to {MOST_PIXELS / 1e6:.0f} megapixels.")
