"""The general adapter: a transformers chat model that takes video, sound or both, through its own processor."""

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count, product
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import AutoModelForMultimodalLM, BatchFeature, PreTrainedConfig, PreTrainedModel, ProcessorMixin
from transformers.video_utils import VideoMetadata

from madlib.answer import Given
from madlib.distortion import Streams, distorter
from madlib.errors import InputError
from madlib.extraction import MODALITY_WORDS
from madlib.media import SAMPLE_RATE, Clip, too_long
from madlib.media.sampling import evenly
from madlib.models.adapter import Adapter, PreparedClip
from madlib.models.packed import Prefix
from madlib.models.prompt import PLACEHOLDER, Prompt
from madlib.models.shortcuts import Forwards, replaced

DEFAULT_FRAMES = 16  # for a processor that states neither a count nor a rate
FEWEST_SOUND_TOKENS = 6  # a second; no model that we know of takes fewer
PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
# Each stream's encoder, and the names that processors give its preprocessed tensor.
STREAM_INPUTS = {"image": ("pixel_values", "pixel_values_videos"), "audio": ("input_features", "input_values")}

Items = dict[str, dict[str, Any]]  # each item of the user turn: its kind, and the processor's arguments for it
Encoded = dict[tuple[str, str], list[Any]]  # an encoder's outputs, by modality and the state of its stream


