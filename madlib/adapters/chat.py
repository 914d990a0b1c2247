"""The general adapter: a transformers chat model that takes video, audio or both, through its own processor."""

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import AutoModelForMultimodalLM, BatchFeature, PreTrainedConfig, PreTrainedModel, ProcessorMixin
from transformers.video_utils import VideoMetadata

from madlib.adapters.adapter import Adapter, PreparedClip
from madlib.adapters.given import Given
from madlib.adapters.kv_cache import KVCache
from madlib.adapters.prompt import PLACEHOLDER, BranchPrompt
from madlib.adapters.shortcuts import Forwards, replaced
from madlib.common.errors import InputError
from madlib.distortion import Streams, distorter
from madlib.extraction import MODALITY_WORDS
from madlib.media import SAMPLE_RATE, Clip, too_long
from madlib.media.sampling import evenly, shrunk
from madlib.options import Frames

DEFAULT_FRAMES = 16  # for a processor that states neither a count nor a rate
MOST_FRAMES = 768  # for a user's fps with no max_frames; they are all held in memory
FEWEST_AUDIO_TOKENS = 6  # a second; no model that we know of takes fewer
PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
# Each stream's encoder, and the names that processors give its preprocessed tensor.
STREAM_INPUTS = {"image": ("pixel_values", "pixel_values_videos"), "audio": ("input_features", "input_values")}

Items = dict[str, dict[str, Any]]  # each item of the user turn: its kind, and the processor's arguments for it
Process = Callable[[bool, bool], tuple[list[str], BatchFeature]]  # with video, with audio: the kinds and the inputs
Encoded = dict[tuple[str, str], list[Any]]  # an encoder's outputs, by modality and the state of its stream


