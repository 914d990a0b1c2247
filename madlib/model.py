"""`load` and `Model.ask`: options are checked, clips are remembered, and the decoding loop is run."""

import json
import logging
import math
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch

from madlib.answer import Answer, Step
from madlib.avcd import avcd_logits
from madlib.decoding import assess, decode, fused_branches
from madlib.distortion import BRANCHES
from madlib.errors import InputError, OutOfMemory
from madlib.extraction import QUERIES, Weights, assessment_prompt, modality_weights
from madlib.fusion import GAMMA, Rule, branch_coefficients
from madlib.hub import cached_commit
from madlib.media import Clip, ClipSource
from madlib.media.clip import PathLike
from madlib.models.adapter import Adapter, PreparedClip
from madlib.models.devices import free_unused_memory, hardware_name, is_out_of_memory
from madlib.models.kernels import chosen_kernels
from madlib.models.loading import Loader
from madlib.options import DEFAULT_MODEL, MAX_NEW_TOKENS, Method, check_all_used, check_question, choose_method

ROOM_STEP = 512  # context is set aside for text in steps of this, so that most questions share one fit of a clip
CACHED_CLIPS = 2

Result = TypeVar("Result")

logger = logging.getLogger("madlib")


class Model:
    """A loaded model. It keeps its latest clips' prefixes, and answers one question at a time."""

    def __init__(self, name: str, adapter: Adapter, commit: str | None = None) -> None:
        self.name, self.adapter = name, adapter
        self.commit = commit  # of a model from the hub
        self.disclaimer: str = getattr(adapter.network.config, "disclaimer", "")  # goes wherever its results are shown
        self._clips: dict[ClipSource, tuple[int, PreparedClip]] = {}
        self._lock, self._answering = threading.RLock(), False
        self._ignored_streams: set[str] = set()

    def __repr__(self) -> str:
        network = self.adapter.network
        return f"<Model {self.name}: {network.num_parameters():,} parameters, {network.dtype} on {self.adapter.device}>"

    def ask(
        self,
        clip: PathLike | Clip,
        question: str,
        audio: PathLike | None = None,
        method: str | Rule = "mad",
        gamma: float = GAMMA,
        max_new_tokens: int = MAX_NEW_TOKENS,
        *,
        start: float | None = None,
        end: float | None = None,
        reader: str | None = None,
        alpha: float | None = None,
        distortion: str | None = None,
        plausibility: float | None = None,
        query: str = QUERIES[0],
        stream: Callable[[str], object] | None = None,
        keep_logits: bool = False,
        every_branch: bool = False,
    ) -> Answer:
        """Answer a question, sent as typed, about a file or a Clip.

        audio, start, end, reader: as in `read_clip`.
        method: a name in `options.METHODS`, or a function from weights and gamma to four coefficients.
        alpha: the strength of vcd, vcd-extended and avcd, which take no gamma.
        distortion: how a branch lacks a stream: "removal", "noise" or "masking".
        plausibility: bar tokens that plain decoding finds less than this times as likely as its favourite.
        query: the wording of the modality query.
        stream: called with each new piece of the answer's text.
        keep_logits: keep every branch's full logits in `answer.steps`.
        every_branch: also run the branches that the rule does not use.
        """
        chosen = choose_method(method, gamma, distortion, plausibility, alpha)
        check_all_used(chosen, gamma, every_branch)
        check_question(question, max_new_tokens)
        if isinstance(clip, Clip) and (audio, start, end, reader) != (None,) * 4:
            raise InputError("This clip has already been read: give audio, start, end and reader to read_clip.")
        source = clip if isinstance(clip, Clip) else ClipSource.find(clip, audio, start, end, reader)

        def work() -> Answer:
            prepared = self._prepare(source, self.budget(assessment_prompt(question, query), max_new_tokens))
            [word_logits] = assess(self.adapter, prepared, question, [query])
            weights = modality_weights(word_logits, self.adapter.missing_modality)
            return self.answer(prepared, question, weights, chosen, max_new_tokens, stream, keep_logits, every_branch)

        return self.compute(work)

    def answer(
        self,
        clip: PreparedClip,
        question: str,
        weights: Weights,
        method: Method,
        max_new_tokens: int,
        stream: Callable[[str], object] | None = None,
        keep_logits: bool = False,
        every_branch: bool = False,
    ) -> Answer:
        """The part of `ask` that follows self-assessment. Call it inside `compute`."""
        if method.rule:
            coefficients = branch_coefficients(method.rule, weights, method.gamma)
            prompts = clip.distorted(method.distortion)
            also = BRANCHES if every_branch else ["av"] * bool(method.plausibility)
            source = fused_branches(self.adapter, prompts, question, coefficients, also)
        else:
            assert method.alpha is not None
            coefficients = None
            source = avcd_logits(self.adapter, clip.prompts["av"], question, method.alpha)
        tokens = islice(decode(self.adapter, source, method.plausibility, keep_logits), max_new_tokens)
        steps = list(self._streamed(tokens, stream) if stream else tokens)
        return Answer(
            text=self._text(steps),
            weights=weights,
            method=method.name,
            gamma=method.gamma if method.alpha is None else None,
            alpha=method.alpha,
            finished=steps[-1].chosen.token in self.adapter.end_tokens,
            coefficients=coefficients,
            given=clip.given,
            steps=steps,
        )

    @property
    def hardware(self) -> str:
        return hardware_name(self.adapter.device)

    def describe(self) -> dict[str, Any]:
        """Whatever beside its weights decides its answers, as plain values."""
        network = self.adapter.network
        quantization = getattr(network.config, "quantization_config", None)
        return {
            "dtype": str(network.dtype).removeprefix("torch."),
            "quantization": quantization and json.loads(json.dumps(quantization, default=_as_plain)),
            "chat_prompt": self.adapter.render(["video" if self.adapter.sees else "audio"], "{question}"),
            "missing_modality": self.adapter.missing_modality,
            "modality_prompt": assessment_prompt("{question}", "{query}"),
            "media": {"context": self.adapter.context, **self.adapter.media_settings},
            "disclaimer": self.disclaimer,
        }

    def forget(self) -> None:
        """Free the cached prefixes of earlier clips."""
        self.compute(self._clips.clear)

    def compute(self, work: Callable[[], Result]) -> Result:
        """Call `work` with the model locked: generation appends to a shared KV cache, so one answer runs at a time."""
        with self._lock:
            if self._answering:
                raise InputError("A model cannot be used from inside its own stream or rule function.")
            try:
                self._answering = True
                with chosen_kernels(self.adapter.device, self.adapter.network.dtype):
                    return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            finally:
                self._answering = False
            # Outside the except block: a chained exception's frames would keep every tensor alive.
            self._clips.clear()
            free_unused_memory()
            raise OutOfMemory(
                f"The device {self.adapter.device} ran out of memory. Choose a part of the clip with --start and --end "
                '(--window when recording), or load the model with device_map="auto" or a quantization_config.'
            )

    def budget(self, text: str, max_new_tokens: int) -> int:
        """The tokens that are left for a clip beside this text and its answer."""
        text_tokens = len(self.adapter.tokenizer.encode(text, split_special_tokens=True, verbose=False))
        room = math.ceil((text_tokens + max_new_tokens) / ROOM_STEP) * ROOM_STEP
        if room >= self.adapter.context:
            raise InputError(
                f"A question of {text_tokens:,} tokens and an answer of up to {max_new_tokens:,} leave no room for "
                f"the clip in this model's context of {self.adapter.context:,}."
            )
        return self.adapter.context - room

    def _prepare(self, clip: Clip | ClipSource, budget: int) -> PreparedClip:
        source = clip.source if isinstance(clip, Clip) else clip
        cached_budget, prepared = self._clips.pop(source, (0, None))
        # A clip that had to be reduced is fitted anew, so that no answer depends on the questions before it.
        if not prepared or (budget != cached_budget and (prepared.given.notes or prepared.length > budget)):
            clip = clip if isinstance(clip, Clip) else Clip(source)
            self.check_senses(clip)
            while len(self._clips) >= CACHED_CLIPS:  # first, so that its memory serves the new clip
                del self._clips[next(iter(self._clips))]
            prepared = self.adapter.prepare(clip, budget)
            if prepared.given.notes:
                logger.warning("%s: the model is given %s.", clip.path.name, prepared.given)
        self._clips[source] = budget, prepared
        return prepared

    def check_senses(self, clip: Clip) -> None:
        streams = {"picture": (clip.has_video, self.adapter.sees), "sound": (clip.has_audio, self.adapter.hears)}
        for stream, (present, taken) in streams.items():
            if present and not taken:
                if not (clip.has_video and clip.has_audio):
                    raise InputError(f"{self.name} takes no {stream}, and {clip.path} has nothing else.")
                if stream not in self._ignored_streams:
                    logger.warning("%s takes no %s, so it ignores the %s of every clip.", self.name, stream, stream)
                self._ignored_streams.add(stream)

    def _text(self, steps: list[Step]) -> str:
        return self.adapter.text([step.chosen.token for step in steps])

    def _streamed(self, steps: Iterator[Step], stream: Callable[[str], object]) -> Iterator[Step]:
        seen, sent = [], 0
        for step in steps:
            seen.append(step)
            # A character may take several tokens; it is held back until it is whole.
            if piece := self._text(seen).rstrip("\ufffd")[sent:]:
                stream(piece)
                sent += len(piece)
            yield step
        if rest := self._text(seen)[sent:]:
            stream(rest)


def _as_plain(value: Any) -> Any:
    return value.to_dict() if hasattr(value, "to_dict") else str(value)


def load(
    name: PathLike = DEFAULT_MODEL,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    **options: Any,
) -> Model:
    """Load a model by its hub id, from a folder, or the built-in "demo".

    The defaults are a GPU if there is one, and the checkpoint's own dtype if that GPU has it. Other options, such as
    `device_map`, `quantization_config` and `revision`, go to transformers' `from_pretrained`.
    """
    adapter = Loader(str(name), device, dtype, **options).load()
    return Model(str(name), adapter, cached_commit(str(name), options.get("revision"), options.get("cache_dir")))
