"""Which frames Qwen's omni models are given, at what size: their makers' recipe, fitted to the context if need be."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, resize
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from madlib.common.errors import InputError
from madlib.media import Clip
from madlib.options import Frames

MAX_ASPECT = 200


@dataclass(frozen=True)
class Recipe:
    """The defaults are those of qwen-omni-utils. A checkpoint may state its own as `media_recipe` in config.json."""

    frame_rate: float = 2.0
    min_frames: int = 4
    max_frames: int = 768
    min_pair_tokens: int = 128  # the model takes frames in pairs
    max_pair_tokens: int = 768
    min_image_tokens: int = 4
    max_image_tokens: int = 16384
    token_side: int = 28  # pixels: one token is 2x2 patches

    def within(self, frames: Frames) -> "Recipe":
        """With the user's frame rate and frame limit."""
        most = min(frames.max_frames or self.max_frames, self.max_frames)
        least = 2 if frames.fps else min(self.min_frames, most)
        return replace(self, frame_rate=frames.fps or self.frame_rate, min_frames=least, max_frames=most)


@dataclass(frozen=True)
class FramePlan:
    times: tuple[float, ...]
    size: tuple[int, int]
    seconds_per_pair: float
    token_side: int
    notes: tuple[str, ...] = ()

    @property
    def is_still(self) -> bool:
        return len(self.times) == 1

    @property
    def grid(self) -> tuple[int, int, int]:
        """Tokens along time, height and width."""
        return (len(self.times) + 1) // 2, self.size[0] // self.token_side, self.size[1] // self.token_side

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)


def plan_frames(clip: Clip, recipe: Recipe, budget: int, frames: Frames = Frames()) -> FramePlan:
    """The recipe's frames or, if they exceed `budget` tokens, smaller ones and then fewer. The least may not fit."""
    recipe = recipe.within(frames)
    if max(clip.size) > MAX_ASPECT * min(clip.size):
        raise InputError(f"{clip.name} is {clip.size[1]}x{clip.size[0]}; one side may be {MAX_ASPECT} times the other.")
    duration = 0 if clip.is_still else clip.frame_count / clip.frame_rate
    at_full_rate = int(max(duration * recipe.frame_rate, recipe.min_frames)) // 2
    pairs = recipe_pairs = max(min(at_full_rate, recipe.max_frames // 2, clip.frame_count // 2), 1)
    if clip.is_still:
        least, most = recipe.min_image_tokens, recipe.max_image_tokens
    else:
        least, most = recipe.min_pair_tokens, recipe.max_pair_tokens

    side = recipe.token_side
    size = smart_resize(*clip.size, side, least * side**2, most * side**2)
    if frames.max_pixels and math.prod(size) > frames.max_pixels:
        size = _largest_size(clip.size, frames.max_pixels // side**2, side)
    recipe_size = size
    if pairs * math.prod(size) > budget * side**2:
        size = min(size, _largest_size(clip.size, max(budget // pairs, least), side), key=math.prod)
        pairs = min(pairs, max(budget * side**2 // math.prod(size), recipe.min_frames // 2))

    notes = []
    if size != recipe_size:
        notes.append(f"resolution lowered from {recipe_size[1]}x{recipe_size[0]} to fit the context")
    if pairs < min(at_full_rate, clip.frame_count // 2):
        limit = "to fit the context" if pairs < recipe_pairs else f"to the limit of {recipe.max_frames} frames"
        notes.append(f"frame rate lowered to {2 * pairs / duration:.2f} a second {limit}")
    if clip.is_still:
        return FramePlan((0.0,), size, 0.0, side, tuple(notes))
    indices = torch.linspace(0, clip.frame_count - 1, 2 * pairs).round().long().tolist()
    # The recipe states its nominal rate although rounding makes the true one differ a little, and so do we, to match
    # the paper. A rate that is really lower must be stated, or the video drifts away from the audio.
    lowered = pairs < int(duration * recipe.frame_rate) // 2
    seconds_per_pair = duration / pairs if lowered else 2 / recipe.frame_rate
    return FramePlan(tuple(index / clip.frame_rate for index in indices), size, seconds_per_pair, side, tuple(notes))


def resized_frame(frame: np.ndarray, plan: FramePlan) -> np.ndarray:
    """uint8 [height, width, 3], bit for bit as the recipe resizes it: a still image by Pillow, a video by torch."""
    if frame.shape[:2] == plan.size:
        return frame
    if plan.is_still:
        return np.asarray(Image.fromarray(frame).resize(plan.size[::-1]))
    channels_first = torch.tensor(frame).permute(2, 0, 1)
    return resize(channels_first, plan.size, InterpolationMode.BICUBIC, antialias=True).permute(1, 2, 0).numpy()


def interleaving_options(processor: Any) -> dict[str, Any]:
    """What makes the stock processor take the audio as the video's own."""
    if hasattr(processor, "load_audio_from_video"):  # renamed after transformers 5.17
        return {"load_audio_from_video": True, "audio_from_video_indices": [0]}
    return {"use_audio_in_video": True}


def _largest_size(size: tuple[int, int], tokens: int, side: int) -> tuple[int, int]:
    # Enlarged first, because smart_resize rounds down only when it shrinks.
    return smart_resize(size[0] * 10_000, size[1] * 10_000, side, 0, tokens * side**2)
