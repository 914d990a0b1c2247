"""Qwen2.5-Omni checkpoints of any size in the real on-disk layout: for tests, the benchmark and the demo model."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import Qwen2_5OmniThinkerConfig, Qwen2_5OmniThinkerForConditionalGeneration

from madlib.adapters.qwen_omni import SYSTEM_PROMPT
from madlib.extraction import MODALITY_WORDS, assessment_prompt
from madlib.options import YES_NO_INSTRUCTION

SPECIAL_NAMES = (
    *("endoftext", "im_start", "im_end", "AUDIO", "audio_bos", "audio_eos"),
    *("vision_bos", "vision_eos", "IMAGE", "VIDEO"),
)
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PROMPT_CORPUS = (
    *(*MODALITY_WORDS, "Yes", "No", "system", "user", "assistant", "\n\n", SYSTEM_PROMPT),
    assessment_prompt("Is the dog barking visible in the video? Describe what you hear." + YES_NO_INSTRUCTION),
)
CHAT_TEMPLATE = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}"
    "{% if c.type == 'image' %}<|vision_bos|><|IMAGE|><|vision_eos|>"
    "{% elif c.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% elif c.type == 'video' %}<|vision_bos|><|VIDEO|><|vision_eos|>"
    "{% else %}{{ c.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PREPROCESSOR = {  # the published model's values
    "processor_class": "Qwen2_5OmniProcessor",
    "feature_extractor_type": "WhisperFeatureExtractor",
    "chunk_length": 300,
    "feature_size": 128,
    "hop_length": 160,
    "n_fft": 400,
    "sampling_rate": 16000,
    "return_attention_mask": True,
    "image_processor_type": "Qwen2VLImageProcessor",
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "min_pixels": 3136,
    "max_pixels": 12845056,
    "merge_size": 2,
    "patch_size": 14,
    "temporal_patch_size": 2,
}


@dataclass(frozen=True)
class Size:
    """Each tower is (width, feed-forward width, layers, heads)."""

    text: tuple[int, int, int, int]
    key_value_heads: int
    vision: tuple[int, int, int, int]
    audio: tuple[int, int, int, int]
    rope_theta: float = 100.0  # in a narrow head, the real 1e6 would barely turn the height and width bands
    least_vocabulary: int = 0


SIZES = {
    "tiny": Size((64, 128, 2, 4), 2, (32, 64, 2, 2), (32, 64, 2, 2)),
    # The 7B at a quarter of its width and about a seventh of its depth.
    "bench": Size((896, 4736, 4, 7), 1, (320, 856, 5, 4), (320, 1280, 5, 5), 1e6, 152064 // 28),
    "full": Size((3584, 18944, 28, 28), 4, (1280, 3420, 32, 16), (1280, 5120, 32, 20), 1e6, 152064),
}


def write_random_checkpoint(folder: Path, size: Size, seed: int = 0) -> None:
    config = write_description(folder, size)
    with torch.device("meta"):
        shapes = named_as_on_disk(Qwen2_5OmniThinkerForConditionalGeneration(config).state_dict())
    weights = {name: draw_weight(name, tensor.shape, seed) for name, tensor in shapes.items()}
    # It never says a media token: the stock model, which it is compared with, cannot read one back.
    weights["thinker.lm_head.weight"][config.audio_token_id : config.video_token_id + 1] = 0
    write_weights(folder, weights)


def write_description(
    folder: Path, size: Size, corpus: Iterable[str] = (), **settings: Any
) -> Qwen2_5OmniThinkerConfig:
    """Write everything but the weights. Each word of `corpus` becomes a token; `settings` join the thinker's."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = train_tokenizer([*PROMPT_CORPUS, *corpus])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    media_tokens = {f"{kind}_token": f"<|{kind.upper()}|>" for kind in ("audio", "image", "video")}
    media_tokens |= {
        f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("audio", "vision") for end in ("bos", "eos")
    }
    thinker = _thinker_config(tokenizer, size) | settings
    files = {
        "config.json": {"model_type": "qwen2_5_omni", "enable_audio_output": False, "thinker_config": thinker},
        "preprocessor_config.json": PREPROCESSOR,
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "extra_special_tokens": media_tokens,
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "unk_token": None,
        },
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return Qwen2_5OmniThinkerConfig(**thinker)


def write_weights(folder: Path, thinker_state: Mapping[str, torch.Tensor]) -> None:
    save_file(named_as_on_disk(thinker_state), folder / "model.safetensors", metadata={"format": "pt"})


def named_as_on_disk(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The thinker's modules are nested differently in each release of transformers; the published names are fixed."""
    names = (re.sub(r"^(thinker\.)?(model\.(?=visual|audio_tower))?", "thinker.", name) for name in state)
    return {name.replace(".language_model.", "."): tensor for name, tensor in zip(names, state.values(), strict=True)}


def train_tokenizer(corpus: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL_NAMES])
    return tokenizer


def _thinker_config(tokenizer: Tokenizer, size: Size) -> dict[str, Any]:
    ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in SPECIAL_NAMES}
    width, feed_forward, layers, heads = size.text
    bands = width // heads // 2
    audio_keys = ("d_model", "encoder_ffn_dim", "encoder_layers", "encoder_attention_heads")
    return {
        "model_type": "qwen2_5_omni_thinker",
        **{f"{kind}_token_index": ids[kind.upper()] for kind in ("audio", "image", "video")},
        **{f"{kind}_start_token_id": ids[f"{kind}_bos"] for kind in ("audio", "vision")},
        **{f"{kind}_end_token_id": ids[f"{kind}_eos"] for kind in ("audio", "vision")},
        "bos_token_id": ids["im_start"],
        "eos_token_id": ids["im_end"],
        "pad_token_id": ids["endoftext"],
        "position_id_per_seconds": 25,
        "seconds_per_chunk": 2,
        "text_config": {
            "hidden_size": width,
            "intermediate_size": feed_forward,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": size.key_value_heads,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": size.rope_theta,
                "mrope_section": [bands // 4, bands * 3 // 8, bands * 3 // 8],
            },
            "tie_word_embeddings": False,
            # As in the real model, some rows of the output head have no token.
            "vocab_size": max(size.least_vocabulary, tokenizer.get_vocab_size() + 8),
        },
        "vision_config": {
            **dict(zip(("hidden_size", "intermediate_size", "depth", "num_heads"), size.vision, strict=True)),
            "out_hidden_size": width,
            "fullatt_block_indexes": list(range(size.vision[2] - 1, -1, -8))[::-1],
        },
        "audio_config": {**dict(zip(audio_keys, size.audio, strict=True)), "output_dim": width},
    }


def draw_weight(name: str, shape: torch.Size, seed: int, device: torch.device | None = None) -> torch.Tensor:
    """Weights of unit gain. The stock 0.02 gives flat attention in a narrow model, which would hide position bugs."""
    generator = torch.Generator(device or "cpu").manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
    values = torch.randn(shape, generator=generator, device=device)
    if len(shape) == 1:
        return 0.02 * values if name.endswith("bias") else 1 + 0.1 * values
    if "embed_tokens" in name:
        return values
    gain = 1.5 if re.match(r"thinker\.model\..*\.[qk]_proj", name) else 1.0
    if "audio_tower.conv1" in name:  # or the tower's position embedding drowns the audio
        values = values - values.mean(dim=(1, 2), keepdim=True)
        gain = 8.0
    return values * gain / values[0].numel() ** 0.5
