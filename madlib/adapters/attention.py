"""The attention functions that replace a decoder's own for the length of one forward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from madlib.adapters.branch import Branch
from madlib.adapters.kv_cache import KVCache
from madlib.adapters.pack import Block
from madlib.common.errors import InputError

ATTENTION_NAME = "madlib_packed"


class Call(NamedTuple):
    """The arguments of one layer's attention. Tensors are [1, heads, tokens, head size]."""

    layer: int
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # the model's own; None where it is plainly causal
    scale: float | None
    window: int | None


class PrefillDone(Exception):
    """Ends a prefill at the last keys and values, since nothing after them is read."""


_attend: ContextVar[Callable[[Call], Tensor]] = ContextVar("madlib_attend")
_needs_mask: ContextVar[bool] = ContextVar("madlib_needs_mask")


@contextmanager
def attending(config: PreTrainedConfig, attend: Callable[[Call], Tensor], needs_mask: bool) -> Iterator[None]:
    """Make the decoder with this config call `attend`, which is one of the three below."""
    stock = config._attn_implementation
    attend_token, mask_token = _attend.set(attend), _needs_mask.set(needs_mask)
    try:
        config._attn_implementation = ATTENTION_NAME
        yield
    finally:
        config._attn_implementation = stock
        _attend.reset(attend_token)
        _needs_mask.reset(mask_token)


def attend_prefill(cache: KVCache, last_layer: int, call: Call) -> Tensor:
    cache.fill(call.layer, call.key, call.value)
    if call.layer == last_layer:
        raise PrefillDone
    return _attend_whole(call)


def attend_uncached(branch: Branch, call: Call) -> Tensor:
    """The rows before `branch.start` are not run, and their keys and values are the KV cache's."""
    if start := branch.start:
        earlier = branch.prompt.kv_cache.layers[call.layer][:, :, :, :start]
        call = call._replace(key=torch.cat([earlier[0], call.key], 2), value=torch.cat([earlier[1], call.value], 2))
    if branch.on_mask or (start and call.window):
        allowed = _causal(call) if call.mask is None or start else call.mask[0, 0].clone()
        call = call._replace(mask=after_hook(branch.on_mask, call.layer, allowed))
        output = _attend_whole(call)
    elif start:  # blank queries for those rows cost less than a mask, which would rule out the causal kernel
        call = call._replace(mask=None)
        output = _attend_whole(call._replace(query=pad(call.query, (0, 0, start, 0))))[:, :, start:]
    else:
        output = _attend_whole(call)
    return _after_attention_hook(branch, call, output)


