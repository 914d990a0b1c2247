"""The options that `ask` and `record` share, with their defaults. A mistake is refused before a model is loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from madlib.common.errors import InputError, check_positive, check_unicode, check_whole
from madlib.distortion import DISTORTIONS

DEFAULT_MODEL = "Qwen/Qwen2.5-Omni-7B"
MAX_NEW_TOKENS = 128
LONGEST_QUESTION = 1_000_000  # characters: more than any context holds, and few enough to tokenise at once
# `record` adds these to a benchmark's questions, the same for every method. The first is the paper's.
YES_NO_INSTRUCTION = " Answer only 'Yes' or 'No'. Do not include any explanation."
LETTER_INSTRUCTION = "\nAnswer with the option's letter only."
PHRASE_INSTRUCTION = " Answer with one word or a short phrase only."

History = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Prompt:
    """The text around a question. Every branch and the self-assessment get it.

    - `system`: the system prompt. The default is the model's own, and `""` sends none.
    - `history`: earlier turns, as `(question, answer)` pairs. The clip comes with the first question.
    - `instruction`: follows the question. By default `ask` adds none, and `record` adds ours for the question's form.
      `""` adds none. In `record`, a dict replaces ours for some of the forms `yes-no`, `letter`, `short` and `free`.
    """

    system: str | None = None
    history: History = ()
    instruction: str | Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        turns = self.history if isinstance(self.history, list | tuple) else [None]
        if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
            raise InputError("history must be a list of (question, answer) pairs.")
        object.__setattr__(self, "history", tuple(map(tuple, self.history)))

        texts = [text for turn in self.history for text in turn]
        texts += [] if self.system is None else [self.system]
        if isinstance(self.instruction, Mapping):
            texts += self.instruction.values()
        elif self.instruction is not None:
            texts.append(self.instruction)
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"A system prompt, an earlier turn or an instruction must be text, not {text!r}.")
            check_unicode(text, "The prompt")


@dataclass(frozen=True)
class Frames:
    """How much of a video the model is given. What is left as None follows the model's own recipe.

    - `fps`: frames a second.
    - `max_frames`: the most frames, spread evenly over the clip.
    - `max_pixels`: the most pixels in a frame. A model enlarges it again if that is below its least size.
    """

    fps: float | None = None
    max_frames: int | None = None
    max_pixels: int | None = None

    def __post_init__(self) -> None:
        check_positive(fps=self.fps)
        check_whole(max_frames=self.max_frames, max_pixels=self.max_pixels)


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen from the fused logits, through transformers' logits processors. The default is greedy.

    - `temperature`, `top_k`, `top_p`: give any of them to sample. MAD's coefficients sum to 4, so its logits are about
      four times as sharp as plain decoding's.
    - `repetition_penalty`: applies to the tokens of the prompt and the answer, as in `generate`.
    - `processors`: other logits processors. They come after the penalty and before the temperature.
    - `seed`: without one, `ask` uses torch's global generator and `record` uses 0. `record` mixes it with each
      question's key, so that the questions' draws are independent.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    processors: Sequence[Callable[[Any, Any], Any]] = ()
    seed: int | None = None

    def __post_init__(self) -> None:
        check_positive(temperature=self.temperature, top_p=self.top_p, repetition_penalty=self.repetition_penalty)
        check_whole(top_k=self.top_k)
        check_whole(least=0, seed=self.seed)
        if self.top_p is not None and self.top_p > 1:
            raise InputError(f"top_p must be at most 1, not {self.top_p!r}.")
        if not isinstance(self.processors, list | tuple) or not all(map(callable, self.processors)):
            raise InputError("processors must be a list of logits processors.")

    @property
    def samples(self) -> bool:
        return bool(self.temperature or self.top_k or self.top_p)

    @property
    def is_greedy(self) -> bool:
        """Whether each token is simply the largest fused logit."""
        return not (self.samples or self.repetition_penalty or self.processors)


def spaced_instruction(question: str, instruction: str) -> str:
    """The instruction as it follows this question: after a space, or on its own line if the question has several."""
    if not instruction or instruction[0].isspace():
        return instruction
    return ("\n" if "\n" in question else " ") + instruction


def check_groups(prompt: object = Prompt(), frames: object = Frames(), sampling: object = Sampling()) -> None:
    for value, kind in ((prompt, Prompt), (frames, Frames), (sampling, Sampling)):
        if not isinstance(value, kind):
            raise InputError(f"{kind.__name__.lower()} must be a madlib.{kind.__name__}(...), not {value!r}.")


def check_question(question: object) -> None:
    if not isinstance(question, str) or not question.strip():
        raise InputError(f"The question must be some text, not {question!r}.")
    if len(question) > LONGEST_QUESTION:
        raise InputError(f"The question has {len(question):,} characters; the limit is {LONGEST_QUESTION:,}.")
    check_unicode(question, "The question")


def check_distortion(distortion: str) -> None:
    if distortion not in DISTORTIONS:
        raise InputError(f"Unknown distortion {distortion!r}. Choose from {', '.join(DISTORTIONS)}.")
