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

from madlib.adapters.adapter import Adapter, PreparedClip
from madlib.adapters.given import Given
from madlib.adapters.prompt import PLACEHOLDER, BranchPrompt
from madlib.adapters.qwen_recipe import FramePlan, Recipe, plan_frames, resized_frame
from madlib.distortion import Streams, distorter
from madlib.media import SAMPLE_RATE, Clip, too_long
from madlib.options import Frames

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
    model_type = "qwen2_5_omni"
    system_prompt = SYSTEM_PROMPT

    def __init__(self, network: PreTrainedModel, processor: ProcessorMixin) -> None:
        super().__init__(network, processor)
        self.recipe = Recipe(**getattr(network.config, "media_recipe", {}))
        self.fewest_frames = 2
        self.fewest_pixels = self.recipe.token_side**2
        # The template's own tokens, at their most: around an image and audio.
        self._template_tokens = len(self.tokenizer.encode(self.render(["image", "audio"], PLACEHOLDER)))

    @property
    def media_settings(self) -> dict[str, Any]:
        return asdict(self.recipe)

    def read(self, clip: Clip, budget: int, frames: Frames = Frames()) -> QwenMedia:
        longest = (budget - self._template_tokens) / self.network.config.position_id_per_seconds
        if clip.audio_duration > longest:  # before hours of it are decoded
            raise too_long(clip, f"this model's context holds {longest:.0f} s of audio")
        audio = clip.sound() if clip.has_audio else None
        left = self.video_budget(audio, budget)
        plan = plan_frames(clip, self.recipe, left, frames) if clip.has_video else None
        if (plan.tokens if plan else 0) > left:
            raise too_long(clip, "its audio leaves too little of this model's context for the video")

        media = QwenMedia(Given(), plan, [], None)
        if plan:
            media.given = Given(plan.times, plan.size, plan.tokens, notes=plan.notes)
            media.frames = [resized_frame(frame, plan) for frame in clip.iter_frames(plan.times)]
        if audio is not None:
            seconds = len(audio) / SAMPLE_RATE
            media.given = replace(media.given, audio_seconds=seconds, audio_tokens=self._tokens_of(audio))
            media.mel = self.mel_features(audio)
        return media

    def video_budget(self, audio: np.ndarray | None, budget: int) -> int:
        return budget - self._template_tokens - self._tokens_of(audio)

    def arrange(self, media: QwenMedia, system: str | None = None) -> PreparedClip:
        # Each encoder runs once, when the first branch that holds its stream does.
        encode_video = cache(partial(self._encode_video, media))
        encode_audio = cache(partial(self._encode_audio, media))

        def make_prompt(streams: Streams) -> BranchPrompt:
            plan = media.plan if streams.video else None
            mel_frames = media.mel.shape[1] if streams.audio and media.mel is not None else 0
            kinds, tokens = self.lay_out(plan, mel_frames, system)

            @torch.no_grad()
            def inputs(tokens: list[int]) -> dict[str, Tensor]:
                video = encode_video(streams.video) if plan else None
                audio = encode_audio(streams.audio) if mel_frames else None
                return self.embedded(tokens, self.positions(tokens, plan, mel_frames), video, audio)

            return self.branch_prompt(kinds, system, tokens, inputs)

        return PreparedClip(media.given, make_prompt)

    def lay_out(
        self, plan: FramePlan | None, mel_frames: int, system: str | None = None
    ) -> tuple[list[str], list[int]]:
        """The kinds of item in the user turn, and the prompt's tokens with every item expanded."""
        config = self.network.config
        audio = [config.audio_token_id] * _audio_tokens(mel_frames)
        items: dict[str, list[int]] = {}
        if plan and plan.is_still:
            items["image"] = [config.image_token_id] * plan.tokens
        elif plan:
            items["video"] = self._interleave(plan, len(audio)) if audio else [config.video_token_id] * plan.tokens
        if audio and "video" not in items:
            items["audio"] = audio
        expansions = {getattr(config, f"{kind}_token_id"): tokens for kind, tokens in items.items()}
        template = self.tokenizer.encode(self.render(list(items), PLACEHOLDER, system))
        return list(items), [token for item in template for token in expansions.get(item, [item])]

    def positions(self, tokens: list[int], plan: FramePlan | None, mel_frames: int) -> Tensor:
        """Rotary positions along time, height and width: [3, 1, tokens]."""
        input_ids = torch.tensor([tokens])
        still = bool(plan and plan.is_still)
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

    def mel_features(self, audio: np.ndarray) -> Tensor:
        """[mel bins, frames]. The stock call pads to 300 s and cuts there; a little padding gives the same values."""
        extractor = self.processor.feature_extractor
        frames = self._mel_frames(audio)
        length = frames * extractor.hop_length + 2 * extractor.n_fft
        if len(audio) <= extractor.n_samples:
            length = min(length, extractor.n_samples)
        batch = extractor([audio], sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="pt")
        return batch["input_features"][0, :, :frames]

    def _tokens_of(self, audio: np.ndarray | None) -> int:
        return 0 if audio is None else _audio_tokens(self._mel_frames(audio))

    def _mel_frames(self, audio: np.ndarray) -> int:
        # Audio too short to make one token is padded with silence until it does.
        return max(math.ceil(len(audio) / self.processor.feature_extractor.hop_length), MEL_FRAMES_PER_TOKEN - 1)

    def _interleave(self, plan: FramePlan, audio_tokens: int) -> list[int]:
        """Video and audio alternate in chunks of two seconds."""
        config = self.network.config
        # In float32, as get_rope_index has it: the processor's float64 can put a pair in another chunk.
        ticks = torch.arange(plan.grid[0]) * torch.tensor(plan.seconds_per_pair) * config.position_id_per_seconds
        chunk = int(config.position_id_per_seconds * config.seconds_per_chunk)
        video = self.processor.get_chunked_index(np.repeat(ticks.numpy(), plan.tokens // plan.grid[0]), chunk)
        audio = self.processor.get_chunked_index(np.arange(audio_tokens), chunk)
        tokens = [config.audio_start_token_id]
        for (video_start, video_end), (audio_start, audio_end) in zip_longest(video, audio, fillvalue=(0, 0)):
            tokens += [config.video_token_id] * (video_end - video_start)
            tokens += [config.audio_token_id] * (audio_end - audio_start)
        return [*tokens, config.audio_end_token_id]

    def _encode_video(self, media: QwenMedia, state: str) -> Tensor:
        assert media.plan
        encoder = self.network.get_encoder("image")
        device = self.device
        distort = distorter(state, media.frames)
        return torch.cat(
            [
                encoder(distort(pixels).to(device, encoder.dtype), grid_thw=grid.to(device)).pooler_output
                for pixels, grid in self.pixel_values(iter(media.frames), media.plan)
            ]
        )

    def _encode_audio(self, media: QwenMedia, state: str) -> Tensor:
        features = distorter(state, [media.mel])(media.mel)[None].to(self.device, self.network.dtype)
        return self.network.get_audio_features(features, torch.ones_like(features[:, 0], dtype=torch.long))[0]


def _audio_tokens(mel_frames: int) -> int:
    return (mel_frames + 1) // MEL_FRAMES_PER_TOKEN
