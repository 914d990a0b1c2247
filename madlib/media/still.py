"""A still image, upright and in RGB."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps, UnidentifiedImageError

from madlib.common.errors import InputError, first_line
from madlib.media.pixels import HDR_TRANSFERS, on_white, rgb_pixels

STILL_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")


class Still:
    origin, duration, rate = 0.0, 0.0, 0.0

    def __init__(self, image: Image.Image) -> None:
        upright = ImageOps.exif_transpose(image)
        self._pixels = on_white(_in_8_bits(upright))
        if (colours := image.info.get("nclx_profile", {})).get("transfer_characteristics") in HDR_TRANSFERS:
            frame = av.VideoFrame.from_ndarray(self._pixels, "rgb24")
            frame.color_trc, frame.color_primaries = colours["transfer_characteristics"], colours["color_primaries"]
            self._pixels = rgb_pixels(VideoReformatter(), frame, frame.width, frame.height)
        self.size = (upright.height, upright.width)

    def frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        return (self._pixels for _ in times)


def read_still(path: Path) -> Still | None:
    """The file as a still image, or None if it is something else."""
    try:
        if (image := _open(path)) is None:
            return None
        with image:
            # A phone's photo may hold extra views; they are not a video.
            moves = getattr(image, "is_animated", False) and image.format not in ("MPO", "HEIF")
            if moves and image.format in ("WEBP", "TIFF"):
                raise ValueError(f"it is a {image.format} of several images. Save it as a video, or one as an image")
            return None if moves else Still(image)
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}.") from None


def _open(path: Path) -> Image.Image | None:
    try:
        return Image.open(path, formats=STILL_FORMATS)
    except UnidentifiedImageError:
        with path.open("rb") as file:
            if file.read(12)[8:] not in HEIF_BRANDS:
                return None
    from pillow_heif import HeifImageFile  # by itself, for registering it would change the user's own Pillow

    image = HeifImageFile(path)
    Image._decompression_bomb_check(image.size)
    return image


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Convert to 8 bits. Pillow would clip 16-bit grey to white, and round floating-point grey to black."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("F", "I"):
        values = np.asarray(image)
        if image.mode == "I" or not ((values >= 0) & (values <= 1)).all():
            raise ValueError("its 32-bit values do not run from 0.0 to 1.0, so white is unknown. Save it with 8 bits")
        return Image.fromarray((255 * values).round().astype(np.uint8))
    return image
