"""VideoLLaMA2-AV at any size, for the benchmark."""

import json
from pathlib import Path

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from madlib.adapters.videollama2.adapter import ARCHITECTURE
from madlib.adapters.videollama2.beats import BeatsSize
from madlib.adapters.videollama2.towers import Towers
from madlib.tools.synthetic.qwen_omni import CHAT_TEMPLATE, PROMPT_CORPUS, SIZES, train_tokenizer

# The language models are those of SIZES. For "bench", each tower has a quarter of the real width and about a seventh
# of the real depth; the connector's eight blocks are fixed.
TOWER_SIZES = {
    "tiny": ((32, 32, 2), BeatsSize(16, 32, 32, 1, 2)),
    "bench": ((288, 1076, 5), BeatsSize(128, 192, 768, 2, 3)),
    "full": ((1152, 4304, 27), BeatsSize(512, 768, 3072, 12, 12)),
}


def write_description(folder: Path, size: str) -> Qwen2Config:
    """Everything but the weights."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = train_tokenizer(list(PROMPT_CORPUS))
    (width, feed_forward, layers, heads) = SIZES[size].text
    tokenizer.save(str(folder / "tokenizer.json"))
    stated = {
        **ARCHITECTURE,
        "mm_audio_tower": "audio_tower.bin",
        "hidden_size": width,
        "intermediate_size": feed_forward,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": SIZES[size].key_value_heads,
        "rope_theta": SIZES[size].rope_theta,
        "vocab_size": max(SIZES[size].least_vocabulary, tokenizer.get_vocab_size() + 8),
    }
    (folder / "config.json").write_text(json.dumps(stated | {"model_type": "videollama2_qwen2"}))
    about = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    return Qwen2Config(**stated)


def build_network(config: Qwen2Config, size: str, dtype: torch.dtype) -> Qwen2ForCausalLM:
    network = Qwen2ForCausalLM._from_config(config, dtype=dtype)
    network.towers = Towers(*TOWER_SIZES[size], config.hidden_size).to(dtype)
    return network