@dataclass
class ChatMedia:
    clip: Clip
    budget: int
    indices: list[int]
    frames: dict[int, np.ndarray]
    sound: np.ndarray | None
    # For an adapter that has fitted the frames itself.
    size: tuple[int, int] | None = None
    picture_options: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class ChatAdapter(Adapter[ChatMedia]):
    network_class: Any = AutoModelForMultimodalLM

    def __init__(self, network: PreTrainedModel, processor: ProcessorMixin) -> None:
        super().__init__(network, processor)
        self.sees, self.hears = _senses(network.config, processor)
        self._longest_heard = 0.0

    @classmethod
    def read_description(cls, name: str, source: str, hub: dict[str, Any]) -> tuple[PreTrainedConfig, Any]:
        config, processor = super().read_description(name, source, hub)
        cls.check_supported(name, config, processor)
        return config, processor

    @classmethod
    def check_supported(cls, name: str, config: PreTrainedConfig, processor: ProcessorMixin) -> None:
        if not any(_senses(config, processor)):
            raise InputError(f"{name} is not supported: it takes neither video nor sound.")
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
        space = " " * answered.startswith(f"{self.render([], '?')} {PLACEHOLDER}")
        return [self.tokenizer.encode(space + word, add_special_tokens=False)[0] for word in MODALITY_WORDS]

    @property
    def media_settings(self) -> dict[str, Any]:
        sampler = getattr(self.processor, "video_processor", None)
        return {"frames": getattr(sampler, "num_frames", None), "frame_rate": getattr(sampler, "fps", None)}

    def read(self, clip: Clip, budget: int) -> ChatMedia:
        if self.hears and clip.sound_duration > budget / FEWEST_SOUND_TOKENS:  # before hours of it are decoded
            raise too_long(clip, "its sound would overflow this model's context")
        indices = self._frame_indices(clip) if clip.has_video and self.sees else []
        times = {index: index / (clip.frame_rate or 1) for index in indices}
        frames = dict(zip(times, clip.iter_frames(list(times.values())), strict=True)) if times else {}
        return ChatMedia(clip, budget, indices, frames, clip.sound() if clip.has_audio and self.hears else None)

    def arrange(self, media: ChatMedia) -> PreparedClip:
        clip, indices = media.clip, media.indices
        if media.sound is not None and not self._hears_to_the_end(clip.sound_duration):
            raise too_long(clip, "this model's processor would cut the sound short")
        sound: Items = {} if media.sound is None else {"audio": {"audio": [media.sound]}}
        while True:
            picture = _picture(media, indices) if indices else {}
            whole = self.process(picture | sound)
            if (length := _length(whole)) <= media.budget:
                break
            if len(indices) <= 2:
                raise too_long(clip, f"it takes {length:,} tokens, and this model has room for {media.budget:,}")
            indices = evenly(media.indices, max(len(indices) * media.budget // length, 2))

        # By whether a prompt holds the picture, and whether the sound.
        items = {(p, s): (picture if p else {}) | (sound if s else {}) for p, s in product((True, False), repeat=2)}
        kinds, held = {key: self.kinds(value) for key, value in items.items()}, (bool(picture), bool(sound))
        others = set(product({held[0], False}, {held[1], False})) - {held}
        inputs = {held: whole} | {key: self.process(items[key]) for key in others}
        pixels, text = whole.get("pixel_values_videos", whole.get("pixel_values")), _length(inputs[False, False])
        given = Given(
            frame_times=tuple(index / (clip.frame_rate or 1) for index in indices),
            frame_size=media.size or (tuple(pixels.shape[-2:]) if picture and pixels.ndim > 3 else clip.size),
            picture_tokens=_length(inputs[True, False]) - text if picture else 0,
            sound_seconds=clip.sound_duration if sound else 0,
            sound_tokens=_length(inputs[False, True]) - text if sound else 0,
            notes=media.notes
            + (f"frames cut from {len(media.indices)} to fit the context",) * (len(indices) < len(media.indices)),
        )
        encoded: Encoded = defaultdict(list)

        def make_prompt(streams: Streams) -> Prompt:
            key = bool(streams.picture), bool(streams.sound)
            tokens, extended = inputs[key]["input_ids"][0].tolist(), partial(self._inputs, inputs[key], streams)

            def prefill(length: int) -> Prefix:
                with replaced(self._encoding_once(streams, encoded)):
                    return self.decoder.prefill(extended(tokens), length)

            return self.prompt(kinds[key], tokens, extended, prefill)

        return PreparedClip(given, make_prompt)

    def kinds(self, items: Items) -> list[str]:
        """The items that the chat template is told of."""
        return list(items)

    def process(self, items: Items, **options: Any) -> BatchFeature:
        text = self.render(self.kinds(items), PLACEHOLDER)
        options |= {name: value for item in items.values() for name, value in item.items()}
        has_start = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        if "audio" in items:
            options["sampling_rate"] = SAMPLE_RATE
        return self.processor(text=[text], add_special_tokens=not has_start, return_tensors="pt", **options)

    def _frame_indices(self, clip: Clip) -> list[int]:
        if clip.is_still:
            return [0]
        sampler = self.processor.video_processor
        most, rate = getattr(sampler, "num_frames", None), getattr(sampler, "fps", None)
        if not most and not rate:
            return evenly(range(clip.frame_count), DEFAULT_FRAMES)
        indices = sampler.sample_frames(_metadata(clip), num_frames=most and min(most, clip.frame_count), fps=rate)
        return [int(index) for index in indices] or [0]

    def _hears_to_the_end(self, seconds: float) -> bool:
        """Many processors cut a sound at 30 s without a word, and state that limit nowhere in common. So we test."""
        if seconds > self._longest_heard:
            silence = np.zeros(round(seconds * SAMPLE_RATE), np.float32)
            late_noise = silence.copy()
            late_noise[-SAMPLE_RATE // 10 :: 7] = 0.5
            first, second = (self.process({"audio": {"audio": [sound]}}) for sound in (silence, late_noise))
            if all(torch.equal(value, second[name]) for name, value in first.items() if torch.is_tensor(value)):
                return False
            self._longest_heard = seconds
        return True

    def _inputs(self, clean: BatchFeature, streams: Streams, tokens: list[int]) -> dict[str, Any]:
        inputs, ids = copy(clean), torch.tensor([tokens])
        inputs.update(input_ids=ids, attention_mask=torch.ones_like(ids))
        for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():  # what follows the media is text, type 0
            inputs[name] = pad(inputs[name], (0, len(tokens) - _length(clean)))
        for (modality, names), state in zip(STREAM_INPUTS.items(), streams, strict=True):
            if state and state != "clean":
                if not (present := inputs.keys() & names):
                    raise InputError(f"This model's {modality} input is not one that {state} can be applied to.")
                inputs.update({name: distorter(state, [inputs[name]])(inputs[name]) for name in present})
        return dict(inputs.to(self.device, dtype=self.network.dtype))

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


def _senses(config: PreTrainedConfig, processor: ProcessorMixin) -> tuple[bool, bool]:
    """Whether the model sees, and whether it hears. A family may share a processor with sizes that cannot hear."""
    parts = processor.get_attributes()
    takes_sound = "feature_extractor" in parts or "audio_processor" in parts
    return "video_processor" in parts, takes_sound and getattr(config, "audio_config", True) is not None


def _picture(media: ChatMedia, indices: list[int]) -> Items:
    pixels = torch.from_numpy(np.stack([media.frames[index] for index in indices])).permute(0, 3, 1, 2)
    if media.clip.is_still:
        return {"image": {"images": [[pixels[0]]], **media.picture_options}}
    film = {"videos": [[pixels]], "video_metadata": [_metadata(media.clip, indices)], "do_sample_frames": False}
    return {"video": film | media.picture_options}


def _metadata(clip: Clip, indices: list[int] | None = None) -> VideoMetadata:
    height, width = clip.size
    duration = clip.frame_count / clip.frame_rate
    return VideoMetadata(clip.frame_count, clip.frame_rate, width, height, duration, frames_indices=indices)


def _length(inputs: BatchFeature) -> int:
    return inputs["input_ids"].shape[1]


def _remembering(encoder: torch.nn.Module, outputs: list[Any]) -> Callable[..., Any]:
    """The encoder's nth call returns the nth of `outputs`, so the second branch with a stream does not encode it."""
    stock, calls = encoder.forward, count()

    def forward(*args: Any, **kwargs: Any) -> Any:
        if (call := next(calls)) == len(outputs):
            outputs.append(stock(*args, **kwargs))
        return copy(outputs[call])  # the model goes on to overwrite its fields

    return forward
