"""The model's part of recording: each clip's prefixes once, then every question on them."""

import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from madlib.benchmarks.files import Row
from madlib.benchmarks.question import Form
from madlib.decoding import assess, check_finite, fused_branches
from madlib.distortion import BRANCHES
from madlib.errors import InputError, OutOfMemory
from madlib.extraction import assessment_prompt, modality_weights
from madlib.fusion import GAMMA, RULES, Coefficients
from madlib.media import Clip, ClipSource
from madlib.media.ahead import Decoder, read_ahead
from madlib.model import Model
from madlib.models.adapter import PreparedClip
from madlib.models.devices import free_unused_memory
from madlib.options import check_question, choose_method
from madlib.runs.faults import BadInput, failure
from madlib.runs.hull import candidate_tokens
from madlib.runs.plan import Task
from madlib.runs.store import Store

FAILURES_LOGGED = 10

Job = tuple[int, list[Task]]  # the tokens that one clip may take, and its questions

logger = logging.getLogger("madlib")


def run_tasks(
    model: Model, tasks: list[Task], settings: dict[str, Any], store: Store, timeout: float, label: str
) -> float:
    """Store each clip's records as soon as they are made. Returns the seconds spent waiting for media."""
    passes = _Passes(model, settings)
    failures = 0
    waited = 0.0
    jobs, refused = passes.jobs(tasks)
    store.append("logits", refused)
    with (
        closing(read_ahead(jobs, passes.read, timeout)) as reads,
        tqdm(
            desc=f"Recording {label}",
            total=sum(len(job[1]) for job in jobs),
            unit="question",
            smoothing=0.05,
            mininterval=1,
        ) as bar,
    ):
        for (_, clip_tasks), read in zip(jobs, reads, strict=True):
            started = perf_counter()
            wait([read])
            waited += perf_counter() - started
            records = passes.record_clip(clip_tasks, read)
            for kind, rows in records.items():
                store.append(kind, rows)
            for row in (row for rows in records.values() for row in rows if row.get("error")):
                if (failures := failures + 1) <= FAILURES_LOGGED:
                    bar.clear()
                    logger.warning("Question %s failed: %s", row["id"], row["error"])
                bar.set_postfix(failed=failures, refresh=False)
            bar.update(len(clip_tasks))
    return waited


class _Passes:
    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        self._model, self._adapter, self._settings = model, model.adapter, settings
        self._texts: dict[int, str] = {}
        self._choice_tokens = cache(model.adapter.choice_tokens)

    def jobs(self, tasks: list[Task]) -> tuple[list[Job], list[Row]]:
        """Questions grouped by clip, and the records of those too long to ask. Each clip is fitted as `ask` fits it."""
        grouped, refused = defaultdict(list), list[Row]()
        for task in tasks:
            question = task.question
            try:
                check_question(question["prompt"], question["max_tokens"])
                text = assessment_prompt(question["prompt"], self._settings["queries"][0])
                grouped[question["clip"], self._model.budget(text, question["max_tokens"])].append(task)
            except InputError as error:
                refused.append(_key(question) | failure(self._model, question, BadInput(error)))
        return [(budget, clip_tasks) for (_, budget), clip_tasks in grouped.items()], refused

    def read(self, job: Job, decoder: Decoder) -> tuple[Clip, Any]:
        budget, [task, *_] = job
        video, audio, start, end = (task.question[name] for name in ("video_file", "audio_file", "start", "end"))
        clip = decoder.open(ClipSource.find(video, audio, start, end, self._settings["reader"]))
        return clip, self._adapter.read(clip, budget)

    def record_clip(self, tasks: list[Task], read: Future[tuple[Clip, Any]]) -> dict[str, list[Row]]:
        @cache
        def prepared() -> PreparedClip:
            try:
                clip, media = read.result()
                self._model.check_senses(clip)
                return self._adapter.prepare_from(clip, media)
            except InputError as error:
                raise BadInput(error) from None

        @cache
        def assessed(prompt: str) -> list[float]:
            # The first wording has a forward to itself, as in `ask`, so that both round alike.
            return assess(self._adapter, prepared(), prompt, self._settings["queries"][:1])[0]

        def branch_logits(question: Row) -> Row:
            prompt = question["prompt"]
            word_logits, others = [assessed(prompt)], self._settings["queries"][1:]
            if others:
                word_logits += assess(self._adapter, prepared(), prompt, others)
            candidates = self._candidates(prepared(), question)
            return {"given": str(prepared().given), "modality_logits": word_logits} | candidates

        def generated(question: Row, name: str, gamma: float | None) -> Row:
            distortion = self._settings["distortion"] if name in RULES else None
            alpha = self._settings["alphas"].get(name)
            method = choose_method(name, GAMMA if gamma is None else gamma, distortion, alpha=alpha)
            prompt, length = question["prompt"], question["max_tokens"]
            weights = modality_weights(assessed(prompt), self._settings["missing_modality"])
            answer = self._model.answer(prepared(), prompt, weights, method, length, keep_logits=length == 1)
            choice_logits = self._choice_logits(answer.steps[0].uncut_logits, question)
            return {"tokens": answer.tokens, "text": answer.text, "choice_logits": choice_logits}

        def attempt(question: Row, work: Callable[[], Row]) -> Row:
            try:
                return _key(question) | self._model.compute(work)
            except Exception as error:
                if isinstance(error, OutOfMemory):
                    prepared.cache_clear()
                    free_unused_memory()
                return _key(question) | failure(self._model, question, error)

        logits, answers = list[Row](), list[Row]()
        for task in tasks:
            question = task.question
            if task.needs_logits:
                logits.append(attempt(question, partial(branch_logits, question)))
                if logits[-1].get("error"):
                    continue
            for method, gamma in task.answers:
                said = attempt(question, partial(generated, question, method, gamma))
                answers.append(said | {"method": method, "gamma": gamma})
        prepared.cache_clear()
        return {"logits": logits, "answers": answers}

    def _candidates(self, clip: PreparedClip, question: Row) -> Row:
        prompts = clip.distorted(self._settings["distortion"])
        by_branch = next(fused_branches(self._adapter, prompts, question["prompt"], Coefficients(1, 1, 1, 1)))
        logits = torch.stack([by_branch[branch] for branch in BRANCHES]).cpu().numpy()
        check_finite(bool(np.isfinite(logits).all()))
        tokens = candidate_tokens(logits).tolist()
        self._texts |= {token: self._adapter.text([token]) for token in tokens if token not in self._texts}
        texts = [self._texts[token] for token in tokens]
        branches = dict(zip(BRANCHES, logits[:, tokens], strict=True))
        return {"tokens": tokens, "texts": texts, **branches, "choice_logits": self._choice_logits(logits, question)}

    def _choice_logits(self, logits: Any, question: Row) -> list[Any]:
        """[..., vocab] gives [choice, ...]: the logsumexp over each choice's spellings, for a one-token answer."""
        choices = question["choices"] if question["form"] in (Form.YES_NO, Form.LETTER) else ()
        return [np.logaddexp.reduce(logits[..., self._choice_tokens(choice)], axis=-1).tolist() for choice in choices]


def _key(question: Row) -> Row:
    return {name: question[name] for name in ("key", "id", "clip")}