class PackedAttention:
    """For one forward of a pack: each block writes its keys and values to its KV cache, and attends to that."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._counts = [len(block.tokens) for block in blocks]
        self._rows: dict[torch.device, Sequence[Tensor]] = {}
        self._views: dict[Any, tuple[int, int, Tensor | None]] = {}  # most layers have the same

    def __call__(self, call: Call) -> Tensor:
        device = call.query.device
        if device not in self._rows:
            every_row = [row for block in self._blocks for row in block.rows]
            self._rows[device] = torch.tensor(every_row, device=device).split(self._counts)
        group = call.query.shape[1] // call.key.shape[1]
        queries = _by_key_head(call.query, group)
        new = torch.stack([call.key, call.value]).split(self._counts, dim=3)
        for block, rows, keys_and_values in zip(self._blocks, self._rows[device], new, strict=True):
            block.cache.write(call.layer, rows, max(block.rows) + 1, keys_and_values)
        pieces = zip(self._blocks, queries.split([group * each for each in self._counts], dim=2), strict=True)
        outputs = [(_attend_hooked if block.hooked else self._attend)(block, query, call) for block, query in pieces]
        return _by_head(torch.cat(outputs, dim=2), group)

    def _attend(self, block: Block, query: Tensor, call: Call) -> Tensor:
        group = query.shape[2] // len(block.rows)
        if (kind := (block, call.window, group, query.device)) not in self._views:
            start, end, allowed = block.visible(call.window)
            mask = None if allowed is None else _additive(torch.tensor(allowed, device=query.device), group, query)
            self._views[kind] = start, end, mask
        start, end, mask = self._views[kind]
        key, value = block.cache.layers[call.layer].narrow(3, start, end - start).unbind()
        return scaled_dot_product_attention(query, key, value, mask, scale=call.scale)


def _attend_hooked(block: Block, query: Tensor, call: Call) -> Tensor:
    """A hook counts positions from the prompt's start, so it gets the branch's rows alone, in their order."""
    assert block.hooked
    cache = block.cache.layers[call.layer]
    key, value = torch.cat([cache[:, :, :, : block.cache.length], cache[:, :, :, block.paths[0]]], dim=3)
    group = query.shape[2] // len(block.rows)
    own = call._replace(query=_by_head(query, group), key=key, value=value)
    own = own._replace(mask=after_hook(block.hooked.on_mask, call.layer, _causal(own)))
    output = scaled_dot_product_attention(query, key, value, _additive(own.mask, group, query), scale=call.scale)
    return _by_key_head(_after_attention_hook(block.hooked, own, _by_head(output, group)), group)


def _by_key_head(heads: Tensor, group: int) -> Tensor:
    """The query heads that share a key head become rows, so the KV cache is read once and never copied."""
    return heads.unflatten(1, (-1, group)).transpose(2, 3).flatten(2, 3)


def _by_head(rows: Tensor, group: int) -> Tensor:
    """[1, kv heads, tokens * group, head size] as [1, heads, tokens, head size]."""
    return rows.unflatten(2, (-1, group)).transpose(2, 3).flatten(1, 2)


def _attend_whole(call: Call) -> Tensor:
    # Not enable_gqa: in float32 on CUDA it selects the kernel that builds the whole attention matrix.
    key, value = (x.repeat_interleave(call.query.shape[1] // x.shape[1], dim=1) for x in (call.key, call.value))
    return scaled_dot_product_attention(call.query, key, value, call.mask, 0, call.mask is None, scale=call.scale)


def _causal(call: Call) -> Tensor:
    """Bool [queries, total], for queries that are the last positions. `is_causal` would take them for the first."""
    count, total = call.query.shape[2], call.key.shape[2]
    earlier = total - count
    allowed = torch.ones(count, total, dtype=torch.bool, device=call.query.device).tril(earlier)
    return allowed.triu(earlier - call.window + 1) if call.window else allowed


def _additive(allowed: Any, group: int, query: Tensor) -> Tensor:
    mask = torch.zeros_like(allowed, dtype=query.dtype).masked_fill_(~allowed, -torch.inf)
    return mask.repeat_interleave(group, dim=0)


def after_hook(hook: Callable[..., Tensor | None] | None, layer: int, *tensors: Tensor) -> Tensor:
    """What the hook returns, or else the last of the tensors."""
    replacement = hook(layer, *tensors) if hook else None
    if replacement is None:
        return tensors[-1]
    if getattr(replacement, "shape", None) != tensors[-1].shape:
        raise InputError(f"A hook must return None or a tensor of the shape that it got, {list(tensors[-1].shape)}.")
    return replacement.to(tensors[-1])


def _after_attention_hook(branch: Branch, call: Call, output: Tensor) -> Tensor:
    if not branch.on_attention:
        return output
    [query], [key] = call.query, call.key
    grouped = query[:, -1].unflatten(0, (len(key), -1)).float()
    scores = (grouped @ key.float().mT * (call.scale or call.query.shape[-1] ** -0.5)).flatten(0, 1)
    if call.mask is not None:
        scores = scores.masked_fill(~call.mask[..., -1, :].flatten(), -torch.inf)
    return after_hook(branch.on_attention, call.layer, scores.softmax(dim=-1), output[0])[None]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise InputError("This model's attention uses soft-capping or sinks, which madlib does not support.")
    scale, window = options.get("scaling"), options.get("sliding_window")
    output = _attend.get()(Call(module.layer_idx, query, key, value, attention_mask, scale, window))
    return output.transpose(1, 2), None


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    return sdpa_mask(*args, **kwargs) if _needs_mask.get() else None


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, _mask)
