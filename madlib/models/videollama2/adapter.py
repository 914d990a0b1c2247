"""The adapter for VideoLLaMA2.1-AV: video tokens, then audio tokens, in a plain Qwen2."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, Qwen2Config, Qwen2ForCausalLM

from madlib.answer import Given
from madlib.distortion import Streams, distorter
from madlib.errors import InputError
from madlib.media import Clip
from madlib.models.adapter import Adapter, PreparedClip
from madlib.models.devices import input_device
from madlib.models.packed import Prefix
from madlib.models.prompt import PLACEHOLDER, Prompt
from madlib.models.videollama2 import recipe
from madlib.models.videollama2.towers import SIGLIP_PATCH, is_tower_tensor, load_towers

TAGS = ("<video>", "<audio>")
TOKENS_PER_PAIR = (recipe.FRAME_SIDE // SIGLIP_PATCH // 2) ** 2
ARCHITECTURE = {
    "mm_projector_type": "stc_connector_v35",
    "mm_projector_a_type": "mlp2x_gelu",
    "mm_vision_select_layer": -2,
    "mm_vision_select_feature": "patch",
}


@dataclass
class VideoLlama2Media:
    given: Given
    frames: np.ndarray
    track: Tensor  # the filterbank that goes with the picture
    alone: Tensor  # the one that does not


class VideoLlama2Adapter(Adapter[VideoLlama2Media]):
    network_class = Qwen2ForCausalLM
    tower_parameters = 900_000_000  # of the published checkpoint

    def __init__(self, network: PreTrainedModel, tokenizer: Any) -> None:
        # The makers cut the text at a tag and tokenise each side alone, which is what a special token does.
        tokenizer.add_tokens(list(TAGS), special_tokens=True)
        super().__init__(network, tokenizer)
        self.picture_marks, self.sound_marks = ((mark,) for mark in tokenizer.convert_tokens_to_ids(list(TAGS)))
        self.end_tokens = {tokenizer.eos_token_id}
        self._frames = getattr(network.config, "num_frames", 8)
        self._template_tokens = len(tokenizer.encode(self.render(["video"], PLACEHOLDER)))

    @classmethod
    def read_description(cls, name: str, source: str, hub: dict[str, Any]) -> tuple[PreTrainedConfig, Any]:
        stated, _ = PreTrainedConfig.get_config_dict(source, **hub)
        if "mm_audio_tower" not in stated:
            raise InputError(f"{name} is not supported: it has no audio tower. Use VideoLLaMA2.1-7B-AV.")
        for key, value in ARCHITECTURE.items():
            if stated.get(key, value) != value:
                raise InputError(f"{name} is not supported: its {key} is {stated[key]!r}, not {value!r}.")
        config = Qwen2Config.from_dict(stated | {"model_type": Qwen2Config.model_type})
        return config, AutoTokenizer.from_pretrained(
            source, config=config, model_max_length=2**31, trust_remote_code=False, **hub
        )

    @classmethod
    def load_network(cls, source: str, config: PreTrainedConfig, hub: dict[str, Any], /, **options: Any) -> Any:
        network, report = super().load_network(source, config, hub, **options | {"config": config})
        if unexpected := [name for name in report["unexpected_keys"] if not is_tower_tensor(name)]:
            raise InputError(f"The checkpoint {source} has the unexpected tensor {min(unexpected)}.")
        if not Path(source).is_dir():
            source = snapshot_download(source, allow_patterns="model*.safetensors*", **hub)
        network.towers = load_towers(Path(source), config.hidden_size).to(input_device(network), network.dtype)
        return network, report

    @property
    def media_settings(self) -> dict[str, Any]:
        return {"frames": self._frames, "frame_side": recipe.FRAME_SIDE, "sound_seconds": recipe.HEARD_SECONDS}

    def render(self, media: Sequence[str], question: str) -> str:
        chat = [{"role": "user", "content": "".join(f"<{kind}>\n" for kind in media) + question}]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def read(self, clip: Clip, budget: int) -> VideoLlama2Media:
        picture_tokens = self._frames // 2 * TOKENS_PER_PAIR * clip.has_video
        if picture_tokens + recipe.SOUND_TOKENS + self._template_tokens > budget:
            raise InputError("The question and its answer leave no room for the clip in this model's context.")
        indices = recipe.frame_indices(clip.frame_count, self._frames) if clip.has_video else []
        times = tuple(index / (clip.frame_rate or 1) for index in indices)
        frames = np.array([recipe.stretched(frame) for frame in (clip.iter_frames(times) if times else ())])

        # A clip without sound is given tokens of silence, as by the makers' code.
        track = alone = np.zeros(0)
        seconds, notes = min(clip.sound_duration, recipe.HEARD_SECONDS), []
        if clip.has_audio:
            sound, whole = clip.sound(clip.sound_rate), f"of the sound's {clip.sound_duration:.0f} s"
            alone = recipe.file_sound(sound, clip.sound_rate)
            if times:
                track, seconds = recipe.track_sound(sound, clip.sound_rate)
            if times and clip.sound_duration > (recipe.WINDOWS + 1) * recipe.WINDOW_SECONDS:
                notes.append(f"with the picture it hears {recipe.WINDOWS} parts of {recipe.WINDOW_SECONDS} s {whole}")
            if clip.sound_duration > recipe.HEARD_SECONDS:
                notes.append(f"without the picture it hears the middle {recipe.HEARD_SECONDS} s {whole}")
        size = (recipe.FRAME_SIDE * clip.has_video,) * 2
        given = Given(times, size, picture_tokens, seconds, recipe.SOUND_TOKENS, tuple(notes))
        filterbanks = [recipe.normalised(recipe.filterbank(sound)) for sound in [track, alone][: 1 + clip.has_audio]]
        return VideoLlama2Media(given, frames, filterbanks[0], filterbanks[-1])

    def arrange(self, media: VideoLlama2Media) -> PreparedClip:
        see, hear = cache(partial(self._see, media.frames)), cache(self._hear)
        # Each picture's cache is computed with the sound that follows it, and cut short for the branch that has none.
        with_sound: dict[str | None, Prefix] = {}

        def make_prompt(streams: Streams) -> Prompt:
            kinds = ["video"] if streams.picture else ["audio"] if streams.sound else []
            marks = self.picture_marks * (media.given.picture_tokens if streams.picture else 0)
            marks += self.sound_marks * (recipe.SOUND_TOKENS if streams.sound else 0)
            tags = self.picture_marks + self.sound_marks
            template = self.tokenizer.encode(self.render(kinds, PLACEHOLDER))
            tokens = [token for item in template for token in (marks if item in tags else [item])]

            @torch.inference_mode()
            def inputs(tokens: list[int]) -> dict[str, Tensor]:
                picture = see(streams.picture) if streams.picture else None
                sound = hear(media.track if streams.picture else media.alone, streams.sound) if streams.sound else None
                return self.embedded(tokens, torch.arange(len(tokens))[None], picture, sound)

            def prefill(length: int) -> Prefix:
                if not streams.sound and streams.picture in with_sound:
                    return with_sound[streams.picture].head(length)
                prefix = self.decoder.prefill(inputs(tokens), length)
                if streams.picture and streams.sound:
                    with_sound[streams.picture] = prefix
                return prefix

            return self.prompt(kinds, tokens, inputs, prefill)

        return PreparedClip(media.given, make_prompt)

    def _see(self, frames: np.ndarray, state: str) -> Tensor:
        pixels = distorter(state, frames)(recipe.pixel_values(frames))
        return self.network.towers.see(pixels.to(self.device, self.network.dtype))

    def _hear(self, filterbank: Tensor, state: str) -> Tensor:
        features = distorter(state, [filterbank])(filterbank)
        return self.network.towers.hear(features.to(self.device, self.network.dtype))
