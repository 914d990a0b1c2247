"""The benchmark's models and clips. The clips are drawn afresh, so nothing can be tuned to them."""

import secrets
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen2_5OmniThinkerForConditionalGeneration

from madlib.adapters.adapter import Adapter
from madlib.adapters.devices import choose_device, choose_dtype
from madlib.adapters.loading import quiet
from madlib.adapters.qwen_omni import QwenOmniAdapter
from madlib.adapters.videollama2 import VideoLlama2Adapter
from madlib.media import SAMPLE_RATE
from madlib.media.write import write_video
from madlib.model import Model
from madlib.tools.synthetic import qwen_omni as synthetic
from madlib.tools.synthetic import videollama2

FRAME_RATE = 30


class BenchSetup:
    def __init__(self, folder: Path, size: str, repeats: int, device: str | None, dtype: str | None) -> None:
        self.folder = folder
        self.size = size
        self.repeats = repeats
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, torch.bfloat16 if size == "full" else torch.float32, self.device)
        self._models: dict[str, Model] = {}

    def model(self, family: str) -> Model:
        """With random weights made on the device, so that the full size needs no disk. One is kept at a time."""
        if family not in self._models:
            self._models.clear()
            with quiet():
                self._models[family] = Model(str(self.folder / family), self._build(family, self.folder / family))
        return self._models[family]

    def clip(self, seconds: int = 6, height: int = 360, width: int = 640, number: int = 0) -> Path:
        """Drifting random tiles and noise."""
        if not (path := self.folder / f"{seconds}s-{height}-{number}.mp4").exists():
            rng = np.random.default_rng(secrets.randbits(32))
            tiles = rng.integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
            frames = (np.roll(tiles, 2 * index, axis=1) for index in range(seconds * FRAME_RATE))
            with path.open("wb") as file:
                write_video(file, frames, FRAME_RATE, rng.normal(0, 0.1, seconds * SAMPLE_RATE // 1024 * 1024))
        return path

    def _build(self, family: str, folder: Path) -> Adapter:
        assert isinstance(self.dtype, torch.dtype)
        adapter_class: type[Adapter] = VideoLlama2Adapter if family == "videollama2" else QwenOmniAdapter
        if family == "videollama2":
            config = videollama2.write_description(folder, self.size)
            with self.device:
                network = videollama2.build_network(config, self.size, self.dtype)
        else:
            config = synthetic.write_description(folder, synthetic.SIZES[self.size])
            with self.device:
                network = Qwen2_5OmniThinkerForConditionalGeneration._from_config(config, dtype=self.dtype)
        adapter = adapter_class(network.eval(), adapter_class.read_description(family, str(folder), {})[1])
        for name, weight in network.named_parameters():
            weight.data.copy_(synthetic.draw_weight(name, weight.shape, 0, self.device))
        # It never ends an answer or says a media token, which the stock model could not read back.
        network.lm_head.weight.data[list(adapter.tokenizer.added_tokens_decoder)] = 0
        return adapter
