"""Writing frames and audio as an mp4 or a wav."""

import io
import wave
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import av
import numpy as np

from madlib.media.audio import SAMPLE_RATE


class Codecs(NamedTuple):
    video: str
    pixel_format: str
    video_options: dict[str, str]
    audio: str


# Plays in any browser, but what it decodes to depends on the encoder's build.
PLAYABLE = Codecs("libx264", "yuv420p", {"crf": "20", "preset": "veryfast", "mbtree": "0"}, "aac")
# RGB, because the conversion to YUV is lossy too.
LOSSLESS = Codecs("libx264rgb", "rgb24", {"qp": "0", "preset": "ultrafast"}, "flac")


def write_video(
    file: BinaryIO,
    frames: Iterable[np.ndarray] | None,
    rate: int,
    samples: np.ndarray | None,
    codecs: Codecs = PLAYABLE,
) -> None:
    """Frames are uint8 [height, width, 3]; the samples are mono at 16 kHz."""
    with av.open(file, "w", format="mp4") as container:
        options = codecs.video_options | {"threads": "1"}  # the bytes depend on the number of threads
        video = None if frames is None else container.add_stream(codecs.video, rate, options)
        audio = None if samples is None else container.add_stream(codecs.audio, SAMPLE_RATE, {"b": "64k"})
        if isinstance(audio, av.AudioStream):
            audio.cctx.layout = "mono"
        if isinstance(video, av.VideoStream) and frames is not None:
            video.cctx.pix_fmt = codecs.pixel_format
            for index, pixels in enumerate(frames):
                if not index:
                    video.cctx.height, video.cctx.width = pixels.shape[:2]
                container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(video.encode())
        if isinstance(audio, av.AudioStream) and samples is not None:
            block = av.AudioFrame.from_ndarray(_as_16_bits(samples)[None], "s16", "mono")
            block.rate = SAMPLE_RATE
            block.pts = 0
            container.mux([*audio.encode(block), *audio.encode()])


def wav_bytes(audio: np.ndarray) -> bytes:
    """Mono at 16 kHz, as 16 bits."""
    with wave.open(contents := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(_as_16_bits(audio).tobytes())
    return contents.getvalue()


def _as_16_bits(audio: np.ndarray) -> np.ndarray:
    return (audio * 2**15).round().clip(-(2**15), 2**15 - 1).astype("<i2")
