"""What decoding needs of a model: lay a clip out as one prompt per branch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from madlib.answer import Given
from madlib.distortion import BRANCHES, equivalent_branch
from madlib.errors import InputError
from madlib.extraction import MODALITY_WORDS
from madlib.media import Clip
from madlib.models.packed import PackedDecoder, Prefix
from madlib.models.prompt import Prompt


@dataclass
class PreparedClip:
    """A clip as one model takes it. Branches that are the same for this clip share one Prompt."""

    given: Given
    prompts: dict[str, Prompt]

    @classmethod
    def build(cls, given: Given, make_prompt: Callable[[str], Prompt]) -> "PreparedClip":
        real = {
            branch: equivalent_branch(branch, bool(given.frame_times), bool(given.sound_tokens)) for branch in BRANCHES
        }
        prompts = {branch: make_prompt(branch) for branch in dict.fromkeys(real.values())}
        return cls(given, {branch: prompts[real[branch]] for branch in BRANCHES})

    @property
    def length(self) -> int:
        """The tokens of its longest prompt, less the question."""
        return len(self.prompts["av"].tokens)


class Adapter(ABC):
    sees = True
    hears = True
    system_prompt: str | None = None

    def __init__(self, network: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.network, self.processor, self.tokenizer = network, processor, processor.tokenizer
        self.decoder = PackedDecoder(network)
        self.context: int = network.get_decoder().config.max_position_embeddings
        stated = network.generation_config.eos_token_id
        self.end_tokens = {self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])} - {None}

    @staticmethod  # noqa: B027
    def check_supported(name: str, config: PreTrainedConfig, processor: ProcessorMixin) -> None:
        """Refuse a checkpoint that this adapter cannot run exactly, before its weights are fetched."""

    @abstractmethod
    def prepare(self, clip: Clip, budget: int) -> PreparedClip:
        """Lay the clip out in at most `budget` tokens, the question aside, or refuse it. Runs no network."""

    @cached_property
    def modality_tokens(self) -> list[int]:
        """The tokens that begin the answers "both", "video" and "audio"."""
        return [self.tokenizer.encode(word, add_special_tokens=False)[0] for word in MODALITY_WORDS]

    def conversation(self, media: Sequence[str], question: str) -> list[dict[str, Any]]:
        """One user turn: items of the kinds in `media`, then the question."""
        system = {"role": "system", "content": [{"type": "text", "text": self.system_prompt}]}
        user = {"role": "user", "content": [*({"type": kind} for kind in media), {"type": "text", "text": question}]}
        return [system, user] if self.system_prompt else [user]

    def render(self, media: Sequence[str], question: str) -> str:
        chat = self.conversation(media, question)
        return self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def prompt(self, media: Sequence[str], tokens: list[int], prefill: Callable[[int], Prefix]) -> Prompt:
        return Prompt(self.tokenizer, partial(self.render, media), tokens, prefill)


def too_long(clip: Clip, cause: str) -> InputError:
    return InputError(
        f"{clip.path} ({clip.duration:.0f} s) does not fit this model: {cause}. "
        "Choose a part of it with --start and --end (start= and end= in Python)."
    )
