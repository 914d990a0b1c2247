"""Files and arrays to frames and audio."""

from madlib.media.audio import SAMPLE_RATE
from madlib.media.clip import Clip, too_long
from madlib.media.files import ClipSource, FileClip, PathLike, read_clip

__all__ = ["SAMPLE_RATE", "Clip", "ClipSource", "FileClip", "PathLike", "read_clip", "too_long"]
