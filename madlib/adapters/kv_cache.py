"""The KV cache of a prompt up to its question. Every question about the clip continues from it."""

import weakref
from dataclasses import dataclass, field

from torch import Tensor

SPARE_ROWS = 256  # added at a time, so that a question and its answer seldom make the cache move


@dataclass(eq=False)
class Continuation:
    """One question and its answer in a KVCache."""

    length: int = 0  # how many of its tokens have their keys and values
    set_aside: dict[int, Tensor] = field(default_factory=dict)  # by layer, while another continuation has the rows


@dataclass(eq=False)
class KVCache:
    """The first `length` rows are the prefill's. Continuations take turns in the rows after them.

    So attention reads one contiguous tensor, and the long prefill is never copied.
    """

    length: int = 0
    next_position: float = 0  # differs from the length where rotary positions follow time and space
    layers: dict[int, Tensor] = field(default_factory=dict)  # [key or value, kv heads, rows, head size]
    _holders: dict[int, tuple[weakref.ref[Continuation], int]] = field(default_factory=dict)  # with its last row

    def write(self, layer: int, start: int, key: Tensor, value: Tensor) -> Tensor:
        """Put [kv heads, n, head size] at row `start`, and return all rows up to their end."""
        heads, count, head_size = key.shape
        end = start + count
        cache = self.layers.get(layer)
        if cache is None or cache.shape[2] < end:
            larger = key.new_empty(2, heads, end + SPARE_ROWS, head_size)
            if cache is not None:
                larger[:, :, :start] = cache[:, :, :start]
            cache = self.layers[layer] = larger
        cache[0, :, start:end] = key
        cache[1, :, start:end] = value
        return cache[:, :, :end]

    def extend(self, layer: int, continuation: Continuation, key: Tensor, value: Tensor) -> Tensor:
        """Add a continuation's new keys and values, and return all that its tokens attend to."""
        if layer in self._holders:
            reference, end = self._holders[layer]
            holder = reference()
            if holder and holder is not continuation:
                holder.set_aside[layer] = self.layers[layer][:, :, self.length : end].clone()
        if layer in continuation.set_aside:
            self.write(layer, self.length, *continuation.set_aside.pop(layer))
        rows = self.write(layer, self.length + continuation.length, key, value)
        self._holders[layer] = weakref.ref(continuation), rows.shape[2]
        return rows

    def forked(self, continuation: Continuation) -> Continuation:
        """A second continuation with the same keys and values, which then goes its own way."""
        own = slice(self.length, self.length + continuation.length)
        held = {layer: self.layers[layer][:, :, own].clone() for layer in self.layers.keys() - continuation.set_aside}
        return Continuation(continuation.length, held | continuation.set_aside)

    def truncated(self, length: int) -> "KVCache":
        """A copy of the first rows, for a prompt that starts as this one does. Positions must be row numbers."""
        copy = KVCache(length, length)
        for layer, cache in self.layers.items():
            copy.write(layer, 0, *cache[:, :, :length])
        return copy
