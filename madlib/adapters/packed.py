"""The prefill and the packed forward, in which one unpadded pass advances every branch.

The network is a stock transformers model. Only its decoder's attention function is replaced, and only during a call.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from madlib.adapters.attention import PrefillDone, after_hook, attend_packed, attend_prefill, attend_uncached, attending
from madlib.adapters.branch import Branch
from madlib.adapters.devices import input_device
from madlib.adapters.kv_cache import KVCache
from madlib.adapters.shortcuts import feed_forward_in_pieces, feed_forward_on, replaced, weights_first, without_queries


class PackedDecoder:
    def __init__(self, network: PreTrainedModel) -> None:
        self._network = network
        self._decoder = network.get_decoder()
        self._head = network.get_output_embeddings()
        self._device = input_device(network)
        self._last_layer = getattr(self._decoder, "layers", [torch.nn.Identity()])[-1]
        self._for_long_passes = feed_forward_in_pieces(self._decoder)
        self._for_steps = weights_first(self._decoder, self._head)

    @torch.no_grad()
    def prefill(self, inputs: dict[str, Any], length: int) -> KVCache:
        """The KV cache of the first `length` tokens of a longer prompt, which is given as the network's inputs."""
        cache = KVCache(length, length)

        def note_position(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            if (positions := kwargs.get("position_ids")) is not None:
                cache.next_position = positions[..., length].flatten()[-1].item()

        attend = partial(attend_prefill, cache, self._decoder.config.num_hidden_layers - 1)
        with (
            attending(self._decoder.config, attend, needs_mask=True),
            replaced({**self._for_long_passes, **without_queries(self._last_layer)}),
            self._decoder.register_forward_pre_hook(note_position, with_kwargs=True),
            suppress(PrefillDone),
        ):
            self._network(**inputs, use_cache=False)
        return cache

    @torch.no_grad()
    def forward(self, branches: Sequence[Branch], answer: Sequence[int] = ()) -> Tensor:
        """Each branch's float32 logits for the token after `answer`: [branch, vocab]."""
        tokens: list[int] = []
        positions: list[float] = []
        counts = []
        for branch in branches:
            new = branch.rewind_to(answer)
            first = branch.prompt.kv_cache.next_position + branch.continuation.length
            tokens += new
            positions += [first + offset for offset in range(len(new))]
            counts.append(len(new))
        last_rows = [end - 1 for end in accumulate(counts)]

        shortcuts = dict(self._for_steps)
        if not any(branch.on_layer for branch in branches):  # a hook may read any row of the last layer
            shortcuts |= feed_forward_on(last_rows, self._last_layer)
        input_ids = torch.tensor([tokens], device=self._device)
        with (
            attending(self._decoder.config, partial(attend_packed, branches, counts, {}), needs_mask=False),
            replaced(shortcuts),
            self._layer_hooks(branches, counts),
            self._head.register_forward_pre_hook(lambda head, args: args[0][:, last_rows]),
        ):
            output = self._network(
                input_ids=input_ids,
                position_ids=torch.tensor([positions], device=self._device),
                attention_mask=torch.ones_like(input_ids),
                use_cache=False,
            )
        for branch, count in zip(branches, counts, strict=True):
            branch.continuation.length += count
        return output.logits[0].float()

    @torch.no_grad()
    def uncached_forward(self, branch: Branch, answer: Sequence[int] = ()) -> Tensor:
        """The logits for the token after `answer`, from a pass over the whole prompt: [vocab]."""
        tokens = branch.all_tokens(answer)
        inputs = branch.prompt.inputs(tokens)
        branch.start = 0
        with (
            attending(self._decoder.config, partial(attend_uncached, branch), needs_mask=True),
            replaced(self._for_long_passes),
            self._layer_hooks([branch], [len(tokens)]),
            self._head.register_forward_pre_hook(lambda head, args: args[0][:, -1:]),
        ):
            return self._network(**inputs, use_cache=False).logits[0, 0].float()

    @contextmanager
    def _layer_hooks(self, branches: Sequence[Branch], counts: list[int]) -> Iterator[None]:
        def hook(layer: int, module: torch.nn.Module, args: Any, output: Any) -> Any:
            states = output[0] if isinstance(output, tuple) else output
            pieces = zip(branches, states[0].split(counts), strict=True)
            states = torch.cat([after_hook(branch.on_layer, layer, piece) for branch, piece in pieces])[None]
            return (states, *output[1:]) if isinstance(output, tuple) else states

        with ExitStack() as hooks:
            if any(branch.on_layer for branch in branches):
                for layer, module in enumerate(self._decoder.layers):
                    hooks.enter_context(module.register_forward_hook(partial(hook, layer)))
            yield
