"""The packed forward: one unpadded pass advances every branch, each attending to its own cached prefix.

The network is a stock transformers model. Only its decoder's attention function is replaced, and only during a call.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from madlib.models.attention import PrefixCached, attend_feeds, attend_prefix, attend_silenced, attending
from madlib.models.devices import input_device
from madlib.models.shortcuts import feed_forward_in_pieces, feed_forward_on, replaced, weights_first, without_queries

SPARE_ROWS = 256  # cache rows added at a time, so that a question and its answer seldom move the prefix


@dataclass
class Prefix:
    """A branch's keys and values up to the question. Later rows are scratch: nothing has to be rewound."""

    length: int = 0
    next_position: float = 0  # not the length, or even whole, where a model's positions follow time and space
    layers: dict[int, Tensor] = field(default_factory=dict)  # [key or value, kv heads, rows, head size]

    def write(self, layer: int, start: int, key: Tensor, value: Tensor) -> Tensor:
        """Put [kv heads, n, head size] at row `start`, and return all rows up to their end."""
        heads, count, head_size = key.shape
        end, cache = start + count, self.layers.get(layer)
        if cache is None or cache.shape[2] < end:
            larger = key.new_empty(2, heads, end + SPARE_ROWS, head_size)
            if cache is not None:
                larger[:, :, :start] = cache[:, :, :start]
            cache = self.layers[layer] = larger
        cache[0, :, start:end], cache[1, :, start:end] = key, value
        return cache[:, :, :end]

    def head(self, length: int) -> "Prefix":
        """A copy of the first rows, for a branch that starts as this one does. Positions must be row numbers."""
        head = Prefix(length, length)
        for layer, cache in self.layers.items():
            head.write(layer, 0, *cache[:, :, :length])
        return head


@dataclass
class Feed:
    """Tokens for one branch, which has already been fed `offset` tokens after its prefix."""

    prefix: Prefix
    offset: int
    tokens: Sequence[int]
    attention: list[Tensor] | None = None  # if given, each layer adds the last token's attention: [heads, rows]

    def then(self, token: int) -> "Feed":
        return Feed(self.prefix, self.offset + len(self.tokens), [token], None if self.attention is None else [])


class PackedDecoder:
    def __init__(self, network: PreTrainedModel) -> None:
        self._network, self._decoder = network, network.get_decoder()
        self._head = network.get_output_embeddings()
        self._device = input_device(network)
        self._last_layer = getattr(self._decoder, "layers", [torch.nn.Identity()])[-1]
        self._for_long_passes = feed_forward_in_pieces(self._decoder)
        self._for_steps = weights_first(self._decoder, self._head)

    @torch.inference_mode()
    def prefill(self, inputs: dict[str, Any], length: int) -> Prefix:
        """Cache the first `length` tokens of a longer prompt, given as the stock network's inputs."""
        prefix = Prefix(length, length)

        def note_position(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            if (positions := kwargs.get("position_ids")) is not None:
                prefix.next_position = positions[..., length].flatten()[-1].item()

        attend = partial(attend_prefix, prefix, self._decoder.config.num_hidden_layers - 1)
        with (
            attending(self._decoder.config, attend, needs_mask=True),
            replaced({**self._for_long_passes, **without_queries(self._last_layer)}),
            self._decoder.register_forward_pre_hook(note_position, with_kwargs=True),
            suppress(PrefixCached),
        ):
            self._network(**inputs, use_cache=False)
        return prefix

    @torch.inference_mode()
    def advance(self, feeds: Sequence[Feed]) -> Tensor:
        """The float32 logits after each feed: [feed, vocab]."""
        tokens = [token for feed in feeds for token in feed.tokens]
        positions = [feed.prefix.next_position + feed.offset + i for feed in feeds for i in range(len(feed.tokens))]
        last_rows = [end - 1 for end in accumulate(len(feed.tokens) for feed in feeds)]
        input_ids, position_ids = (torch.tensor([values], device=self._device) for values in (tokens, positions))
        with (
            attending(self._decoder.config, partial(attend_feeds, feeds, {}), needs_mask=False),
            replaced({**self._for_steps, **feed_forward_on(last_rows, self._last_layer)}),
            self._head.register_forward_pre_hook(lambda head, args: args[0][:, last_rows]),
        ):
            output = self._network(
                input_ids=input_ids,
                position_ids=position_ids,
                attention_mask=torch.ones_like(input_ids),
                use_cache=False,
            )
        return output.logits[0].float()

    @torch.inference_mode()
    def silenced_pass(self, inputs: dict[str, Any], candidates: Tensor, threshold: Tensor) -> Tensor:
        """The last position's logits from a whole, uncached pass: [vocab].

        In each head of each layer but the last, a position among `candidates` (bool [rows]) attends to nothing if the
        last position pays it more attention than `threshold`.
        """
        attend = partial(attend_silenced, candidates, threshold, self._decoder.config.num_hidden_layers - 1)
        with (
            attending(self._decoder.config, attend, needs_mask=True),
            replaced(self._for_long_passes),
            self._head.register_forward_pre_hook(lambda head, args: args[0][:, -1:]),
        ):
            return self._network(**inputs, use_cache=False).logits[0, 0].float()
