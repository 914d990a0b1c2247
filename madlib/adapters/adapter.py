"""What decoding needs of a model: to lay a clip out as one prompt for each branch."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from transformers import AutoConfig, AutoProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from madlib.adapters.devices import input_device
from madlib.adapters.given import Given
from madlib.adapters.kv_cache import KVCache
from madlib.adapters.packed import PackedDecoder
from madlib.adapters.prompt import BranchPrompt, Inputs, special_tokens
from madlib.adapters.shortcuts import onednn_linears
from madlib.common.errors import InputError
from madlib.distortion import BRANCHES, Streams, branch_streams
from madlib.extraction import MODALITY_WORDS
from madlib.media import Clip
from madlib.options import Frames, History, Prompt, check_distortion

ROOM_STEP = 512  # context is set aside for text in steps of this, so that most questions share one fit of a clip

Media = TypeVar("Media")  # a clip's decoded frames and audio, in whatever form an adapter likes

logger = logging.getLogger("madlib")


class PreparedClip:
    """A clip as one model takes it. Branches that hold the same streams share one prompt, made on first use."""

    def __init__(self, given: Given, make_prompt: Callable[[Streams], BranchPrompt]) -> None:
        self.given = given
        self._prompt = cache(make_prompt)

    def prompt(self, branch: str, distortion: str = "removal") -> BranchPrompt:
        if branch not in BRANCHES:
            raise InputError(f"There is no branch {branch!r}. Choose from {', '.join(BRANCHES)}.")
        check_distortion(distortion)
        has_video, has_audio = bool(self.given.frame_times), bool(self.given.audio_tokens)
        return self._prompt(branch_streams(branch, distortion, has_video, has_audio))


class Adapter(ABC, Generic[Media]):
    network_class: Any
    model_type = ""  # of its family, as in config.json. The general adapter has none.
    tower_parameters = 0  # of encoders that `network_class` does not hold
    takes_video = True
    takes_audio = True
    fewest_frames = 1
    fewest_pixels = 1
    system_prompt: str | None = None

    def __init__(self, network: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.network, self.processor = network, processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.device = input_device(network)
        self.decoder = PackedDecoder(network)
        self.faster_linears = onednn_linears(network)
        config = network.get_decoder().config
        self.context: int = config.max_position_embeddings
        self.layer_count: int = config.num_hidden_layers
        stated = network.generation_config.eos_token_id
        self.end_tokens = {self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])} - {None}
        self.media_token_ids = _media_token_ids(network.config)
        self.text_only_caches: dict[str | None, KVCache] = {}  # by system prompt: they are the same for every clip
        self._token_texts: dict[int, str] = {}
        self._remembered_render = lru_cache(64)(self.render)  # each clip and each method asks for the same few
        self.choice_tokens = lru_cache(256)(self._choice_tokens)
        self._warned_of_a_stream = False

    @classmethod
    def read_description(cls, name: str, source: str, hub: dict[str, Any]) -> tuple[PreTrainedConfig, Any]:
        """The config and the processor."""
        config = AutoConfig.from_pretrained(source, trust_remote_code=False, **hub)
        return config, AutoProcessor.from_pretrained(source, trust_remote_code=False, **hub)

    @classmethod
    def check_supported(cls, name: str, config: PreTrainedConfig, processor: Any) -> None:
        """Refuse a model that cannot be run exactly, before its weights are fetched."""

    @classmethod
    def empty_network(cls, config: PreTrainedConfig) -> PreTrainedModel:
        """The network without its weights, to count them."""
        build = getattr(cls.network_class, "from_config", None) or cls.network_class._from_config
        return build(deepcopy(getattr(config, "thinker_config", config)))

    @classmethod
    def load_network(cls, source: str, config: PreTrainedConfig, hub: dict[str, Any], /, **options: Any) -> Any:
        """The network, and transformers' report on its tensors."""
        return cls.network_class.from_pretrained(
            source, trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )

    @abstractmethod
    def read(self, clip: Clip, budget: int, frames: Frames = Frames()) -> Media:
        """Decode what the model takes of a clip, within `budget` tokens, or refuse the clip.

        It may run in another thread while the model is busy, so it uses neither the network nor the tokenizer.
        """

    @abstractmethod
    def arrange(self, media: Media, system: str | None = None) -> PreparedClip:
        """Lay what `read` gave out as prompts. The network runs later, and only for the branches that are used."""

    @property
    @abstractmethod
    def media_settings(self) -> dict[str, Any]:
        """How frames and audio are chosen by default, as plain values for a run to keep."""

    def check_frames(self, frames: Frames) -> None:
        """Refuse limits that no clip could meet."""
        if frames.max_frames and frames.max_frames < self.fewest_frames:
            raise InputError(f"This model takes at least {self.fewest_frames} frames, so max_frames cannot be less.")
        if frames.max_pixels and frames.max_pixels < self.fewest_pixels:
            raise InputError(f"This model takes at least {self.fewest_pixels} pixels, so max_pixels cannot be less.")

    def budget(self, text: str, max_new_tokens: int, prompt: Prompt = Prompt()) -> int:
        """The tokens that are left for a clip beside this text, its answer, and any system prompt and earlier turns."""
        text_tokens = len(self.tokenizer.encode(text, split_special_tokens=True, verbose=False))
        if prompt.system is not None or prompt.history:
            text_tokens += self._added_tokens(prompt)
        room = math.ceil((text_tokens + max_new_tokens) / ROOM_STEP) * ROOM_STEP
        if room >= self.context:
            raise InputError(
                f"A question of {text_tokens:,} tokens and an answer of up to {max_new_tokens:,} leave no room for "
                f"the clip in this model's context of {self.context:,}."
            )
        return self.context - room

    def prepare(self, clip: Clip, media: Media, system: str | None = None) -> PreparedClip:
        """`arrange`, with a word on any stream or track of the clip that the model is not given."""
        has_stream = {"video": clip.has_video, "audio": clip.has_audio}
        if (missing := self.missing_modality) and has_stream[missing]:
            if not all(has_stream.values()):
                raise InputError(f"This model takes no {missing}, and {clip.name} has nothing else.")
            if not self._warned_of_a_stream:
                logger.warning("This model takes no %s, so it ignores the %s of every clip.", missing, missing)
                self._warned_of_a_stream = True
        prepared = self.arrange(media, system)
        tracks = [note for stream, note in clip.tracks.items() if stream in prepared.given.streams]
        prepared.given = replace(prepared.given, notes=(*prepared.given.notes, *tracks))
        return prepared

    @cached_property
    def modality_tokens(self) -> list[int]:
        """The tokens that begin the answers "both", "video" and "audio"."""
        return [self.tokenizer.encode(word, add_special_tokens=False)[0] for word in MODALITY_WORDS]

    @property
    def missing_modality(self) -> str | None:
        """The one of MODALITY_WORDS that this model has no encoder for."""
        if not self.takes_video:
            return "video"
        return None if self.takes_audio else "audio"

    @property
    def hides_positions(self) -> bool:
        """Whether it takes both streams, and its config does not say which tokens are whose."""
        return not self.missing_modality and len(self.media_token_ids) < 2

    def output_head(self, states: Tensor, norm: bool) -> Tensor:
        """States as float32 logits. With `norm`, as the model makes them of its last layer's."""
        decoder, head = self.network.get_decoder(), self.network.get_output_embeddings()
        logits = head(decoder.norm(states) if norm else states)
        if norm and (cap := getattr(decoder.config, "final_logit_softcapping", None)):  # Gemma
            logits = (logits / cap).tanh() * cap
        return logits.float().to(states.device)

    def _choice_tokens(self, choice: str) -> list[int]:
        """Its one-token spellings, in any case and with a leading space or none. Failing those, its first token."""
        cases = dict.fromkeys([choice.title(), choice.lower(), choice.upper(), choice])
        spelt = self.tokenizer([space + case for space in ("", " ") for case in cases], add_special_tokens=False)
        whole = {tokens[0] for tokens in spelt["input_ids"] if len(tokens) == 1} - {self.tokenizer.unk_token_id}
        return sorted(whole) or spelt["input_ids"][0][:1]

    def text(self, tokens: Sequence[int]) -> str:
        """An answer as the user sees it."""
        spoken = [token for token in tokens if token not in self.end_tokens]
        return self.tokenizer.decode(spoken, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        """Each token as an answer of one token."""
        self._token_texts |= {token: self.text([token]) for token in tokens if token not in self._token_texts}
        return [self._token_texts[token] for token in tokens]

    def conversation(
        self, media: Sequence[str], question: str, system: str | None = None, history: History = ()
    ) -> list[dict[str, Any]]:
        """The chat's messages. The first user turn begins with items of the kinds in `media`."""

        def message(role: str, text: str) -> dict[str, Any]:
            return {"role": role, "content": [{"type": "text", "text": text}]}

        messages = []
        for asked, answered in history:
            messages += [message("user", asked), message("assistant", answered)]
        messages.append(message("user", question))
        messages[0]["content"][:0] = [{"type": kind} for kind in media]
        system = self.system_prompt if system is None else system
        return [message("system", system), *messages] if system else messages

    def render(self, media: Sequence[str], question: str, system: str | None = None, history: History = ()) -> str:
        chat = self.conversation(media, question, system, history)
        return self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def branch_prompt(
        self,
        media: Sequence[str],
        system: str | None,
        tokens: list[int],
        inputs: Inputs,
        prefill: Callable[[int], KVCache] | None = None,
    ) -> BranchPrompt:
        """For `arrange` to call. The default `prefill` runs the network on `inputs`."""

        def kv_cache(length: int) -> KVCache:
            if not media and system in self.text_only_caches:
                return self.text_only_caches[system]
            made = prefill(length) if prefill else self.decoder.prefill(inputs(tokens), length)
            if not media:
                self.text_only_caches = {system: made}  # only the latest, or trying many would fill the memory
            return made

        def render(question: str, history: History) -> str:
            return self._remembered_render(tuple(media), question, system, history)

        return BranchPrompt(self.tokenizer, render, tokens, self.media_token_ids, inputs, kv_cache)

    def embedded(
        self, tokens: list[int], positions: Tensor, video: Tensor | None, audio: Tensor | None
    ) -> dict[str, Tensor]:
        """The network's inputs, with each stream's features, [tokens, width], in place of its placeholder tokens."""
        ids = torch.tensor([tokens], device=self.device)
        embeddings = self.network.get_input_embeddings()(ids)
        for stream, features in (("video", video), ("audio", audio)):
            if features is not None:
                places = [place for place, token in enumerate(tokens) if token in self.media_token_ids[stream]]
                embeddings[0, places[: len(features)]] = features.to(embeddings)  # later ones are the model's own words
        return {
            "inputs_embeds": embeddings,
            "position_ids": positions.to(ids.device),
            "attention_mask": torch.ones_like(ids),
        }

    def _added_tokens(self, prompt: Prompt) -> int:
        """How much longer the system prompt and the earlier turns make the chat."""
        texts = [prompt.system or "", *(text for turn in prompt.history for text in turn)]
        for token in special_tokens(self.tokenizer).values():
            if any(token in text for text in texts):
                raise InputError(f"A system prompt or an earlier turn holds {token}, a special token of this model.")
        usual = self.tokenizer.encode(self.render([], "?"))
        ours = self.tokenizer.encode(self.render([], "?", prompt.system, prompt.history), verbose=False)
        return max(len(ours) - len(usual), 0)


def _media_token_ids(config: PreTrainedConfig) -> dict[str, set[int]]:
    names = {"video": ("video_token_id", "image_token_id"), "audio": ("audio_token_id",)}
    ids = {stream: {getattr(config, name, None) for name in names[stream]} - {None} for stream in names}
    return {stream: found for stream, found in ids.items() if found}  # type: ignore[misc]
