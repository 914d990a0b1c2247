"""The model's part of recording: each clip is prefilled once, and then every question is asked of it."""

import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from time import perf_counter
from typing import Any

from tqdm import tqdm

from madlib.adapters.adapter import PreparedClip
from madlib.adapters.devices import free_unused_memory
from madlib.benchmarks.files import Row
from madlib.benchmarks.question import evidence_choices, evidence_row
from madlib.common.errors import InputError, OutOfMemory
from madlib.decoding.evidence import choice_logits
from madlib.decoding.loop import generate
from madlib.decoding.request import Request, WordLogits
from madlib.distortion import BRANCHES
from madlib.extraction import assessment_prompt
from madlib.media import Clip, ClipSource
from madlib.media.ahead import Decoder, read_ahead
from madlib.model import Model
from madlib.options import check_question
from madlib.runs.digests import digest
from madlib.runs.faults import BadInput, failure
from madlib.runs.hull import candidate_tokens
from madlib.runs.methods import RunMethod
from madlib.runs.plan import Task
from madlib.runs.settings import RecordOptions, Settings
from madlib.runs.store import Store

FAILURES_LOGGED = 10

Job = tuple[int, list[Task]]  # the tokens that one clip may take, and its questions

logger = logging.getLogger("madlib")


class Passes:
    def __init__(self, model: Model, options: RecordOptions, settings: Settings) -> None:
        self._model, self._adapter = model, model.adapter
        self._options, self._settings = options, settings
        self._distortion = settings["distortion"]
        self._text_only: WordLogits = {}

    def run(self, tasks: list[Task], store: Store, label: str) -> float:
        """Store each clip's records as soon as they are made. Returns the seconds spent waiting for media."""
        jobs, refused = self._jobs(tasks)
        store.append("logits", refused)
        failures = 0
        waited = 0.0
        total = sum(len(clip_tasks) for _, clip_tasks in jobs)
        with (
            closing(read_ahead(jobs, self._read, self._options.timeout)) as reads,
            tqdm(desc=f"Recording {label}", total=total, unit="question", smoothing=0.05, mininterval=1) as bar,
        ):
            for (_, clip_tasks), read in zip(jobs, reads, strict=True):
                started = perf_counter()
                wait([read])
                waited += perf_counter() - started
                for kind, records in self._record_clip(clip_tasks, read).items():
                    store.append(kind, records)
                    for failed in (record for record in records if record.get("error")):
                        failures += 1
                        if failures <= FAILURES_LOGGED:
                            bar.clear()
                            under = f" under {failed['method']}" if "method" in failed else ""
                            logger.warning("Question %s failed%s: %s", failed["id"], under, failed["error"])
                        bar.set_postfix(failed=failures, refresh=False)
                bar.update(len(clip_tasks))
        return waited

    def _jobs(self, tasks: list[Task]) -> tuple[list[Job], list[Row]]:
        """Questions grouped by clip, and the records of those too long to ask."""
        grouped = defaultdict(list)
        refused = []
        for task in tasks:
            question = task.question
            try:
                check_question(question["prompt"])
                text = assessment_prompt(question["prompt"], self._settings["queries"][0])
                budget = self._adapter.budget(text, question["max_tokens"], self._options.prompt)
                grouped[question["clip"], budget].append(task)
            except InputError as error:
                refused.append(_ids(question) | failure(self._model, question, BadInput(error)))
        return [(budget, clip_tasks) for (_, budget), clip_tasks in grouped.items()], refused

    def _read(self, job: Job, decoder: Decoder) -> tuple[Clip, Any]:
        budget, tasks = job
        question = tasks[0].question
        window = question["start"], question["end"]
        if question["arrays"]:
            clip = question["arrays"].part(*window)
        else:
            files = question["video_file"], question["audio_file"]
            clip = decoder.open(ClipSource.find(*files, *window, self._settings["reader"]))
        return clip, self._adapter.read(clip, budget, self._options.frames)

    def _record_clip(self, tasks: list[Task], read: Future[tuple[Clip, Any]]) -> dict[str, list[Row]]:
        held: dict[str, Request] = {}  # the question in hand, whose methods share what has been computed

        @cache
        def prepared() -> PreparedClip:
            try:
                return self._adapter.prepare(*read.result(), self._options.prompt.system)
            except InputError as error:
                raise BadInput(error) from None

        def attempt(question: Row, record: Row, fill: Callable[[Row, Request, Row], None]) -> Row:
            def work() -> None:
                if not held:
                    held["request"] = self._request(prepared(), question)
                fill(record, held["request"], question)

            try:
                self._model.compute(work)
            except Exception as error:
                if isinstance(error, OutOfMemory):
                    held.clear()
                    prepared.cache_clear()
                    free_unused_memory()
                record |= failure(self._model, question, error)
            return _ids(question) | record

        logits, answers = [], []
        for task in tasks:
            held.clear()
            if task.needs_logits:
                logits.append(attempt(task.question, {}, self._add_logits))
                if logits[-1].get("error"):
                    continue
            for method in task.methods:
                key = method.answer_key(task.question["key"])._asdict()
                answer = attempt(task.question, key, partial(self._add_answer, method, task.needs_logits))
                if "tokens" in answer or "error" in answer:
                    answers.append(answer)
        held.clear()
        prepared.cache_clear()
        return {"logits": logits, "answers": answers}

    def _request(self, clip: PreparedClip, question: Row) -> Request:
        history = self._options.prompt.history
        query = self._settings["queries"][0]
        choices = evidence_choices(question)
        row = evidence_row(question)
        request = Request(self._adapter, clip, question["prompt"], history, query, choices, row, self._text_only)
        request.missing_modality = self._settings["missing_modality"]  # a run that 0.2 began keeps all three weights
        return request

    def _add_logits(self, record: Row, request: Request, question: Row) -> None:
        modality_logits = self._assessed(request, "av")
        logits = request.first_logits(self._distortion)
        tokens = candidate_tokens(logits).tolist()
        record |= request.stored_evidence(self._distortion)
        record |= dict(zip(BRANCHES, logits[:, tokens], strict=True))
        record |= {
            "tokens": tokens,
            "texts": self._adapter.token_texts(tokens),
            "modality_logits": modality_logits,
            "text_modality_logits": self._assessed(request, "t"),
            "given": str(request.given),
        }

    def _assessed(self, request: Request, branch: str) -> list[list[float]]:
        """The modality logits for each query. The first has a forward to itself, so that it rounds as in `ask`."""
        first, *others = self._settings["queries"]
        return request.modality_logits(branch, [first]) + (request.modality_logits(branch, others) if others else [])

    def _add_answer(self, method: RunMethod, is_new: bool, record: Row, request: Request, question: Row) -> None:
        # The plan has judged the gate of a question that was recorded before.
        if is_new and method.gated and method.is_shut(question["max_tokens"], request.evidence(self._distortion)):
            return
        if method.rule:
            record["version"] = method.answer_key(question["key"], method.rule.coefficients_for(request)).version
        sampling = self._options.sampling
        sampling = replace(sampling, seed=int(digest(int(sampling.seed or 0), question["key"])[:15], 16))
        evidence_reads = request.evidence_reads
        answer = generate(request, method.method, question["max_tokens"], sampling, keep_logits=bool(request.choices))
        if method.version and request.evidence_reads > evidence_reads:
            record["version"] = method.row_answer_key(question).version
        record |= {
            "tokens": answer.tokens,
            "text": answer.text,
            "choice_logits": choice_logits(answer.steps[0].uncut_logits, request.choice_tokens),
        }


def _ids(question: Row) -> Row:
    return {name: question[name] for name in ("key", "id", "clip")}
