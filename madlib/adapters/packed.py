"""The prefill and the packed forward, in which one unpadded pass advances every branch.

The network is a stock transformers model. Only its decoder's attention function is replaced, and only during a call.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from madlib.adapters.attention import (
    PackedAttention,
    PrefillDone,
    after_hook,
    attend_prefill,
    attend_uncached,
    attending,
)
from madlib.adapters.branch import Branch
from madlib.adapters.devices import input_device
from madlib.adapters.kv_cache import KVCache, key_lenders
from madlib.adapters.pack import Pack
from madlib.adapters.shortcuts import feed_forward_in_pieces, feed_forward_on, fused_norms, replaced, without_queries

PACKED_TOKENS = 384  # after so many, the other calls wait for the next forward, which bounds the masks' memory

Wanted = tuple[Sequence[Branch], Sequence[int]]  # some branches, and their answer so far


class PackedDecoder:
    def __init__(self, network: PreTrainedModel) -> None:
        self._network = network
        self._decoder = network.get_decoder()
        self._head = network.get_output_embeddings()
        self._device = input_device(network)
        self._lenders = key_lenders(self._decoder.config)
        self.kv_layer_count: int = self._decoder.config.num_hidden_layers - len(self._lenders)
        layers = getattr(self._decoder, "layers", [torch.nn.Identity()] * self.kv_layer_count)
        self._last_layer, self._last_kv_layer = layers[-1], layers[self.kv_layer_count - 1]
        self._for_long_passes = feed_forward_in_pieces(self._decoder)
        self._for_steps = fused_norms(self._decoder)

    @torch.no_grad()
    def prefill(self, inputs: dict[str, Any], length: int) -> KVCache:
        """The KV cache of the first `length` tokens of a longer prompt, which is given as the network's inputs."""
        cache = KVCache(length, length)

        def note_position(module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            if (positions := kwargs.get("position_ids")) is not None:
                cache.next_position = positions[..., length].flatten()[-1].item()

        attend = partial(attend_prefill, cache, self.kv_layer_count - 1)
        with (
            attending(self._decoder.config, attend, needs_mask=True),
            replaced({**self._for_long_passes, **without_queries(self._last_kv_layer)}),
            self._decoder.register_forward_pre_hook(note_position, with_kwargs=True),
            suppress(PrefillDone),
        ):
            self._network(**inputs, use_cache=False)
        cache.layers |= {layer: cache.layers[lender] for layer, lender in self._lenders.items()}
        return cache

    @torch.no_grad()
    def forward(self, calls: Sequence[Wanted]) -> list[Tensor]:
        """For each call, its branches' float32 logits for the token after its answer: [branch, vocab]."""
        logits = []
        pack = Pack()
        for number, (branches, answer) in enumerate(calls, 1):
            for branch in branches:
                pack.add(branch, answer)
            if len(pack) >= PACKED_TOKENS or number == len(calls):
                logits.append(self._run(pack))
                pack = Pack()
        whole = torch.cat(logits) if len(logits) > 1 else logits[0]
        return list(whole.split([len(branches) for branches, _ in calls]))

    @torch.no_grad()
    def uncached_forward(self, branch: Branch, answer: Sequence[int] = (), start: int = 0) -> Tensor:
        """The logits for the token after `answer`, from a pass over the prompt from position `start` on: [vocab]."""
        tokens = branch.all_tokens(answer)
        inputs = branch.prompt.inputs(tokens)
        # A network that embeds the media for itself needs all of the prompt.
        branch.start = min(start, branch.text_start) if "inputs_embeds" in inputs else 0
        if branch.start:
            branch.prompt.kv_cache  # noqa: B018  # it cannot be prefilled from inside this forward
            inputs["inputs_embeds"] = inputs["inputs_embeds"][:, branch.start :]
            inputs |= {name: inputs[name][..., branch.start :] for name in ("position_ids", "attention_mask")}
        count = len(tokens) - branch.start
        with (
            attending(self._decoder.config, partial(attend_uncached, branch), needs_mask=True),
            replaced(self._for_long_passes),
            self._reading_only([count - 1], [branch], [slice(0, count)]),
        ):
            return self._network(**inputs, use_cache=False).logits[0, 0].float()

    def _run(self, pack: Pack) -> Tensor:
        blocks, spans = pack.blocks, pack.spans()
        tokens = [token for block in blocks for token in block.tokens]
        positions = [block.cache.next_position + depth for block in blocks for depth in block.depths]
        last_rows = sorted({span.stop - 1 for span in spans})
        input_ids = torch.tensor([tokens], device=self._device)
        with (
            attending(self._decoder.config, PackedAttention(blocks), needs_mask=False),
            replaced(self._for_steps),
            self._reading_only(last_rows, pack.branches, spans),
        ):
            [logits] = self._network(
                input_ids=input_ids,
                position_ids=torch.tensor([positions], device=self._device),
                attention_mask=torch.ones_like(input_ids),
                use_cache=False,
            ).logits.float()
        pack.commit()
        places = [last_rows.index(span.stop - 1) for span in spans]
        return logits if places == list(range(len(logits))) else logits[places]

    @contextmanager
    def _reading_only(self, last_rows: list[int], branches: Sequence[Branch], spans: list[slice]) -> Iterator[None]:
        """Give each `on_layer` hook its span of every layer's output, and the output head only the last rows."""
        hooked = [(branch.on_layer, span) for branch, span in zip(branches, spans, strict=True) if branch.on_layer]

        def after_layer(layer: int, module: torch.nn.Module, args: Any, output: Any) -> None:
            [states] = output[0] if isinstance(output, tuple) else output
            for hook, span in hooked:
                states[span] = after_hook(hook, layer, states[span].clone())  # it may keep what it is given

        def before_head(head: torch.nn.Module, args: Any) -> Tensor | None:
            return None if len(last_rows) == args[0].shape[1] else args[0][:, last_rows]

        # A hook may read any of its rows of the last layer.
        read = sorted({*last_rows, *(row for _, span in hooked for row in range(span.start, span.stop))})
        with ExitStack() as stack:
            stack.enter_context(replaced(feed_forward_on(read, self._last_layer)))
            stack.enter_context(self._head.register_forward_pre_hook(before_head))
            if hooked:
                for layer, module in enumerate(self._decoder.layers):
                    stack.enter_context(module.register_forward_hook(partial(after_layer, layer)))
            yield
