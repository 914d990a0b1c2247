"""`load`, `wrap` and `Model`: from a clip and a question to the decoding loop."""

import json
import logging
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import ProcessorMixin

from madlib.adapters.adapter import Adapter, PreparedClip
from madlib.adapters.devices import free_unused_memory, input_device, is_out_of_memory
from madlib.adapters.kernels import chosen_kernels
from madlib.adapters.loading import Loader, choose_adapter
from madlib.adapters.shortcuts import replaced
from madlib.adapters.wrapping import borrowed, unwrapped, weights_digest
from madlib.common.errors import InputError, OutOfMemory, check_whole
from madlib.common.hub import cached_commit
from madlib.decoding.answer import Answer
from madlib.decoding.loop import generate
from madlib.decoding.method import can_share
from madlib.decoding.request import Request
from madlib.decoding.together import QUESTIONS_AT_ONCE, batches, together
from madlib.distortion import BRANCHES
from madlib.extraction import MODALITY_WORDS, QUERIES, Weights, assessment_prompt
from madlib.fusion import GAMMA
from madlib.media import Clip, ClipSource, FileClip, PathLike
from madlib.methods import MethodLike, as_method
from madlib.options import (
    DEFAULT_MODEL,
    MAX_NEW_TOKENS,
    Frames,
    Prompt,
    Sampling,
    check_groups,
    check_question,
    spaced_instruction,
)

CACHED_CLIPS = 2

Result = TypeVar("Result")

logger = logging.getLogger("madlib")


