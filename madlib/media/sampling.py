"""Fewer frames, and smaller ones."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from PIL import Image

T = TypeVar("T")


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most `most` of the items, evenly spaced from the first to the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(most, len(items)))]


def shrunk(frame: np.ndarray, max_pixels: int | None) -> np.ndarray:
    """The frame with its shape kept, and no more than `max_pixels`."""
    height, width = frame.shape[:2]
    if max_pixels is None or height * width <= max_pixels:
        return frame
    scale = math.sqrt(max_pixels / (height * width))
    return np.asarray(Image.fromarray(frame).resize((max(int(width * scale), 1), max(int(height * scale), 1))))