@dataclass
class ChatMedia:
    clip: Clip
    budget: int
    indices: list[int]
    frames: dict[int, np.ndarray]
    audio: np.ndarray | None
    # For an adapter that has fitted the frames itself.
    video_options: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class ChatAdapter(Adapter[ChatMedia]):
    network_class: Any = AutoModelForMultimodalLM

    def __init__(self, network: PreTrainedModel, processor: ProcessorMixin) -> None:
        super().__init__(network, processor)
        self.takes_video, self.takes_audio = _modalities(network.config, processor)
        self._longest_checked = 0.0  # seconds of audio that the processor is known to take whole

    @classmethod
    def check_supported(cls, name: str, config: PreTrainedConfig, processor: ProcessorMixin) -> None:
        if not any(_modalities(config, processor)):
            raise InputError(f"{name} is not supported: it takes neither video nor audio.")
        if not processor.chat_template:
            raise InputError(f"{name} is not supported: it has no chat template.")
        if hasattr(config, "thinker_config") or config.is_encoder_decoder:
            raise InputError(f"{name} is not supported: a {config.model_type} model needs an adapter of its own.")
        if other := set(getattr(config.get_text_config(), "layer_types", None) or ()) - PACKABLE_LAYERS:
            raise InputError(f"{name} is not supported: its {min(other)} layers cannot share the packed forward.")

    @cached_property
    def modality_tokens(self) -> list[int]:
        """Where the template ends in "Assistant:", an answer's first token carries a space."""
        reply = {"role": "assistant", "content": [{"type": "text", "text": PLACEHOLDER}]}
        answered = self.processor.apply_chat_template([*self.conversation([], "?"), reply], tokenize=False)
        space = " " if answered.startswith(f"{self.render([], '?')} {PLACEHOLDER}") else ""
        return [self.tokenizer.encode(space + word, add_special_tokens=False)[0] for word in MODALITY_WORDS]

    @property
    def media_settings(self) -> dict[str, Any]:
        sampler = getattr(self.processor, "video_processor", None)
        return {"frames": getattr(sampler, "num_frames", None), "frame_rate": getattr(sampler, "fps", None)}

    def read(self, clip: Clip, budget: int, frames: Frames = Frames()) -> ChatMedia:
        media = ChatMedia(clip, budget, [], {}, None)
        if clip.has_audio and self.takes_audio:
            if clip.audio_duration > budget / FEWEST_AUDIO_TOKENS:  # before hours of it are decoded
                raise too_long(clip, "its audio would overflow this model's context")
            media.audio = clip.sound()
        if clip.has_video and self.takes_video:
            media.indices = self._frame_indices(clip, frames)
            if not frames.max_frames and frames.fps and len(media.indices) > MOST_FRAMES:
                media.indices = evenly(media.indices, MOST_FRAMES)
                media.notes = (f"frame rate lowered to the limit of {MOST_FRAMES} frames",)
            times = {index: index / (clip.frame_rate or 1) for index in media.indices}
            for index, frame in zip(times, clip.iter_frames(list(times.values())), strict=True):
                media.frames[index] = shrunk(frame, frames.max_pixels)
        return media

    def arrange(self, media: ChatMedia, system: str | None = None) -> PreparedClip:
        clip = media.clip
        if media.audio is not None and not self._takes_all_of(clip.audio_duration):
            raise too_long(clip, "this model's processor would cut the audio short")

        indices = media.indices
        process = self._processing(media, indices, system)
        while (length := _length(process(True, True)[1])) > media.budget:
            if len(indices) <= 2:
                raise too_long(clip, f"it takes {length:,} tokens, and this model has room for {media.budget:,}")
            indices = evenly(media.indices, max(len(indices) * media.budget // length, 2))
            process = self._processing(media, indices, system)

        encoded: Encoded = defaultdict(list)

        def make_prompt(streams: Streams) -> BranchPrompt:
            kinds, clean = process(bool(streams.video), bool(streams.audio))
            tokens = clean["input_ids"][0].tolist()
            inputs = partial(self._inputs, clean, streams)

            def prefill(length: int) -> KVCache:
                with replaced(self._encoding_once(streams, encoded)):
                    return self.decoder.prefill(inputs(tokens), length)

            return self.branch_prompt(kinds, system, tokens, inputs, prefill)

        return PreparedClip(_given(media, indices, process), make_prompt)

    def kinds(self, items: Items) -> list[str]:
        """The items that the chat template is told of."""
        return list(items)

    def process(self, processor: ProcessorMixin, items: Items, system: str | None, **options: Any) -> BatchFeature:
        text = self.render(self.kinds(items), PLACEHOLDER, system)
        options |= {name: value for item in items.values() for name, value in item.items()}
        has_start = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        if "audio" in items:
            options["sampling_rate"] = SAMPLE_RATE
        return processor(text=[text], add_special_tokens=not has_start, return_tensors="pt", **options)

    def _processing(self, media: ChatMedia, indices: list[int], system: str | None) -> Process:
        """Each stream is preprocessed once, however many prompts hold it."""
        processor = copy(self.processor)
        for part in set(processor.get_attributes()) - {"tokenizer"}:
            setattr(processor, part, _CalledOnce(getattr(processor, part)))
        video = _video_items(media, indices) if indices else {}
        audio: Items = {} if media.audio is None else {"audio": {"audio": [media.audio]}}

        @cache
        def process(with_video: bool, with_audio: bool) -> tuple[list[str], BatchFeature]:
            items = (video if with_video else {}) | (audio if with_audio else {})
            return self.kinds(items), self.process(processor, items, system)

        return lambda with_video, with_audio: process(with_video and bool(video), with_audio and bool(audio))

    def _frame_indices(self, clip: Clip, frames: Frames) -> list[int]:
        if clip.is_still:
            return [0]
        sampler = self.processor.video_processor
        most, rate = getattr(sampler, "num_frames", None), getattr(sampler, "fps", None)
        if frames.fps:
            indices = evenly(range(clip.frame_count), max(round(clip.frame_count / clip.frame_rate * frames.fps), 1))
        elif most or rate:
            sampled = sampler.sample_frames(_metadata(clip), num_frames=most and min(most, clip.frame_count), fps=rate)
            indices = [int(index) for index in sampled] or [0]
        else:
            indices = evenly(range(clip.frame_count), DEFAULT_FRAMES)
        return evenly(indices, frames.max_frames or len(indices))

    def _takes_all_of(self, seconds: float) -> bool:
        """Many processors silently cut audio at 30 s, and each states that limit in its own way. So we test it."""
        if seconds > self._longest_checked:
            silence = np.zeros(round(seconds * SAMPLE_RATE), np.float32)
            late_noise = silence.copy()
            late_noise[-SAMPLE_RATE // 10 :: 7] = 0.5
            first = self.process(self.processor, {"audio": {"audio": [silence]}}, None)
            second = self.process(self.processor, {"audio": {"audio": [late_noise]}}, None)
            if all(torch.equal(value, second[name]) for name, value in first.items() if torch.is_tensor(value)):
                return False
            self._longest_checked = seconds
        return True

    def _inputs(self, clean: BatchFeature, streams: Streams, tokens: list[int]) -> dict[str, Any]:
        inputs = copy(clean)
        ids = torch.tensor([tokens])
        inputs.update(input_ids=ids, attention_mask=torch.ones_like(ids))
        for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():  # what follows the media is text, type 0
            inputs[name] = pad(inputs[name], (0, len(tokens) - _length(clean)))
        for (modality, names), state in zip(STREAM_INPUTS.items(), streams, strict=True):
            if state and state != "clean":
                if not (present := inputs.keys() & names):
                    raise InputError(f"This model's {modality} input is not one that {state} can be applied to.")
                inputs.update({name: distorter(state, [inputs[name]])(inputs[name]) for name in present})
        on_device = dict(inputs.to(self.device, dtype=self.network.dtype))
        if streams.video == "masking":
            for name in on_device.keys() & STREAM_INPUTS["image"]:
                # SmolVLM takes a frame of nothing but zeros for padding, and drops it.
                on_device[name][..., 0, 0] = torch.finfo(self.network.dtype).tiny
        return on_device

    def _encoding_once(self, streams: Streams, encoded: Encoded) -> Forwards:
        encoders = {
            (kind, state): self.network.get_encoder(kind)
            for kind, state in zip(STREAM_INPUTS, streams, strict=True)
            if state
        }
        return {
            encoder: _remembering(encoder, encoded[key])
            for key, encoder in encoders.items()
            if encoder is not self.network
        }


class _CalledOnce:
    """One part of a processor, such as its video processor, that repeats its first output."""

    def __init__(self, part: Any) -> None:
        self._part = part
        self._output = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._output is None:
            self._output = self._part(*args, **kwargs)
        return copy(self._output)  # the processor goes on to remove some of its entries


def _modalities(config: PreTrainedConfig, processor: ProcessorMixin) -> tuple[bool, bool]:
    """Whether the model takes video, and whether audio. Sizes with no audio encoder may share a family's processor."""
    parts = processor.get_attributes()
    takes_audio = "feature_extractor" in parts or "audio_processor" in parts
    return "video_processor" in parts, takes_audio and getattr(config, "audio_config", True) is not None


def _given(media: ChatMedia, indices: list[int], process: Process) -> Given:
    clip = media.clip
    video, audio, text = (process(*streams)[1] for streams in ((True, False), (False, True), (False, False)))
    pixels = video.get("pixel_values_videos", video.get("pixel_values"))
    size = media.frames[indices[0]].shape[:2] if indices else clip.size
    if indices and pixels.ndim > 3:  # otherwise they are patches, and do not show the size
        size = tuple(pixels.shape[-2:])
    notes = media.notes
    if len(indices) < len(media.indices):
        notes += (f"frames cut from {len(media.indices)} to fit the context",)
    return Given(
        frame_times=tuple(index / (clip.frame_rate or 1) for index in indices),
        frame_size=size,
        video_tokens=_length(video) - _length(text),
        audio_seconds=0 if media.audio is None else clip.audio_duration,
        audio_tokens=_length(audio) - _length(text),
        notes=notes,
    )


def _video_items(media: ChatMedia, indices: list[int]) -> Items:
    pixels = torch.from_numpy(np.stack([media.frames[index] for index in indices])).permute(0, 3, 1, 2)
    if media.clip.is_still:
        return {"image": {"images": [[pixels[0]]], **media.video_options}}
    video = {"videos": [[pixels]], "video_metadata": [_metadata(media.clip, indices)], "do_sample_frames": False}
    return {"video": video | media.video_options}


def _metadata(clip: Clip, indices: list[int] | None = None) -> VideoMetadata:
    height, width = clip.size
    duration = clip.frame_count / clip.frame_rate
    return VideoMetadata(clip.frame_count, clip.frame_rate, width, height, duration, frames_indices=indices)


def _length(inputs: BatchFeature) -> int:
    return inputs["input_ids"].shape[1]


def _remembering(encoder: torch.nn.Module, outputs: list[Any]) -> Callable[..., Any]:
    """The encoder's nth call returns the nth of `outputs`, so the second branch with a stream does not encode it."""
    stock = encoder.forward
    calls = count()

    def forward(*args: Any, **kwargs: Any) -> Any:
        if (call := next(calls)) == len(outputs):
            outputs.append(stock(*args, **kwargs))
        return copy(outputs[call])  # the model goes on to overwrite its fields

    return forward
