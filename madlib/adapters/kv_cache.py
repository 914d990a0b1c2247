"""The KV cache of a prompt up to its question. Every question about the clip, and every answer, continues from it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakSet

from torch import Tensor
from transformers import PreTrainedConfig

SPARE_ROWS = 256  # added at a time, so that a question and its answer seldom make the cache move


@dataclass(eq=False)
class Continuation:
    """Tokens after the prefill, each with the row that holds its keys and values."""

    tokens: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)

    def rewind_to(self, tokens: list[int]) -> None:
        """Keep what these tokens begin with, but for their last: it must run, to give logits."""
        kept = min(len(self.tokens), len(tokens) - 1)
        while self.tokens[:kept] != tokens[:kept]:
            kept -= 1
        del self.tokens[kept:], self.rows[kept:]


@dataclass(eq=False)
class KVCache:
    """The first `length` rows are the prefill's. The rows after them are a tree, whose paths are continuations.

    Continuations that begin alike share their rows. Attention reads one tensor for all of them, with a mask, so the
    long prefill is never copied. A row is free again once no continuation has it.
    """

    length: int = 0
    next_position: float = 0  # differs from the length where rotary positions follow time and space
    layers: dict[int, Tensor] = field(default_factory=dict)  # [key or value, 1, kv heads, rows, head size]
    continuations: WeakSet[Continuation] = field(default_factory=WeakSet)
    _children: dict[tuple[int, int], int] = field(default_factory=dict)  # a shared row, by its parent's and its token
    _origins: dict[int, tuple[int, int]] = field(default_factory=dict)  # the reverse

    def fill(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Keep the first `length` rows of [1, kv heads, rows, head size]."""
        _, heads, _, head_size = key.shape
        cache = self.layers[layer] = key.new_zeros(2, 1, heads, self.length + SPARE_ROWS, head_size)
        cache[0, :, :, : self.length] = key[:, :, : self.length]
        cache[1, :, :, : self.length] = value[:, :, : self.length]

    def write(self, layer: int, rows: Tensor, end: int, keys_and_values: Tensor) -> None:
        """Put them at these rows, which are all before `end`."""
        cache = self.layers.get(layer)
        if cache is None or cache.shape[3] < end:
            *outer, _, head_size = keys_and_values.shape
            larger = keys_and_values.new_zeros(*outer, end + SPARE_ROWS, head_size)  # a mask would not hide a NaN
            if cache is not None:
                larger[:, :, :, : cache.shape[3]] = cache
            cache = self.layers[layer] = larger
        cache.index_copy_(3, rows, keys_and_values)

    def rows_in_use(self) -> set[int]:
        return set().union(*(continuation.rows for continuation in self.continuations))

    def free_rows(self, in_use: set[int]) -> Iterator[int]:
        return (row for row in count(self.length) if row not in in_use)

    def shared_row(self, parent: int, token: int) -> int | None:
        """Where this token was last put after that row. It is still there if the row is in use."""
        return self._children.get((parent, token))

    def claim(self, row: int, parent: int, token: int, is_shared: bool) -> None:
        if (earlier := self._origins.pop(row, None)) and self._children.get(earlier) == row:
            del self._children[earlier]
        if is_shared:
            self._children[parent, token] = row
            self._origins[row] = parent, token

    def truncated(self, length: int) -> "KVCache":
        """A copy of the first rows, for a prompt that starts as this one does. Positions must be row numbers."""
        copy = KVCache(length, length)
        for layer, cache in self.layers.items():
            copy.fill(layer, *cache)
        return copy


def key_lenders(config: PreTrainedConfig) -> dict[int, int]:
    """For each layer that makes no keys and values, as Gemma's last do, the layer whose it reads."""
    count = config.num_hidden_layers
    first_borrower = count - getattr(config, "num_kv_shared_layers", 0)
    if first_borrower == count:
        return {}
    latest_of_type = {config.layer_types[layer]: layer for layer in range(first_borrower)}
    return {layer: latest_of_type[config.layer_types[layer]] for layer in range(first_borrower, count)}
