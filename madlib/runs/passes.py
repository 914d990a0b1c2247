"""The model's part of recording: each clip is prefilled once, and its questions share their forwards."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from time import perf_counter
from typing import Any

from tqdm import tqdm

from madlib.adapters.adapter import PreparedClip
from madlib.adapters.devices import free_unused_memory
from madlib.adapters.kernels import leaving_cores_free
from madlib.benchmarks.files import Row
from madlib.benchmarks.question import evidence_choices, evidence_row
from madlib.common.errors import InputError, OutOfMemory
from madlib.decoding.evidence import choice_logits
from madlib.decoding.loop import generate
from madlib.decoding.method import can_share
from madlib.decoding.request import Request, WordLogits
from madlib.decoding.together import QUESTIONS_AT_ONCE, batches, together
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
            leaving_cores_free(self._adapter.network),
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
        @cache
        def prepared() -> PreparedClip:
            try:
                return self._adapter.prepare(*read.result(), self._options.prompt.system)
            except InputError as error:
                raise BadInput(error) from None

        def attempt(group: Sequence[Task]) -> list[Row] | Row:
            """The records, or else what to store of the failure."""
            try:
                return self._model.compute(lambda: self._records(prepared(), group))
            except Exception as error:
                if isinstance(error, OutOfMemory):
                    prepared.cache_clear()
                    free_unused_memory()
                return failure(self._model, group[0].question, error)

        def alone(task: Task) -> Iterator[Row]:
            """Each part of the task by itself, so that a failure is stored for the part that causes it."""
            parts = [replace(task, methods=[])] if task.needs_logits else []
            parts += [replace(task, needs_logits=False, methods=[method]) for method in task.methods]
            for part in parts:
                made = attempt([part])
                if isinstance(made, list):
                    yield from made
                elif part.needs_logits:
                    yield _ids(task.question) | made
                    return
                else:
                    yield _ids(task.question) | part.methods[0].answer_key(task.question["key"])._asdict() | made

        records = []
        for group in batches(tasks, 1, QUESTIONS_AT_ONCE):
            made = attempt(group)
            records += made if isinstance(made, list) else [record for task in group for record in alone(task)]
        prepared.cache_clear()
        return {
            "logits": [record for record in records if "method" not in record],
            "answers": [record for record in records if "method" in record],
        }

    def _records(self, clip: PreparedClip, tasks: Sequence[Task]) -> list[Row]:
        """The logits and the answers of some questions about one clip, from forwards that they share."""
        decoder, queries = self._adapter.decoder, self._settings["queries"]
        requests = [self._request(clip, task.question) for task in tasks]
        new = [(task, request) for task, request in zip(tasks, requests, strict=True) if task.needs_logits]
        works: list[Callable[[], Any]] = []
        for _, request in new:
            # Not packed: other clips reuse it, and their records would then depend on which clip came first.
            request.modality_logits("t", queries)
            works += [partial(request.modality_logits, "av", queries), partial(request.first_logits, self._distortion)]
        together(decoder, works)
        logits = [_ids(task.question) | self._logits(request) for task, request in new]

        shared: list[Callable[[], Row | None]] = []
        single: list[Callable[[], Row | None]] = []
        for task, request in zip(tasks, requests, strict=True):
            for method in task.methods:
                is_shared = can_share(method.method, self._options.sampling)
                (shared if is_shared else single).append(partial(self._answer, method, task, request))
        longest = max(task.question["max_tokens"] for task in tasks)
        answers = [answer for batch in batches(shared, longest) for answer in together(decoder, batch)]
        answers += [work() for work in single]
        return logits + [answer for answer in answers if answer]

    def _request(self, clip: PreparedClip, question: Row) -> Request:
        history = self._options.prompt.history
        query = self._settings["queries"][0]
        choices = evidence_choices(question)
        row = evidence_row(question)
        request = Request(self._adapter, clip, question["prompt"], history, query, choices, row, self._text_only)
        request.missing_modality = self._settings["missing_modality"]  # a run that 0.2 began keeps all three weights
        return request

    def _logits(self, request: Request) -> Row:
        queries = self._settings["queries"]
        logits = request.first_logits(self._distortion)
        tokens = candidate_tokens(logits).tolist()
        return {
            **request.stored_evidence(self._distortion),
            **dict(zip(BRANCHES, logits[:, tokens], strict=True)),
            "tokens": tokens,
            "texts": self._adapter.token_texts(tokens),
            "modality_logits": request.modality_logits("av", queries),
            "text_modality_logits": request.modality_logits("t", queries),
            "given": str(request.given),
        }

    def _answer(self, method: RunMethod, task: Task, request: Request) -> Row | None:
        question, request = task.question, request.for_another_answer()
        # The plan has judged the gate of a question that was recorded before.
        is_unjudged = task.needs_logits and method.gated
        if is_unjudged and method.is_shut(question["max_tokens"], request.evidence(self._distortion)):
            return None
        key = method.answer_key(question["key"], method.rule.coefficients_for(request) if method.rule else ())
        sampling = self._options.sampling
        sampling = replace(sampling, seed=int(digest(int(sampling.seed or 0), question["key"])[:15], 16))
        evidence_reads = request.evidence_reads
        answer = generate(request, method.method, question["max_tokens"], sampling, keep_logits=bool(request.choices))
        if method.version and request.evidence_reads > evidence_reads:
            key = method.row_answer_key(question)
        return {
            **_ids(question),
            **key._asdict(),
            "tokens": answer.tokens,
            "text": answer.text,
            "choice_logits": choice_logits(answer.steps[0].uncut_logits, request.choice_tokens),
        }


def _ids(question: Row) -> Row:
    return {name: question[name] for name in ("key", "id", "clip")}
