"""The baselines: stock forwards and stock `generate`, as the paper's code runs them, on the input that madlib fits."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from madlib.adapters.chat import ChatAdapter
from madlib.adapters.qwen_omni import QwenOmniAdapter
from madlib.adapters.qwen_recipe import interleaving_options, plan_frames, resized_frame
from madlib.distortion import BRANCHES, uses_audio, uses_video
from madlib.extraction import Weights, assessment_prompt, modality_weights
from madlib.fusion import GAMMA, fuse, mad
from madlib.media import read_clip
from madlib.model import Model


class Baseline:
    """One question. To the baseline's benefit, its file is decoded and resized once for all of its passes."""

    def __init__(self, model: Model, path: Path, question: str, max_new_tokens: int = 1) -> None:
        adapter = model.adapter
        clip = read_clip(path)
        self._adapter, self._question = adapter, question
        budget = adapter.budget(assessment_prompt(question), max_new_tokens)
        if isinstance(adapter, QwenOmniAdapter):
            self._audio = clip.sound()
            self._plan = plan_frames(clip, adapter.recipe, adapter.video_budget(self._audio, budget))
            frames = [resized_frame(frame, self._plan) for frame in clip.iter_frames(self._plan.times)]
            self._frames = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
        else:
            self._media = adapter.read(clip, budget)
            # The general adapter's stock forward encodes for itself, so its processor need not run again.
            self._prepared = adapter.arrange(self._media) if isinstance(adapter, ChatAdapter) else None

    def mad(self) -> int:
        """The first token, from five passes."""
        weights = self.assess()
        return int(fuse({branch: self.logits(branch) for branch in BRANCHES}, mad(weights, GAMMA)).argmax())

    def preprocess(self) -> None:
        """All that `mad` does but run the network."""
        for branch in ("av", *BRANCHES):
            self._inputs(branch)

    def assess(self) -> Weights:
        word_logits = self.logits("av", assessment_prompt(self._question))[self._adapter.modality_tokens]
        return modality_weights(word_logits.tolist(), self._adapter.missing_modality)

    @torch.inference_mode()
    def logits(self, branch: str, text: str | None = None) -> Tensor:
        return self._adapter.network(**self._inputs(branch, text), use_cache=True).logits[0, -1].float().cpu()

    @torch.inference_mode()
    def greedy(self, count: int, **options: Any) -> list[int]:
        inputs = self._inputs("av")
        if "inputs_embeds" in inputs:
            del inputs["position_ids"]  # plain row numbers, which `generate` counts on from by itself
        ends = sorted(self._adapter.end_tokens)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": ends, "pad_token_id": ends[0]} | options
        tokens = self._adapter.network.generate(**inputs, **options)[0]
        return tokens[inputs["input_ids"].shape[1] if "input_ids" in inputs else 0 :].tolist()

    def _inputs(self, branch: str, text: str | None = None) -> dict[str, Any]:
        adapter = self._adapter
        text = text or self._question
        if not isinstance(adapter, QwenOmniAdapter):
            prompt = (self._prepared or adapter.arrange(self._media)).prompt(branch)
            return prompt.inputs(prompt.whole(text))
        options: dict[str, Any] = {"audio": [self._audio]} if uses_audio(branch) else {}
        if uses_video(branch):
            rate = 2 / self._plan.seconds_per_pair
            options |= {"videos": [self._frames], "fps": rate, "do_resize": False, "cap_pixels_per_frame": False}
        if branch == "av":
            options |= interleaving_options(adapter.processor)
        media = ["video"] if uses_video(branch) else ["audio"] if uses_audio(branch) else []
        inputs = adapter.processor(text=adapter.render(media, text), return_tensors="pt", **options)
        cast = {name: inputs[name].to(adapter.network.dtype) for name in ("input_features",) if name in inputs}
        on_device = {name: value.to(adapter.device) for name, value in {**inputs, **cast}.items()}
        return on_device | {"use_audio_in_video": branch == "av"}
