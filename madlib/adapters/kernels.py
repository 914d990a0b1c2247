"""Which of torch's kernels compute a model's attention and matrix products."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from madlib.adapters.devices import is_native
from madlib.distortion import BRANCHES

# Not cuDNN: it builds a plan for every new shape, and has corrupted answers of models with few KV heads
# (pytorch/pytorch#193893).
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
PRODUCTS = {
    *(functional.scaled_dot_product_attention, functional.conv1d, functional.conv2d, functional.conv3d),
    *(torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__),
}
WIDENED_WEIGHTS = 2**21  # at a time, so that they stay in the CPU's cache
FEW_ROWS = range(2, 200)
TINY_NETWORK = 10**7  # parameters


@contextmanager
def chosen_kernels(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    with (
        sdpa_kernel(ATTENTION_BACKENDS),
        nullcontext() if is_native(dtype, device) else Float32Products(dtype),
        torch.autocast(device.type, enabled=False),  # a caller's would mix dtypes in the KV cache
    ):
        yield


@contextmanager
def leaving_cores_free(network: torch.nn.Module) -> Iterator[None]:
    """A tiny network gets one thread. More would mostly wait for each other, whenever a media decoder has a core."""
    threads = torch.get_num_threads()
    try:
        if sum(weight.numel() for weight in network.parameters()) < TINY_NETWORK:
            torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(threads)


class Float32Products(TorchFunctionMode):
    """For a device without instructions for `dtype`: tensors stay in it, and are widened for each product.

    Otherwise a CPU takes several times as long, and a GPU's attention takes quadratic memory.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and not kwargs and self._is_narrow(args[0]) and self._is_narrow(args[1]):
            return _linear(*args)
        if func in PRODUCTS and args and self._is_narrow(args[0]):
            named = {name: self._widened(value) for name, value in kwargs.items()}
            return func(*map(self._widened, args), **named).to(self._dtype)
        return func(*args, **kwargs)

    def _is_narrow(self, value: object) -> bool:
        # Not a subclass, such as a quantised weight, which has kernels of its own.
        return type(value) in (Tensor, torch.nn.Parameter) and getattr(value, "dtype", None) == self._dtype

    def _widened(self, value: Any) -> Any:
        return value.float() if self._is_narrow(value) else value


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = states.reshape(-1, states.shape[-1])
    if len(rows) <= len(BRANCHES):  # a step is bound by reading the weights, which torch does well in any dtype
        return functional.linear(states, weight, bias)
    output = rows.new_empty(len(rows), len(weight))
    rows = rows.float()
    step = max(WIDENED_WEIGHTS // weight.shape[1], 1)
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        block = weight[part].float()
        product = (block @ rows.T).T if len(rows) in FEW_ROWS else rows @ block.T
        output[:, part] = product if bias is None else product.add_(bias[part])
    return output.view(*states.shape[:-1], len(weight))
