"""Sharing a network with its owner, who may train it or generate with it between our calls."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor
from transformers import PreTrainedModel

from madlib.common.errors import InputError

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes
PEFT_SWITCHES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def unwrapped(network: Any) -> PreTrainedModel:
    """The transformers model inside DDP, torch.compile or PEFT, with its LoRA layers. Of an omni model, its thinker."""
    if isinstance(network, torch.nn.Module):
        network = extract_model_from_parallel(network, keep_torch_compile=False)
    if hasattr(network, "get_base_model"):
        for config in network.peft_config.values():
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                raise InputError("This PEFT adapter changes the prompt, and madlib supports those that change layers.")
        network = network.get_base_model()
    network = getattr(network, "thinker", network)
    if not isinstance(network, PreTrainedModel):
        raise InputError(f"wrap takes a transformers model, not a {type(network).__name__}. For a name, use load.")
    return network


@contextmanager
def borrowed(network: PreTrainedModel) -> Iterator[None]:
    """Run in eval mode, then put back each module's mode and the position offsets that `generate` keeps."""
    modes = {module: module.training for module in network.modules()}
    offsets = {module: module.rope_deltas for module in modes if "rope_deltas" in vars(module)}
    try:
        for module in modes:
            module.training = False
        for module in offsets:
            module.rope_deltas = None
        with torch.no_grad():  # not inference_mode: a tensor that a module keeps from it could not be trained on
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        for module, deltas in offsets.items():
            module.rope_deltas = deltas


def weights_digest(network: PreTrainedModel) -> str:
    """A digest of the weights and of which PEFT adapters are on. It is the same on any device.

    It reads every weight, because torch's version counters miss a change that is made through `.data`.
    """
    state = network.state_dict()
    # Weights that are offloaded to disk cannot be read, so the checkpoint's name stands for them.
    is_offloaded = any(tensor.is_meta for tensor in state.values())
    checksums = [_checksum(tensor) for tensor in state.values() if not tensor.is_meta and tensor.numel()]
    switches = [
        [getattr(module, name, None) for name in PEFT_SWITCHES]
        for module in network.modules()
        if hasattr(module, "disable_adapters") and not isinstance(module, PreTrainedModel)
    ]
    values = torch.stack([checksum.to(checksums[0].device) for checksum in checksums]).tolist() if checksums else []
    parts = len(state), values, switches, network.name_or_path if is_offloaded else None
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _checksum(tensor: Tensor) -> Tensor:
    """Of its bits, in exact integer arithmetic. It depends on the order of the rows and of the columns."""
    rows = tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1).contiguous().view(torch.int8)
    size = math.gcd(rows.shape[1], max(INTEGERS))
    words = (rows.clone() if rows.storage_offset() % size else rows).view(INTEGERS[size])
    values = torch.cat([words.sum(dim=1), words[0].long()])
    return (values * torch.arange(1, 2 * len(values), 2, device=values.device)).sum()
