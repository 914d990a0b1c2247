"""Pixels as an ordinary screen shows them: 8-bit RGB, with HDR mapped to SDR and white behind what is transparent."""

import threading

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG


class _ToneMapper(threading.local):
    """Maps HDR to SDR. It is kept from clip to clip, because its colour table takes a second to build."""

    def __init__(self) -> None:
        self.reformatter = VideoReformatter()


_tone_mapper = _ToneMapper()


def rgb_pixels(reformatter: VideoReformatter, frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
    """uint8 [height, width, 3]."""
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    layout = "rgba" if has_alpha else "rgb24"
    if frame.color_trc in HDR_TRANSFERS:
        shown = _tone_mapper.reformatter.reformat(
            frame, width, height, layout, dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709
        )
    else:
        shown = reformatter.reformat(frame, width, height, layout)
    return on_white(Image.fromarray(shown.to_ndarray())) if has_alpha else shown.to_ndarray()


def on_white(image: Image.Image) -> np.ndarray:
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image.convert("RGBA")).convert("RGB"))
