"""Cheaper ways to the same logits, put in place of stock modules' forwards for the length of one call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from madlib.adapters.kernels import FEW_ROWS

# A feed-forward block's activations are five times as wide as the model, and the peak of a long prefill's memory.
FEED_FORWARD_ROWS = {"cpu": 512, "accelerator": 4096}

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


def weights_first(*parts: nn.Module) -> Forwards:
    """For a few rows on a CPU, W x' streams the weights once, where BLAS repacks them for x W' at thrice the cost."""

    def forward(linear: nn.Linear, states: Tensor) -> Tensor:
        rows = states.reshape(-1, linear.in_features)
        if len(rows) not in FEW_ROWS or not rows.is_cpu or rows.dtype != torch.float32:
            return nn.Linear.forward(linear, states)
        product = (linear.weight @ rows.T).T.contiguous().view(*states.shape[:-1], -1)
        return product if linear.bias is None else product.add_(linear.bias)

    plain = (m for part in parts for m in part.modules() if type(m) is nn.Linear and "forward" not in vars(m))
    return {
        linear: partial(forward, linear) for linear in plain if linear.weight.is_cpu and linear.weight.numel() > 2**16
    }


def _feed_forwards(part: nn.Module) -> Iterator[nn.Module]:
    return (module for module in part.modules() if isinstance(getattr(module, "gate_proj", None), nn.Module))


def _zeros(width: int, states: Tensor) -> Tensor:
    return states.new_zeros(*states.shape[:-1], width)