class Model:
    """What `load` and `wrap` return. It keeps the KV caches of its last two clips. Threads that share it take turns."""

    def __init__(self, name: str, adapter: Adapter, commit: str | None = None) -> None:
        self.name, self.adapter = name, adapter
        self.commit = commit  # of a model from the hub
        self.disclaimer: str = getattr(adapter.network.config, "disclaimer", "")  # for the commands and runs
        self._clips: dict[Hashable, tuple[int, PreparedClip]] = {}  # each with the budget that it was fitted to
        self._last_request: tuple[Hashable, Request] | None = None  # of branch_logits
        self._lock = threading.RLock()
        self._is_busy = False

    def __repr__(self) -> str:
        network = self.adapter.network
        return f"<Model {self.name}: {network.num_parameters():,} parameters, {network.dtype} on {self.adapter.device}>"

    def ask(
        self,
        clip: PathLike | Clip,
        question: str,
        audio: PathLike | None = None,
        method: MethodLike = "mad",
        gamma: float | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        *,
        prompt: Prompt = Prompt(),
        frames: Frames = Frames(),
        sampling: Sampling = Sampling(),
        choices: Sequence[str] = (),
        query: str = QUERIES[0],
        stream: Callable[[str], object] | None = None,
        keep_logits: bool = False,
        **options: Any,
    ) -> Answer:
        """Answer a question, sent as typed, about a file or a `Clip`.

        - `method`: a built-in method's name, a rule, or a `Method`.
        - `gamma`: the strength of the contrast. The default is the method's own, 2.5 for MAD and for rules.
        - `prompt`, `frames`, `sampling`: see `Prompt`, `Frames` and `Sampling`.
        - `choices`: the answers for a rule's evidence, such as `("yes", "no")`. It does not force one. A choice of
          several tokens counts by its first.
        - `query`: the wording of the modality query. `madlib.extraction.QUERIES` has the paper's five.
        - `stream`: called with each new piece of the answer's text.
        - `keep_logits`: keep each step's full logits in `answer.steps`.
        - `audio` and the options `start`, `end` and `reader`: as in `read_clip`.
        - Other options are the method's, such as `alpha`, `plausibility`, `distortion` and `every_branch`.
        """
        settings: dict[str, Any] = {
            "prompt": prompt,
            "frames": frames,
            "sampling": sampling,
            "choices": choices,
            "query": query,
        }
        settings |= {"audio": audio, "method": method, "gamma": gamma, "max_new_tokens": max_new_tokens}
        return self.ask_many(clip, [question], stream=stream, keep_logits=keep_logits, **settings, **options)[0]

    def ask_many(
        self,
        clip: PathLike | Clip,
        questions: Sequence[str],
        *,
        method: MethodLike = "mad",
        max_new_tokens: int = MAX_NEW_TOKENS,
        prompt: Prompt = Prompt(),
        frames: Frames = Frames(),
        sampling: Sampling = Sampling(),
        choices: Sequence[str] = (),
        query: str = QUERIES[0],
        stream: Callable[[str], object] | None = None,
        keep_logits: bool = False,
        **options: Any,
    ) -> list[Answer]:
        """What `ask` gives for each question, with the same options. Up to eight are answered in the same forwards.

        They take turns instead with `stream`, with logits processors, or with a `Method` class of your own.
        """
        if isinstance(questions, str):
            raise InputError("questions must be a list. For one question, use ask.")
        source = _source(clip, **{name: options.pop(name, None) for name in ("audio", "start", "end", "reader")})
        options["every_branch"] = options.get("every_branch") or None  # False suits a method with no branches too
        chosen = as_method(method, **options)
        chosen.check_model(self.adapter)
        if options.get("gamma") not in (None, GAMMA) and chosen.gamma is None and hasattr(chosen, "alpha"):
            logger.warning("%s takes no gamma. Its strength is alpha, which is %g here.", chosen.name, chosen.alpha)
        check_whole(max_new_tokens=max_new_tokens or 0)
        check_groups(sampling=sampling)
        self._check_choices(choices)

        def answer(batch: Sequence[str]) -> list[Answer]:
            requests = (self._request(source, each, prompt, frames, query, max_new_tokens, choices) for each in batch)
            answering = partial(generate, method=chosen, max_new_tokens=max_new_tokens, sampling=sampling)
            answers = []
            # A long clip is fitted anew for a much longer question, and only one fit's KV caches should be held.
            for _, alike in groupby(requests, lambda request: request.clip):
                works = [partial(answering, each, keep_logits=keep_logits, stream=stream) for each in alike]
                answers += together(self.adapter.decoder, works) if len(works) > 1 else [works[0]()]
            return answers

        most = QUESTIONS_AT_ONCE if can_share(chosen, sampling) and not stream else 1
        parts = batches(list(questions), max_new_tokens, most)
        return [each for batch in parts for each in self.compute(partial(answer, batch))]

    def assess(
        self,
        clip: PathLike | Clip,
        question: str,
        *,
        query: str = QUERIES[0],
        prompt: Prompt = Prompt(),
        frames: Frames = Frames(),
        **reading: Any,
    ) -> Weights:
        """Eq. 6: how much the model says that the question needs both streams, the video and the audio.

        The options are as in `ask`, and `reading` are those of `read_clip`.
        """
        source = _source(clip, **reading)
        return self.compute(lambda: self._request(source, question, prompt, frames, query).weights)

    def branch_logits(
        self,
        clip: PathLike | Clip,
        question: str,
        tokens: Sequence[int] = (),
        *,
        branches: Collection[str] = BRANCHES,
        distortion: str = "removal",
        prompt: Prompt = Prompt(),
        frames: Frames = Frames(),
        **reading: Any,
    ) -> dict[str, np.ndarray]:
        """The logits of `av`, `v`, `a` and `t`, each a NumPy array [vocab], for the token after the answer `tokens`.

        A call that adds a token to the last call's costs one step. With fewer `branches`, the others are not run.
        The other options are as in `assess`.
        """
        source = _source(clip, **reading)
        answer = self._checked_tokens(tokens)
        if isinstance(branches, str) or not branches:
            raise InputError(f'branches must be a list, such as ["av"], not {branches!r}.')

        def logits() -> dict[str, np.ndarray]:
            request = self._request(source, question, prompt, frames, QUERIES[0], max(len(answer) + 1, MAX_NEW_TOKENS))
            key = request.clip, request.question, prompt.history
            if not self._last_request or self._last_request[0] != key:
                self._last_request = key, request
            by_branch = self._last_request[1].branch_logits(answer, branches, distortion)
            return {branch: values.cpu().numpy().copy() for branch, values in by_branch.items()}

        return self.compute(logits)

    @property
    def end_tokens(self) -> set[int]:
        """The tokens that end an answer."""
        return self.adapter.end_tokens

    @property
    def modality_tokens(self) -> dict[str, int]:
        """The tokens of "both", "video" and "audio" that Eq. 6 reads, but for a modality that the model lacks."""
        with self._lock:  # the tokenizer may be in use
            named = zip(MODALITY_WORDS, self.adapter.modality_tokens, strict=True)
        return {word: token for word, token in named if word != self.adapter.missing_modality}

    def decode(self, tokens: Sequence[int]) -> str:
        """An answer's tokens as its text."""
        return self.adapter.text(self._checked_tokens(tokens))

    def forget(self) -> None:
        """Free the KV caches."""
        self.compute(self._free_caches)

    def describe(self) -> dict[str, Any]:
        """Whatever decides its answers beside its files and the options, as plain values for a run to keep."""
        network = self.adapter.network
        quantization = getattr(network.config, "quantization_config", None)
        return {
            "dtype": str(network.dtype).removeprefix("torch."),
            "quantization": quantization and json.loads(json.dumps(quantization, default=_as_plain)),
            "chat_prompt": self.adapter.render(["video" if self.adapter.takes_video else "audio"], "{question}"),
            "missing_modality": self.adapter.missing_modality,
            "modality_prompt": assessment_prompt("{question}", "{query}"),
            "media": {"context": self.adapter.context, **self.adapter.media_settings},
            "disclaimer": self.disclaimer,
        }

    def compute(self, work: Callable[[], Result]) -> Result:
        """Call `work` with the model locked: generation appends to a shared KV cache, so one answer runs at a time."""
        with self._lock:
            if self._is_busy:
                raise InputError("A model cannot be used from inside its own stream function, rule or method.")
            try:
                self._is_busy = True
                kernels = chosen_kernels(self.adapter.device, self.adapter.network.dtype)
                with self._inference(), kernels, replaced(self.adapter.faster_linears):
                    return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            finally:
                self._is_busy = False
            # Outside the except block: a chained exception's frames would keep every tensor alive.
            self._free_caches()
            free_unused_memory()
            raise OutOfMemory(
                f"The device {self.adapter.device} ran out of memory. Choose a part of the clip with --start and --end "
                '(--window when recording), or load the model with device_map="auto" or a quantization_config.'
            )

    def _inference(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def _request(
        self,
        source: Clip | ClipSource,
        question: str,
        prompt: Prompt,
        frames: Frames,
        query: str,
        max_new_tokens: int = MAX_NEW_TOKENS,
        choices: Sequence[str] = (),
    ) -> Request:
        check_question(question)
        check_groups(prompt, frames)
        self.adapter.check_frames(frames)
        if not isinstance(prompt.instruction, str | None):
            raise InputError("Only record takes an instruction for each form. Give this question's as text.")
        question += spaced_instruction(question, prompt.instruction or "")
        budget = self.adapter.budget(assessment_prompt(question, query), max_new_tokens, prompt)
        clip = self._prepared(source, budget, frames, prompt.system)
        return Request(self.adapter, clip, question, prompt.history, query, choices)

    def _prepared(self, source: Clip | ClipSource, budget: int, frames: Frames, system: str | None) -> PreparedClip:
        key = source.key if isinstance(source, Clip) else source, frames, system
        cached_budget, prepared = self._clips.pop(key, (0, None))
        # A clip that had to be reduced is fitted anew, so that no answer depends on the questions before it.
        if (
            prepared
            and budget != cached_budget
            and (prepared.given.notes or len(prepared.prompt("av").tokens) > budget)
        ):
            prepared = None
        if not prepared:
            self._last_request = None
            while len(self._clips) >= CACHED_CLIPS:  # first, so that its memory serves the new clip
                del self._clips[next(iter(self._clips))]
            clip = source if isinstance(source, Clip) else FileClip(source)
            prepared = self.adapter.prepare(clip, self.adapter.read(clip, budget, frames), system)
            if prepared.given.notes:
                logger.warning("%s: the model is given %s.", clip.name, prepared.given)
        self._clips[key] = budget, prepared
        return prepared

    def _check_choices(self, choices: object) -> None:
        if not isinstance(choices, list | tuple) or not all(isinstance(each, str) and each for each in choices):
            raise InputError(f'choices must be a list of words, such as ("yes", "no"), not {choices!r}.')
        with self._lock:  # the tokenizer may be in use
            tokens = [token for choice in choices for token in self.adapter.choice_tokens(choice)]
        if len(set(tokens)) < len(tokens):
            raise InputError(f"The first token cannot tell the choices {choices!r} apart. Give them letters.")

    def _checked_tokens(self, tokens: Any) -> list[int]:
        vocabulary = self.adapter.network.get_decoder().config.vocab_size
        listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if isinstance(listed, Sequence):
            listed = [each.tolist() if hasattr(each, "tolist") else each for each in listed]
        if not isinstance(listed, list) or not all(isinstance(each, int) and 0 <= each < vocabulary for each in listed):
            raise InputError(f"tokens must be a list of ids from 0 to {vocabulary - 1}, not {tokens!r}.")
        return listed

    def _free_caches(self) -> None:
        self._clips.clear()
        self._last_request = None
        self.adapter.text_only_caches.clear()


class _WrappedModel(Model):
    """Its owner may change the network between calls, so each call first checks that the weights are the same."""

    def __init__(self, name: str, adapter: Adapter) -> None:
        super().__init__(name, adapter)
        self._digest = weights_digest(adapter.network)

    def describe(self) -> dict[str, Any]:
        self.compute(self._follow_changes)
        return super().describe() | {"revision": self._digest}

    def _inference(self) -> AbstractContextManager[Any]:
        return borrowed(self.adapter.network)

    def _request(self, *args: Any, **kwargs: Any) -> Request:
        self._follow_changes()
        return super()._request(*args, **kwargs)

    def _follow_changes(self) -> None:
        network = self.adapter.network
        digest = weights_digest(network)
        if digest != self._digest or input_device(network) != self.adapter.device:
            self._free_caches()
            self.adapter = type(self.adapter)(network, self.adapter.processor)
            self._digest = digest


def load(
    name: PathLike = DEFAULT_MODEL,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    **options: Any,
) -> Model:
    """Load a model by its hub id, from a folder, or the built-in `"demo"`.

    The defaults are a GPU if there is one, and the checkpoint's own dtype if that GPU has it. Other options, such as
    `device_map`, `quantization_config` and `revision`, go to transformers' `from_pretrained`.
    """
    adapter = Loader(str(name), device, dtype, **options).load()
    return Model(str(name), adapter, cached_commit(str(name), options.get("revision"), options.get("cache_dir")))


def wrap(network: Any, processor: Any, name: str | None = None) -> Model:
    """Use a transformers model that is already loaded, with or without a PEFT adapter. `name` is for runs and tables.

    The network is shared, and is left as it was for `generate` and training. When its weights change, the KV caches
    are dropped, and a run of the old weights takes no more records.
    """
    network = unwrapped(network)
    name = name or network.name_or_path or type(network).__name__
    adapter_class = choose_adapter(name, network.config.model_type)
    if not isinstance(processor, ProcessorMixin):
        raise InputError(f"wrap takes the model's processor, from AutoProcessor, not a {type(processor).__name__}.")
    adapter_class.check_supported(name, network.config, processor)
    return _WrappedModel(name, adapter_class(network, processor))


def _source(
    clip: PathLike | Clip,
    audio: PathLike | None = None,
    start: float | None = None,
    end: float | None = None,
    reader: str | None = None,
) -> Clip | ClipSource:
    """A file is not opened yet, since its KV caches may be at hand."""
    if not isinstance(clip, Clip):
        return ClipSource.find(clip, audio, start, end, reader)
    if any(option is not None for option in (audio, start, end, reader)):
        raise InputError("This clip has already been read: give audio, start, end and reader to read_clip.")
    return clip


def _as_plain(value: Any) -> Any:
    return value.to_dict() if hasattr(value, "to_dict") else str(value)
