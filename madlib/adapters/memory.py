"""The memory that a model will need, worked out from its config before its weights are fetched."""

from typing import NamedTuple

import psutil
import torch
from transformers import PreTrainedConfig

from madlib.adapters.adapter import Adapter

LONGEST_PROMPT = 32_768  # tokens; a larger context is seldom filled
LONG_BRANCHES = 2  # av, and v and a together
LIVE_STATES = 10  # copies of the hidden states that a layer holds at its peak


class Memory(NamedTuple):
    """In bytes. The KV cache and the activations are those of the longest clip."""

    weights: int
    kv_cache: int
    activations: int
    towers: int  # the part of the weights that transformers does not place


def memory_needed(adapter_class: type[Adapter], config: PreTrainedConfig, dtype: torch.dtype | None) -> Memory:
    with torch.device("meta"):
        network = adapter_class.empty_network(config)
    text, size = network.get_decoder().config, (dtype or torch.float32).itemsize
    tokens = min(text.max_position_embeddings, LONGEST_PROMPT)
    kv_width = text.hidden_size // text.num_attention_heads * getattr(text, "num_key_value_heads", 1)
    return Memory(
        weights=(network.num_parameters() + adapter_class.tower_parameters) * size,
        kv_cache=LONG_BRANCHES * tokens * text.num_hidden_layers * 2 * kv_width * size,
        activations=LIVE_STATES * tokens * text.hidden_size * size,
        towers=adapter_class.tower_parameters * size,
    )


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def room_for_weights(needed: Memory) -> dict[int | str, int]:
    """A `max_memory` for transformers, which would otherwise fill each GPU and leave nothing for the clip."""
    gpus = range(torch.cuda.device_count())
    room: dict[int | str, int] = {}
    for gpu in gpus:
        free = free_memory(torch.device("cuda", gpu))
        for_clip = min(needed.kv_cache // len(gpus) + needed.activations, free // 2)
        room[gpu] = max(free - for_clip - (needed.towers if gpu == 0 else 0), 0)
    return room | {"cpu": free_memory(torch.device("cpu"))}
