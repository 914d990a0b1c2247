"""The attention functions that replace a decoder's own for the length of one forward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from madlib.adapters.branch import Branch
from madlib.adapters.kv_cache import KVCache
from madlib.common.errors import InputError

ATTENTION_NAME = "madlib_packed"


class Call(NamedTuple):
    """The arguments of one layer's attention. Tensors are [heads, tokens, head size]."""

    layer: int
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # the model's own; None where it is plainly causal
    scale: float | None
    window: int | None


class PrefillDone(Exception):
    """Ends a prefill at the last layer's keys and values, since nothing after them is read."""


_attend: ContextVar[Callable[[Call], Tensor]] = ContextVar("madlib_attend")
_needs_mask: ContextVar[bool] = ContextVar("madlib_needs_mask")


@contextmanager
def attending(config: PreTrainedConfig, attend: Callable[[Call], Tensor], needs_mask: bool) -> Iterator[None]:
    """Make the decoder with this config call `attend`, which is one of the three functions below."""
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
    cache.write(call.layer, 0, call.key[:, : cache.length], call.value[:, : cache.length])
    if call.layer == last_layer:
        raise PrefillDone
    return _attend_whole(call)


def attend_uncached(branch: Branch, call: Call) -> Tensor:
    if branch.on_mask:
        allowed = _causal(call) if call.mask is None else call.mask[0, 0].clone()
        call = call._replace(mask=after_hook(branch.on_mask, call.layer, allowed))
    return _after_attention_hook(branch, call, _attend_whole(call))


def attend_packed(branches: Sequence[Branch], counts: list[int], masks: dict[Any, Tensor], call: Call) -> Tensor:
    """The tokens are several branches' new ones, end to end. Each branch attends to its own KV cache."""
    outputs = []
    pieces = (tensor.split(counts, dim=1) for tensor in (call.query, call.key, call.value))
    for branch, query, key, value in zip(branches, *pieces, strict=True):
        cached = branch.prompt.kv_cache.extend(call.layer, branch.continuation, key, value)
        is_hooked = branch.on_mask or branch.on_attention
        if call.window and not is_hooked:  # a hook counts positions from the start
            cached = cached[:, :, -(call.window + query.shape[1] - 1) :]
        own = call._replace(query=query, key=cached[0], value=cached[1])
        heads, count, _ = query.shape
        kv_heads, total, _ = own.key.shape

        if is_hooked:
            own = own._replace(mask=after_hook(branch.on_mask, call.layer, _causal(own)))
            mask = _additive(own.mask, heads // kv_heads, query.dtype)
        elif count > 1:
            shape = count, total, heads // kv_heads, call.window, query.device
            if shape not in masks:
                masks[shape] = _additive(_causal(own), heads // kv_heads, query.dtype)
            mask = masks[shape]
        else:
            mask = None

        # The query heads that share a key head become rows, so the KV cache is read once and never copied.
        rows = query.reshape(1, kv_heads, -1, query.shape[-1])
        output = scaled_dot_product_attention(rows, own.key[None], own.value[None], mask, scale=call.scale)
        outputs.append(_after_attention_hook(branch, own, output.reshape(heads, count, -1)))
    return torch.cat(outputs, dim=1)


def _attend_whole(call: Call) -> Tensor:
    # Not enable_gqa: in float32 on CUDA it selects the kernel that builds the whole attention matrix.
    key, value = (x.repeat_interleave(len(call.query) // len(x), dim=0)[None] for x in (call.key, call.value))
    is_causal = call.mask is None
    return scaled_dot_product_attention(call.query[None], key, value, call.mask, 0, is_causal, scale=call.scale)[0]


def _causal(call: Call) -> Tensor:
    """Bool [queries, total], for queries that are the last positions. `is_causal` would take them for the first."""
    count, total = call.query.shape[1], call.key.shape[1]
    earlier = total - count
    allowed = torch.ones(count, total, dtype=torch.bool, device=call.query.device).tril(earlier)
    return allowed.triu(earlier - call.window + 1) if call.window else allowed


def _additive(allowed: Any, group: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, -torch.inf).repeat(group, 1)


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
    grouped = call.query[:, -1].unflatten(0, (len(call.key), -1)).float()
    scores = (grouped @ call.key.float().mT * (call.scale or call.query.shape[-1] ** -0.5)).flatten(0, 1)
    if call.mask is not None:
        scores = scores.masked_fill(~call.mask[..., -1, :].flatten(), -torch.inf)
    return after_hook(branch.on_attention, call.layer, scores.softmax(dim=-1), output)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise InputError("This model's attention uses soft-capping or sinks, which madlib does not support.")
    scale, window = options.get("scaling"), options.get("sliding_window")
    output = _attend.get()(Call(module.layer_idx, query[0], key[0], value[0], attention_mask, scale, window))
    return output.transpose(0, 1)[None], None


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    return sdpa_mask(*args, **kwargs) if _needs_mask.get() else None


AttentionInterface.register(ATTENTION_NAME, _attention)
AttentionMaskInterface.register(ATTENTION_NAME, _mask)
