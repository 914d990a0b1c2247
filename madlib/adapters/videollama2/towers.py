"""Everything in the checkpoint but the language model, built to the sizes of its tensors and loaded strictly."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import SiglipVisionConfig, SiglipVisionModel

from madlib.adapters.videollama2.beats import Beats, BeatsSize
from madlib.adapters.videollama2.connector import Connector, two_layers
from madlib.adapters.videollama2.recipe import FRAME_SIDE
from madlib.common.errors import InputError

SIGLIP_HEADS, SIGLIP_PATCH = 16, 14  # those of so400m; no tensor's shape gives the heads
VISION, AUDIO = "model.vision_tower.vision_tower.vision_model.", "model.audio_tower."
PREFIXES = {"vision": VISION, "connector": "model.mm_projector.", "audio": AUDIO, "projector": "model.mm_projector_a."}
# Published, but never run: SigLIP's pooling, BEATs' classifier, and copies of its one table of relative positions.
LEFTOVERS = re.compile(
    rf"{VISION}(head|post_layernorm)\..+|{AUDIO}(predictor\..+|encoder\.layers\.[1-9]\d*\.self_attn\.relative_.+)"
)


class Towers(nn.Module):
    """`vision_size` is SigLIP's width, feed-forward width and layers."""

    def __init__(self, vision_size: Sequence[int], audio_size: BeatsSize, width: int) -> None:
        super().__init__()
        sizes = dict(zip(("hidden_size", "intermediate_size", "num_hidden_layers"), vision_size, strict=True))
        config = SiglipVisionConfig(
            **sizes,
            num_attention_heads=SIGLIP_HEADS,
            image_size=FRAME_SIDE,
            patch_size=SIGLIP_PATCH,
            vision_use_head=False,
            attn_implementation="sdpa",
        )
        siglip = SiglipVisionModel(config)
        siglip = getattr(siglip, "vision_model", siglip)  # a level that newer releases of transformers dropped
        self.vision = nn.ModuleDict({"embeddings": siglip.embeddings, "encoder": siglip.encoder})
        self.connector = Connector(config.hidden_size, width)
        self.audio = Beats(audio_size)
        self.projector = two_layers(audio_size.width, width)

    def encode_video(self, pixels: Tensor) -> Tensor:
        """The features are those before SigLIP's last layer, so it is not run."""
        features = self.vision["embeddings"](pixels)
        *layers, _ = self.vision.get_submodule("encoder.layers").children()
        for layer in layers:
            features = layer(features, attention_mask=None)
        return self.connector(features)

    def encode_audio(self, filterbank: Tensor) -> Tensor:
        return self.projector(self.audio(filterbank))

    def published_state(self) -> dict[str, Tensor]:
        """Its tensors under the checkpoint's names."""
        return {
            prefix + name: tensor
            for part, prefix in PREFIXES.items()
            for name, tensor in self.get_submodule(part).state_dict().items()
        }


def load_towers(folder: Path, width: int) -> Towers:
    tensors = _tower_tensors(folder)
    try:
        feed_forward, vision_width = tensors[f"{VISION}encoder.layers.0.mlp.fc1.weight"].shape
        vision_size = vision_width, feed_forward, _layers(tensors, VISION)
        feed_forward, audio_width = tensors[f"{AUDIO}encoder.layers.0.fc1.weight"].shape
        patch_width = len(tensors[f"{AUDIO}patch_embedding.weight"])
        heads = tensors[f"{AUDIO}encoder.layers.0.self_attn.grep_a"].numel()
    except KeyError as error:
        raise InputError(f"The checkpoint in {folder} lacks the tensor {error.args[0]}.") from None
    with torch.device("meta"):
        towers = Towers(
            vision_size, BeatsSize(patch_width, audio_width, feed_forward, _layers(tensors, AUDIO), heads), width
        )
    expected = towers.published_state()
    faults = {
        "lacks the tensor": expected.keys() - tensors.keys(),
        "has the unexpected tensor": tensors.keys() - expected.keys(),
        "has the wrong shape for": {
            name for name in expected.keys() & tensors if expected[name].shape != tensors[name].shape
        },
    }
    for fault, names in faults.items():
        if names:
            raise InputError(f"The checkpoint in {folder} {fault} {min(names)}.")
    for part, prefix in PREFIXES.items():
        state = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        towers.get_submodule(part).load_state_dict(state, assign=True)
    embeddings = towers.vision["embeddings"]
    embeddings.position_ids = torch.arange((FRAME_SIDE // SIGLIP_PATCH) ** 2)[None]  # a buffer that no checkpoint holds
    return towers.eval()


def is_tower_tensor(name: str) -> bool:
    return name.startswith(tuple(PREFIXES.values()))


def _tower_tensors(folder: Path) -> dict[str, Tensor]:
    """From the shards, which hold SigLIP too. The .bin files are pickled copies, and are never opened."""
    index = folder / "model.safetensors.index.json"
    shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else ["model.safetensors"]
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        with safe_open(folder / shard, "pt") as file:
            names = filter(is_tower_tensor, file.keys())
            tensors |= {_older_name(name): file.get_tensor(name) for name in names if not LEFTOVERS.fullmatch(name)}
    return tensors


def _older_name(name: str) -> str:
    """torch has two spellings of weight norm, and a checkpoint has that of the release that saved it."""
    return name.replace("parametrizations.weight.original0", "weight_g").replace(
        "parametrizations.weight.original1", "weight_v"
    )


def _layers(tensors: Mapping[str, Tensor], prefix: str) -> int:
    return 1 + max(int(found[1]) for name in tensors if (found := re.match(rf"{prefix}encoder\.layers\.(\d+)", name)))
