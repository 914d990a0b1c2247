"""The adapter for Qwen2.5-Omni's thinker."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin, Qwen2_5OmniThinkerForConditionalGeneration

from madlib.answer import Given
from madlib.distortion import Streams, distorter
from madlib.media import SAMPLE_RATE, Clip, too_long
from madlib.models.adapter import Adapter, PreparedClip
from madlib.models.prompt import PLACEHOLDER, Prompt
from madlib.models.qwen_recipe import FramePlan, Recipe, plan_frames, resized_frame

SYSTEM_PROMPT = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory and "
    "visual inputs, as well as generating text and speech."
)
MEL_FRAMES_PER_TOKEN = 4
# Frame pairs do not attend to each other, so the vision encoder can take a few at a time, which bounds its memory.
VISION_BATCH_TOKENS = {"cpu": 512, "accelerator": 8192}


@dataclass
class QwenMedia:
    given: Given
    plan: FramePlan | None
    frames: list[np.ndarray]  # at the planned size
    mel: Tensor | None


class QwenOmniAdapter(Adapter[QwenMedia]):
    network_class = Qwen2_5OmniThinkerForConditionalGeneration
    system_prompt = SYSTEM_PROMPT

    def __init__(self, network: PreTrainedModel, processor: ProcessorMixin) -> None:
        super().__init__(network, processor)
        self.recipe = Recipe(**getattr(network.config, "media_recipe", {}))
        self.picture_marks = network.config.video_token_id, network.config.image_token_id
        self.sound_marks = (network.config.audio_token_id,)
        # The template's own tokens, at their most: around an image and a sound.
        self._template_tokens = len(self.tokenizer.encode(self.render(["image", "audio"], PLACEHOLDER)))

    @property
    def media_settings(self) -> dict[str, Any]:
        return asdict(self.recipe)

    def read(self, clip: Clip, budget: int) -> QwenMedia:
        tokens_per_second = self.network.config.position_id_per_seconds
        # Before decoding, so that hours of sound are refused at once.
        if clip.sound_duration > (longest := (budget - self._template_tokens) / tokens_per_second):
            raise too_long(clip, f"this model's context holds {longest:.0f} s of sound")
        sound = clip.sound() if clip.has_audio else None
        sound_tokens, left = self._tokens_of(sound), self.picture_budget(sound, budget)
        plan = plan_frames(clip, self.recipe, left) if clip.has_video else None
        if (plan.tokens if plan else 0) > left:
            raise too_long(clip, "its sound leaves too little of this model's context for the picture")

        given = Given(sound_seconds=0 if sound is None else len(sound) / SAMPLE_RATE, sound_tokens=sound_tokens)
        frames: list[np.ndarray] = []
        if plan:
            given = replace(
                given, frame_times=plan.times, frame_size=plan.size, picture_tokens=plan.tokens, notes=plan.notes
            )
            frames = [resized_frame(frame, plan) for frame in clip.iter_frames(plan.times)]
        return QwenMedia(given, plan, frames, None if sound is None else self.mel_features(sound))

    def picture_budget(self, sound: np.ndarray | None, budget: int) -> int:
        return budget - self._template_tokens - self._tokens_of(sound)

    def arrange(self, media: QwenMedia) -> PreparedClip:
        # Each encoder runs once, when the first branch that holds its stream does.
        see, hear = cache(partial(self._see, media)), cache(partial(self._hear, media))

        def make_prompt(streams: Streams) -> Prompt:
            plan = media.plan if streams.picture else None
            mel_frames = media.mel.shape[1] if streams.sound and media.mel is not None else 0
            kinds, tokens = self.lay_out(plan, mel_frames)

            @torch.inference_mode()
            def inputs(tokens: list[int]) -> dict[str, Tensor]:
                features = (see(streams.picture) if plan else None), (hear(streams.sound) if mel_frames else None)
                return self.embedded(tokens, self.positions(tokens, plan, mel_frames), *features)

            return self.prompt(kinds, tokens, inputs)

        return PreparedClip(media.given, make_prompt)

    def lay_out(self, plan: FramePlan | None, mel_frames: int) -> tuple[list[str], list[int]]:
        """The kinds of item in the user turn, and the prompt's tokens with every item expanded."""
        config = self.network.config
        sound = [config.audio_token_id] * _sound_tokens(mel_frames)
        items: dict[str, list[int]] = {}
        if plan and plan.is_still:
            items["image"] = [config.image_token_id] * plan.tokens
        elif plan:
            items["video"] = self._interleave(plan, len(sound)) if sound else [config.video_token_id] * plan.tokens
        if sound and "video" not in items:
            items["audio"] = sound
        expansions = {getattr(config, f"{kind}_token_id"): tokens for kind, tokens in items.items()}
        template = self.tokenizer.encode(self.render(list(items), PLACEHOLDER))
        return list(items), [token for mark in template for token in expansions.get(mark, [mark])]

    def positions(self, tokens: list[int], plan: FramePlan | None, mel_frames: int) -> Tensor:
        """Rotary positions along time, height and width: [3, 1, tokens]."""
        input_ids, still = torch.tensor([tokens]), bool(plan and plan.is_still)
        grid = plan and torch.tensor([plan.grid]) * torch.tensor([1, 2, 2])
        return self.network.get_rope_index(
            input_ids,
            image_grid_thw=grid if still else None,
            video_grid_thw=None if still else grid,
            attention_mask=torch.ones_like(input_ids),
            use_audio_in_video=bool(plan and mel_frames and not still),
            audio_seqlens=torch.tensor([mel_frames]),
            second_per_grids=plan and torch.tensor([plan.seconds_per_pair]),
        )[0]

    def pixel_values(self, frames: Iterator[np.ndarray], plan: FramePlan) -> Iterator[tuple[Tensor, Tensor]]:
        """Patches and their grid, for a few frame pairs at a time."""
        if plan.is_still:
            image = Image.fromarray(resized_frame(next(frames), plan))
            batch = self.processor.image_processor([image], do_resize=False, return_tensors="pt")
            yield batch["pixel_values"], batch["image_grid_thw"]
            return
        limit = VISION_BATCH_TOKENS["cpu" if self.device.type == "cpu" else "accelerator"]
        pairs = max(limit * plan.grid[0] // plan.tokens, 1)
        resized = (resized_frame(frame, plan) for frame in frames)
        while group := list(islice(resized, 2 * pairs)):
            batch = self.processor.video_processor(
                [torch.from_numpy(np.stack(group)).permute(0, 3, 1, 2)],
                do_resize=False,
                do_sample_frames=False,
                cap_pixels_per_frame=False,
                input_data_format="channels_first",
                return_tensors="pt",
            )
            yield batch["pixel_values_videos"], batch["video_grid_thw"]

    def mel_features(self, sound: np.ndarray) -> Tensor:
        """[mel bins, frames]. The stock call pads to 300 s and cuts there; a little padding gives the same values."""
        extractor, frames = self.processor.feature_extractor, self._mel_frames(sound)
        length = frames * extractor.hop_length + 2 * extractor.n_fft
        if len(sound) <= extractor.n_samples:
            length = min(length, extractor.n_samples)
        batch = extractor([sound], sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="pt")
        return batch["input_features"][0, :, :frames]

    def _tokens_of(self, sound: np.ndarray | None) -> int:
        return 0 if sound is None else _sound_tokens(self._mel_frames(sound))

    def _mel_frames(self, sound: np.ndarray) -> int:
        # A sound too short to make one token is padded with silence until it does.
        return max(math.ceil(len(sound) / self.processor.feature_extractor.hop_length), MEL_FRAMES_PER_TOKEN - 1)

    def _interleave(self, plan: FramePlan, sound_tokens: int) -> list[int]:
        """Picture and sound alternate in chunks of two seconds."""
        config = self.network.config
        # In float32, as get_rope_index has it: the processor's float64 can put a pair in another chunk.
        ticks = torch.arange(plan.grid[0]) * torch.tensor(plan.seconds_per_pair) * config.position_id_per_seconds
        chunk = int(config.position_id_per_seconds * config.seconds_per_chunk)
        picture = self.processor.get_chunked_index(np.repeat(ticks.numpy(), plan.tokens // plan.grid[0]), chunk)
        sound = self.processor.get_chunked_index(np.arange(sound_tokens), chunk)
        tokens = [config.audio_start_token_id]
        for seen, heard in zip_longest(picture, sound, fillvalue=(0, 0)):
            tokens += [config.video_token_id] * (seen[1] - seen[0]) + [config.audio_token_id] * (heard[1] - heard[0])
        return [*tokens, config.audio_end_token_id]

    def _see(self, media: QwenMedia, state: str) -> Tensor:
        assert media.plan
        encoder, device = self.network.get_encoder("image"), self.device
        distort = distorter(state, media.frames)
        return torch.cat(
            [
                encoder(distort(pixels).to(device, encoder.dtype), grid_thw=grid.to(device)).pooler_output
                for pixels, grid in self.pixel_values(iter(media.frames), media.plan)
            ]
        )

    def _hear(self, media: QwenMedia, state: str) -> Tensor:
        features = distorter(state, [media.mel])(media.mel)[None].to(self.device, self.network.dtype)
        return self.network.get_audio_features(features, torch.ones_like(features[:, 0], dtype=torch.long))[0]


def _sound_tokens(mel_frames: int) -> int:
    return (mel_frames + 1) // MEL_FRAMES_PER_TOKEN
