"""The audio of a file, as mono samples."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import av
import numpy as np
import soxr

from madlib.common.errors import InputError
from madlib.media.container import Track, open_container

SAMPLE_RATE = 16_000
PREROLL = 1.0  # seconds decoded before a window, because a codec's frames depend on earlier ones
LONGEST_JITTER = 0.05  # seconds; a larger jump in the timestamps is a real gap
PHASE_SECONDS = 0.5  # for which the channels' polarity is judged at a time
CANCELLED = 0.05  # if averaging the channels leaves less than this share of their power, they are in antiphase
# Bare frames of audio, between which one file's tags and the next one's header may stand.
TAGGED_FORMATS = ("mp3", "aac")
TAG = re.compile(rb"ID3|TAG|LYRICS|Xing|Info")

Block = tuple[int, float, np.ndarray]  # a sample rate, a time from the clip's first moment, and samples


@dataclass
class PyAVAudio:
    path: Path
    track: Track
    origin: float | None  # the video's first frame on the file's clock; None for a file of audio alone

    @property
    def rate(self) -> int:
        return self.track.sample_rate or SAMPLE_RATE

    @cached_property
    def span(self) -> tuple[float, float]:
        """When it starts and ends, in seconds from the clip's first moment."""
        if not self.track.is_timed:
            return 0.0, sum(frame.samples / frame.rate for _, frame in self._frames(0, None))
        zero = self.track.start if self.origin is None else self.origin
        return self.track.start - zero, self.track.end - zero

    def samples(self, start: float, end: float | None, wanted_rate: int) -> np.ndarray:
        """The audio from `start` to `end`, or to its own end if that comes first. A late start or a gap is silence."""
        pieces: list[np.ndarray] = []
        for rate, blocks in groupby(_mono(self._decode(start, end)), key=lambda block: block[0]):
            written = round(sum(map(len, pieces)) * rate / wanted_rate)
            parts = [np.zeros(0, np.float32)]
            for _, time, block in blocks:
                gap = round((time - start) * rate) - written
                if written and gap < LONGEST_JITTER * rate:  # only what precedes the start is ever dropped
                    gap = 0
                parts.append(np.concatenate([np.zeros(gap, np.float32), block]) if gap > 0 else block[-gap:])
                written += len(parts[-1])
            pieces.append(resample(np.concatenate(parts), rate, wanted_rate))
        audio = np.concatenate([np.zeros(0, np.float32), *pieces])
        return audio if end is None else audio[: round((end - start) * wanted_rate)]

    def _decode(self, start: float, end: float | None) -> Iterator[Block]:
        """Blocks of [channel, sample]."""
        # The models' own pipelines take a video's audio through 16 bits and an audio file's as floats.
        sample_format, full_scale = ("fltp", 1) if self.origin is None else ("s16p", 2**15)
        layout = None
        for time, frame in self._frames(start - PREROLL, end and end + PREROLL):
            if layout != (layout := (frame.format.name, frame.layout.name, frame.rate)):
                converter = av.AudioResampler(sample_format)
            for converted in converter.resample(frame):
                yield frame.rate, time, converted.to_ndarray().astype(np.float32) / full_scale

    def _frames(self, start: float, end: float | None) -> Iterator[tuple[float, av.AudioFrame]]:
        """The decoded frames, each with its time from the clip's start."""
        zero = self.origin
        time = 0.0
        is_timed = self.track.is_timed
        with open_container(self.path) as container:
            stream = container.streams[self.track.index]
            assert isinstance(stream, av.AudioStream)
            packets = (
                packet
                for packet in container.demux(stream)
                if not (is_timed and zero is not None and packet.pts and packet.pts * packet.time_base - zero < start)
            )
            if container.format.name in TAGGED_FORMATS:
                frames = _between_tags(self.path, packets)
            else:
                frames = (frame for packet in packets for frame in packet.decode())
            for frame in frames:
                if is_timed and frame.time is not None:
                    zero = frame.time if zero is None else zero
                    time = frame.time - zero
                if end is not None and time > end:
                    return
                if is_timed or time >= start:
                    yield time, frame
                time += frame.samples / frame.rate


def _between_tags(path: Path, packets: Iterator[av.Packet]) -> Iterator[av.AudioFrame]:
    """Decode mp3 or bare AAC. Junk at either end and tags are skipped; any other damage is refused."""
    has_begun = is_broken = is_tagged = False
    for packet in packets:
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames = []
            is_broken = True
        if not frames:
            is_tagged = is_tagged or TAG.search(bytes(packet)) is not None
            continue
        if has_begun and is_broken and not is_tagged:
            raise InputError(f"{path} is damaged: its audio just before {frames[0].time:.1f} s cannot be decoded.")
        has_begun, is_broken, is_tagged = True, False, False
        yield from frames


def _mono(blocks: Iterator[Block]) -> Iterator[Block]:
    """The mean of the channels. Where that would cancel what a listener hears, the opposed ones are first inverted."""
    for _, run in groupby(blocks, key=lambda block: (len(block[2]), block[1] // PHASE_SECONDS)):
        together = list(run)
        channels = np.hstack([samples for _, _, samples in together])
        products = channels @ channels.T
        signs = np.where(products[products.diagonal().argmax()] < 0, np.float32(-1), np.float32(1))
        signs = signs * signs[0] if products.sum() < CANCELLED * signs @ products @ signs else np.abs(signs)
        for rate, time, samples in together:
            yield rate, time, (signs[:, None] * samples).mean(axis=0)


def resample(samples: np.ndarray, rate: int, wanted_rate: int) -> np.ndarray:
    if rate == wanted_rate or not len(samples):
        return samples
    resampled = soxr.resample(samples, rate, wanted_rate, quality="HQ")
    length = math.ceil(len(samples) * wanted_rate / rate)  # librosa's rounding, which the models' pipelines use
    return np.pad(resampled, (0, max(length - len(resampled), 0)))[:length]
