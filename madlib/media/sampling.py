"""Thinning a run of frames."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most `most` of the items, evenly spaced from the first to the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(most, len(items)))]
