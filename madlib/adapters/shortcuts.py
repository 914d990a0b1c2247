"""Cheaper ways to the same logits, put in place of stock modules' forwards for the length of one call."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from madlib.adapters.kernels import FEW_ROWS

# A feed-forward block's activations are five times as wide as the model, and the peak of a long prefill's memory.
FEED_FORWARD_ROWS = {"cpu": 512, "accelerator": 4096}
ONEDNN_PRODUCTS = 2**19  # with fewer, setting the call up costs more than it saves
LLAMA_NORM = re.compile(r"(Llama|Qwen2|Qwen2_5Omni|Qwen3OmniMoeThinkerText)RMSNorm")

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    # Through vars, since Module.__setattr__ is slow. accelerate keeps its own forward there too.
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, stock in before.items():
            if stock is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = stock


def feed_forward_in_pieces(decoder: nn.Module) -> Forwards:
    def forward(stock: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        pieces = states.split(FEED_FORWARD_ROWS["cpu" if states.is_cpu else "accelerator"], dim=-2)
        return torch.cat([stock(piece) for piece in pieces], dim=-2) if len(pieces) > 1 else stock(states)

    return {module: partial(forward, module.forward) for module in _feed_forwards(decoder)}


def without_queries(last_layer: nn.Module) -> Forwards:
    """Nothing reads the output of a prefill's last layer, so its queries may as well be zero."""
    projections = (module for name, module in last_layer.named_modules() if name.endswith("q_proj"))
    return {linear: partial(_zeros, linear.out_features) for linear in projections if isinstance(linear, nn.Linear)}


def feed_forward_on(rows: list[int], last_layer: nn.Module) -> Forwards:
    """Of the last layer's output, only the rows that reach the output head are read."""

    def forward(stock: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        if len(rows) == states.shape[-2]:
            return stock(states)
        output = torch.zeros_like(states)
        output[..., rows, :] = stock(states[..., rows, :])
        return output

    return {module: partial(forward, module.forward) for module in _feed_forwards(last_layer)}


def fused_norms(decoder: nn.Module) -> Forwards:
    """A step on a GPU is bound by launching kernels, and Llama's norm takes eight where torch's takes one."""

    def forward(norm: Any, states: Tensor) -> Tensor:
        return norm.weight * rms_norm(states, states.shape[-1:], None, norm.variance_epsilon)

    norms = (m for m in decoder.modules() if LLAMA_NORM.fullmatch(type(m).__name__) and "forward" not in vars(m))
    return {norm: partial(forward, norm) for norm in norms}


def onednn_linears(network: nn.Module) -> Forwards:
    """torch multiplies float32 with MKL, which on AMD's processors leaves AVX-512 unused and is slow for few rows."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"

    def forward(linear: nn.Linear, states: Tensor) -> Tensor:
        is_worth_it = states.numel() * linear.out_features >= ONEDNN_PRODUCTS
        if is_worth_it and states.dtype == linear.weight.dtype == torch.float32 and not torch.is_grad_enabled():
            if has_avx512:
                return _onednn(states, linear.weight, linear.bias)
            if states.shape[:-1].numel() < FEW_ROWS.stop:  # W x' streams the weights, where x W' repacks them
                product = _onednn(linear.weight, states.reshape(-1, linear.in_features)).T.contiguous()
                return (product if linear.bias is None else product.add_(linear.bias)).view(*states.shape[:-1], -1)
        return nn.Linear.forward(linear, states)

    if not torch.backends.mkl.is_available() or not torch.backends.mkldnn.is_available():
        return {}
    plain = (module for module in network.modules() if type(module) is nn.Linear and "forward" not in vars(module))
    large = (linear for linear in plain if linear.weight.is_cpu and linear.weight.numel() > 2**16)
    return {linear: partial(forward, linear) for linear in large if type(linear.weight) is nn.Parameter}


def _onednn(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


def _feed_forwards(part: nn.Module) -> Iterator[nn.Module]:
    return (module for module in part.modules() if isinstance(getattr(module, "gate_proj", None), nn.Module))


def _zeros(width: int, states: Tensor) -> Tensor:
    return states.new_zeros(*states.shape[:-1], width)
