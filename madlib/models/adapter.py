"""What decoding needs of a model: lay a clip out as one prompt per branch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from transformers import AutoConfig, AutoProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from madlib.answer import Given
from madlib.distortion import BRANCHES, Streams, branch_streams
from madlib.errors import InputError
from madlib.extraction import MODALITY_WORDS
from madlib.media import Clip
from madlib.models.devices import input_device
from madlib.models.packed import PackedDecoder, Prefix
from madlib.models.prompt import Inputs, Prompt

Media = TypeVar("Media")  # a clip's decoded frames and sound, in whatever form an adapter likes


class PreparedClip:
    """A clip as one model takes it. Branches that hold the same streams share one Prompt, made on first use."""

    def __init__(self, given: Given, make_prompt: Callable[[Streams], Prompt]) -> None:
        self.given, self._prompt = given, cache(make_prompt)

    def distorted(self, distortion: str) -> dict[str, Prompt]:
        """Each branch's prompt."""
        present = bool(self.given.frame_times), bool(self.given.sound_tokens)
        return {branch: self._prompt(branch_streams(branch, distortion, *present)) for branch in BRANCHES}

    @property
    def prompts(self) -> dict[str, Prompt]:
        return self.distorted("removal")

    @property
    def length(self) -> int:
        """The tokens of its longest prompt, less the question."""
        return len(self.prompts["av"].tokens)


class Adapter(ABC, Generic[Media]):
    network_class: Any
    tower_parameters = 0  # of encoders that `network_class` does not hold
    sees = True
    hears = True
    system_prompt: str | None = None
    # The tokens that stand for the picture and for the sound in a Prompt. Only AVCD needs them.
    picture_marks: tuple[int, ...] = ()
    sound_marks: tuple[int, ...] = ()

    def __init__(self, network: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.network, self.processor, self.tokenizer = network, processor, getattr(processor, "tokenizer", processor)
        self.device = input_device(network)
        self.decoder = PackedDecoder(network)
        self.context: int = network.get_decoder().config.max_position_embeddings
        self._text_prefix: Prefix | None = None
        stated = network.generation_config.eos_token_id
        self.end_tokens = {self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])} - {None}

    @classmethod
    def read_description(cls, name: str, source: str, hub: dict[str, Any]) -> tuple[PreTrainedConfig, Any]:
        """The config and the processor. What cannot be run exactly is refused here, before its weights are fetched."""
        config = AutoConfig.from_pretrained(source, trust_remote_code=False, **hub)
        return config, AutoProcessor.from_pretrained(source, trust_remote_code=False, **hub)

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
    def read(self, clip: Clip, budget: int) -> Media:
        """Decode what the model takes of a clip, for at most `budget` tokens, the question aside, or refuse it.

        It may run in another thread while the model is busy, so it uses neither the network nor the tokenizer.
        """

    @abstractmethod
    def arrange(self, media: Media) -> PreparedClip:
        """Lay what `read` gave out as prompts. The network runs later, and only for the branches that are used."""

    def prepare(self, clip: Clip, budget: int) -> PreparedClip:
        return self.prepare_from(clip, self.read(clip, budget))

    def prepare_from(self, clip: Clip, media: Media) -> PreparedClip:
        """`arrange`, with a note on which tracks the model is given if the clip has others."""
        prepared = self.arrange(media)
        given = prepared.given
        taken = {"video": given.frame_times, "audio": given.sound_seconds}
        prepared.given = replace(given, notes=given.notes + tuple(v for k, v in clip.tracks.items() if taken[k]))
        return prepared

    @property
    @abstractmethod
    def media_settings(self) -> dict[str, Any]:
        """How frames and sound are chosen, as plain values for a run to keep."""

    @cached_property
    def modality_tokens(self) -> list[int]:
        """The tokens that begin the answers "both", "video" and "audio"."""
        return [self.tokenizer.encode(word, add_special_tokens=False)[0] for word in MODALITY_WORDS]

    @property
    def missing_modality(self) -> str | None:
        """The one of MODALITY_WORDS that this model has no encoder for."""
        return "video" if not self.sees else "audio" if not self.hears else None

    def choice_tokens(self, choice: str) -> list[int]:
        """Its one-token spellings, in any case and with a leading space or none. Failing those, its first token."""
        cases = dict.fromkeys([choice.title(), choice.lower(), choice.upper()])
        spelt = self.tokenizer([space + case for space in ("", " ") for case in cases], add_special_tokens=False)
        whole = {tokens[0] for tokens in spelt["input_ids"] if len(tokens) == 1} - {self.tokenizer.unk_token_id}
        return sorted(whole) or spelt["input_ids"][0][:1]

    def check_avcd(self) -> None:
        if not self.picture_marks:
            raise InputError("avcd is available for Qwen2.5-Omni and VideoLLaMA2 only.")

    def text(self, tokens: Sequence[int]) -> str:
        """An answer as the user sees it."""
        spoken = [token for token in tokens if token not in self.end_tokens]
        return self.tokenizer.decode(spoken, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    def conversation(self, media: Sequence[str], question: str) -> list[dict[str, Any]]:
        """One user turn: items of the kinds in `media`, then the question."""
        system = {"role": "system", "content": [{"type": "text", "text": self.system_prompt}]}
        user = {"role": "user", "content": [*({"type": kind} for kind in media), {"type": "text", "text": question}]}
        return [system, user] if self.system_prompt else [user]

    def render(self, media: Sequence[str], question: str) -> str:
        chat = self.conversation(media, question)
        return self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def prompt(
        self, media: Sequence[str], tokens: list[int], inputs: Inputs, prefill: Callable[[int], Prefix] | None = None
    ) -> Prompt:
        compute = prefill or (lambda length: self.decoder.prefill(inputs(tokens), length))

        def shared(length: int) -> Prefix:
            """Without media, the prefix is the same for every clip."""
            self._text_prefix = self._text_prefix or compute(length)
            return self._text_prefix

        return Prompt(self.tokenizer, partial(self.render, media), tokens, inputs, compute if media else shared)

    def embedded(
        self, tokens: list[int], positions: Tensor, picture: Tensor | None, sound: Tensor | None
    ) -> dict[str, Tensor]:
        """The network's inputs, with the streams' features, [marks, width] each, in the places of their marks."""
        ids = torch.tensor([tokens], device=self.device)
        embeddings = self.network.get_input_embeddings()(ids)
        for marks, features in ((self.picture_marks, picture), (self.sound_marks, sound)):
            if features is not None:
                places = [place for place, token in enumerate(tokens) if token in marks]
                embeddings[0, places[: len(features)]] = features.to(embeddings)  # later ones are the model's own words
        return {
            "inputs_embeds": embeddings,
            "position_ids": positions.to(ids.device),
            "attention_mask": torch.ones_like(ids),
        }
