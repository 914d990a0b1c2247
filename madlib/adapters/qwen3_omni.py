"""Qwen3-Omni's thinker, through the general adapter. Its frames follow the same recipe as Qwen2.5-Omni's."""

import math
from dataclasses import asdict
from typing import Any

import transformers
from transformers import BatchFeature, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from madlib.adapters.chat import ChatAdapter, ChatMedia, Items
from madlib.adapters.qwen_recipe import Recipe, interleaving_options, plan_frames, resized_frame
from madlib.distortion import Streams
from madlib.media import Clip, too_long
from madlib.options import Frames

AUDIO_TOKENS_PER_SECOND = 13
TEMPLATE_TOKENS = 64  # more than its chat template takes


class Qwen3OmniAdapter(ChatAdapter):
    network_class = transformers.Qwen3OmniMoeThinkerForConditionalGeneration
    model_type = "qwen3_omni_moe"

    def __init__(self, network: PreTrainedModel, processor: ProcessorMixin) -> None:
        super().__init__(network, processor)
        vision = network.config.vision_config
        stated = getattr(network.config, "media_recipe", {})
        self.recipe = Recipe(token_side=vision.patch_size * vision.spatial_merge_size, **stated)
        self.fewest_frames = 2
        self.fewest_pixels = self.recipe.token_side**2

    @classmethod
    def check_supported(cls, name: str, config: PreTrainedConfig, processor: ProcessorMixin) -> None:
        super().check_supported(name, getattr(config, "thinker_config", config), processor)

    @property
    def media_settings(self) -> dict[str, Any]:
        return asdict(self.recipe)

    def read(self, clip: Clip, budget: int, frames: Frames = Frames()) -> ChatMedia:
        left = budget - TEMPLATE_TOKENS - math.ceil(clip.audio_duration) * AUDIO_TOKENS_PER_SECOND
        plan = plan_frames(clip, self.recipe, left, frames) if clip.has_video and left > 0 else None
        if left <= 0 or (plan and plan.tokens > left):
            raise too_long(clip, "its audio leaves too little of this model's context")
        media = ChatMedia(clip, budget, [], {}, clip.sound() if clip.has_audio else None)
        if plan:
            media.indices = [round(time * clip.frame_rate) for time in plan.times]
            media.notes = plan.notes
            media.video_options = {"do_resize": False}
            for index, frame in zip(media.indices, clip.iter_frames(plan.times), strict=True):
                media.frames[index] = resized_frame(frame, plan)
            if not clip.is_still:  # the processor takes the time axis from this, not from the video's metadata
                media.video_options |= {"fps": 2 / plan.seconds_per_pair, "cap_pixels_per_frame": False}
        return media

    def kinds(self, items: Items) -> list[str]:
        """A video's audio is interleaved with its frames, not an item of its own."""
        return ["video"] if "video" in items else list(items)

    def process(self, processor: ProcessorMixin, items: Items, system: str | None, **options: Any) -> BatchFeature:
        interleaved = "video" in items and "audio" in items
        inputs = super().process(processor, items, system, **interleaving_options(processor) if interleaved else {})
        return BatchFeature({**inputs, "use_audio_in_video": interleaved})

    def _inputs(self, clean: BatchFeature, streams: Streams, tokens: list[int]) -> dict[str, Any]:
        inputs = super()._inputs(clean, streams, tokens)
        if (seconds := clean.get("video_second_per_grid")) is not None:  # bfloat16 would bend the time axis
            inputs["video_second_per_grid"] = seconds
        return inputs
