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

from madlib.adapters.adapter import Adapter, PreparedClip
from madlib.adapters.devices import input_device
from madlib.adapters.given import Given
from madlib.adapters.kv_cache import KVCache
from madlib.adapters.prompt import PLACEHOLDER, BranchPrompt
from madlib.adapters.videollama2 import recipe
from madlib.adapters.videollama2.towers import SIGLIP_PATCH, is_tower_tensor, load_towers
from madlib.common.errors import InputError
from madlib.distortion import Streams, distorter
from madlib.media import Clip
from madlib.media.sampling import shrunk
from madlib.options import Frames, History

TAGS = {"video": "<video>", "audio": "<audio>"}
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
    track: Tensor  # the filterbank for the branches that also have the video
    alone: Tensor  # and for those that do not


class VideoLlama2Adapter(Adapter[VideoLlama2Media]):
    network_class = Qwen2ForCausalLM
    model_type = "videollama2_qwen2"
    fewest_frames = 2
    tower_parameters = 900_000_000  # of the published checkpoint

    def __init__(self, network: PreTrainedModel, tokenizer: Any) -> None:
        # The makers cut the text at a tag and tokenise each side alone, which is what a special token does.
        tokenizer.add_tokens(list(TAGS.values()), special_tokens=True)
        super().__init__(network, tokenizer)
        self.media_token_ids = {stream: {tokenizer.convert_tokens_to_ids(tag)} for stream, tag in TAGS.items()}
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
        return {"frames": self._frames, "frame_side": recipe.FRAME_SIDE, "sound_seconds": recipe.AUDIO_SECONDS}

    def render(self, media: Sequence[str], question: str, system: str | None = None, history: History = ()) -> str:
        chat = [
            {"role": message["role"], "content": "".join(map(_as_text, message["content"]))}
            for message in self.conversation(media, question, system, history)
        ]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def read(self, clip: Clip, budget: int, frames: Frames = Frames()) -> VideoLlama2Media:
        count = self._frame_count(clip, frames) if clip.has_video else 0
        video_tokens = count // 2 * TOKENS_PER_PAIR
        if video_tokens + recipe.AUDIO_TOKENS + self._template_tokens > budget:
            raise InputError(f"The question and its answer leave no room for {count} frames in this model's context.")
        times = tuple(index / (clip.frame_rate or 1) for index in recipe.frame_indices(clip.frame_count, count))
        decoded = clip.iter_frames(times) if times else ()
        pixels = np.array([recipe.stretched(shrunk(frame, frames.max_pixels)) for frame in decoded])

        # A clip without audio is given tokens of silence, as by the makers' code.
        track = alone = np.zeros(0)
        seconds = min(clip.audio_duration, recipe.AUDIO_SECONDS)
        notes = []
        if clip.has_audio:
            audio = clip.sound(clip.audio_rate)
            alone = recipe.file_audio(audio, clip.audio_rate)
            if times:
                track, seconds = recipe.track_audio(audio, clip.audio_rate)
            whole = f"of the audio's {clip.audio_duration:.0f} s"
            if times and clip.audio_duration > (recipe.WINDOWS + 1) * recipe.WINDOW_SECONDS:
                notes.append(f"with the video it takes {recipe.WINDOWS} parts of {recipe.WINDOW_SECONDS} s {whole}")
            if clip.audio_duration > recipe.AUDIO_SECONDS:
                notes.append(f"without the video it takes the middle {recipe.AUDIO_SECONDS} s {whole}")
        size = (recipe.FRAME_SIDE, recipe.FRAME_SIDE) if times else (0, 0)
        given = Given(times, size, video_tokens, seconds, recipe.AUDIO_TOKENS, tuple(notes))
        track_features = recipe.normalised(recipe.filterbank(track))
        alone_features = recipe.normalised(recipe.filterbank(alone)) if clip.has_audio else track_features
        return VideoLlama2Media(given, pixels, track_features, alone_features)

    def arrange(self, media: VideoLlama2Media, system: str | None = None) -> PreparedClip:
        encode_video = cache(partial(self._encode_video, media.frames))
        encode_audio = cache(self._encode_audio)
        # The video comes first, so a branch with no audio takes the start of the KV cache of one that has both.
        with_audio: dict[str | None, KVCache] = {}

        def make_prompt(streams: Streams) -> BranchPrompt:
            kinds = [kind for kind, state in zip(TAGS, streams, strict=True) if state][:1]  # one tag stands for both
            [video_id], [audio_id] = self.media_token_ids.values()
            placeholders = [video_id] * (media.given.video_tokens if streams.video else 0)
            placeholders += [audio_id] * (recipe.AUDIO_TOKENS if streams.audio else 0)
            template = self.tokenizer.encode(self.render(kinds, PLACEHOLDER, system))
            tokens = [
                token for item in template for token in (placeholders if item in (video_id, audio_id) else [item])
            ]

            @torch.no_grad()
            def inputs(tokens: list[int]) -> dict[str, Tensor]:
                filterbank = media.track if streams.video else media.alone
                video = encode_video(streams.video) if streams.video else None
                audio = encode_audio(filterbank, streams.audio) if streams.audio else None
                return self.embedded(tokens, torch.arange(len(tokens))[None], video, audio)

            def prefill(length: int) -> KVCache:
                if not streams.audio and streams.video in with_audio:
                    return with_audio[streams.video].truncated(length)
                kv_cache = self.decoder.prefill(inputs(tokens), length)
                if streams.video and streams.audio:
                    with_audio[streams.video] = kv_cache
                return kv_cache

            return self.branch_prompt(kinds, system, tokens, inputs, prefill)

        return PreparedClip(media.given, make_prompt)

    def _frame_count(self, clip: Clip, frames: Frames) -> int:
        count = self._frames
        if frames.fps and not clip.is_still:
            count = max(round(clip.frame_count / clip.frame_rate * frames.fps), 2)
        return min(count, frames.max_frames or count) // 2 * 2

    def _encode_video(self, frames: np.ndarray, state: str) -> Tensor:
        pixels = distorter(state, frames)(recipe.pixel_values(frames))
        return self.network.towers.encode_video(pixels.to(self.device, self.network.dtype))

    def _encode_audio(self, filterbank: Tensor, state: str) -> Tensor:
        features = distorter(state, [filterbank])(filterbank)
        return self.network.towers.encode_audio(features.to(self.device, self.network.dtype))


def _as_text(item: dict[str, str]) -> str:
    return item["text"] if item["type"] == "text" else TAGS[item["type"]] + "\n"
