"""The stored logits of a run, laid end to end so that a rule is replayed for every question at once."""

from collections.abc import Container
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from madlib.benchmarks.question import evidence_choices, evidence_row
from madlib.common.errors import InputError
from madlib.decoding.evidence import Evidence, make_evidence
from madlib.distortion import BRANCHES
from madlib.extraction import Weights, modality_weights
from madlib.fusion import Coefficients, fuse
from madlib.methods import LinearMethod
from madlib.runs.methods import AnswerKey, RunMethod

NOT_RECORDED = "It has not been recorded yet."
EVIDENCE_COLUMNS = ("choice_logits", "entropy", "top_tokens", "top_texts", "top_probabilities", "streams")
LACKS = "madlib 0.2 recorded this run's questions, and stored no {}. Record the benchmark into a new folder."


class Candidates:
    """What some questions' answers are chosen from: `counts[i]` candidates for question i, with a logit per branch."""

    def __init__(self, counts: np.ndarray, branches: dict[str, np.ndarray]) -> None:
        self.counts, self.branches = counts, branches
        self.starts = np.cumsum(counts) - counts

    def span(self, question: int) -> np.ndarray:
        return self.starts[question] + np.arange(self.counts[question])

    def of_question(self, question: int) -> dict[str, np.ndarray]:
        """Its candidates' logits, by branch."""
        span = self.span(question)
        return {branch: logits[span] for branch, logits in self.branches.items()}

    def fused(self, coefficients: np.ndarray) -> np.ndarray:
        """Eq. 9 for every candidate, in float32 and in live decoding's order, so that even the rounding is the same."""
        with np.errstate(over="ignore", invalid="ignore"):
            scales = Coefficients(*(column.repeat(self.counts) for column in coefficients.T.astype(np.float32)))
            fused = fuse(self.branches, scales)
        if not np.isfinite(fused).all():
            raise InputError("These coefficients are too large: the fused logits are not finite.")
        return fused

    def winners(self, coefficients: np.ndarray) -> np.ndarray:
        """Where each question's chosen candidate stands among all. The first wins a tie."""
        fused = self.fused(coefficients)
        places = np.flatnonzero(fused == np.maximum.reduceat(fused, self.starts).repeat(self.counts))
        return places[np.searchsorted(places, self.starts)]


class StoredLogits:
    """The records of these questions. `recorded` has the rows of those that succeeded, and the rest follow its order.

    `hull` holds the first token's candidates, by ascending id. `choices` holds the logits of the choices, for the
    places in `recorded` that are `with_choices`.
    """

    def __init__(self, records: pa.Table, questions: pd.DataFrame, missing_modality: str | None) -> None:
        self._questions, self._missing_modality = questions, missing_modality
        by_key = {key: place for place, key in enumerate(records["key"].to_pylist())}
        places = np.array([by_key.get(key, -1) for key in questions["key"].tolist()], np.int64)
        self.errors = np.array([*records["error"].to_pylist(), NOT_RECORDED], object)[places]
        self.recorded = np.flatnonzero(pd.isna(self.errors))
        self.records = records = records.take(places[self.recorded])

        branches = {branch: pc.list_flatten(records[branch]).to_numpy() for branch in BRANCHES}
        self.hull = Candidates(pc.list_value_length(records["tokens"]).to_numpy(), branches)
        self.tokens = pc.list_flatten(records["tokens"]).to_numpy()
        self._texts = pc.list_flatten(records["texts"])

        choices = records["choice_logits"].combine_chunks()
        counts = choices.value_lengths().fill_null(0).to_numpy()
        by_branch = choices.flatten().flatten().to_numpy().reshape(-1, len(BRANCHES)).T
        self.with_choices = np.flatnonzero(counts)
        self.choices = Candidates(counts[self.with_choices], dict(zip(BRANCHES, by_branch, strict=True)))

        self._weights: dict[int, np.ndarray] = {}
        self._evidence: dict[int, dict[int, Evidence]] = {}

    @cached_property
    def queries(self) -> int:
        """How many wordings of the modality query every question has."""
        return min(self.records["modality_logits"].combine_chunks().value_lengths().to_pylist(), default=1)

    @property
    def has_evidence(self) -> bool:
        return not self.records["entropy"].null_count

    def texts(self, places: np.ndarray) -> np.ndarray:
        return self._texts.take(places).to_numpy(zero_copy_only=False)

    def weights(self, query: int) -> np.ndarray:
        """[question, 3], from the same function as in live decoding."""
        if query not in self._weights:
            if len(self.recorded) and query >= self.queries:
                raise InputError(f"Query {query} is recorded for only some questions. Finish recording the run.")
            word_logits = self.records["modality_logits"].to_pylist()
            rows = [modality_weights(words[query], self._missing_modality) for words in word_logits]
            self._weights[query] = np.array(rows).reshape(-1, len(Weights._fields))
        return self._weights[query]

    def evidence(self, query: int) -> list[Evidence]:
        if not self.has_evidence:
            raise InputError(LACKS.format("evidence for a rule"))
        return list(self._evidence_by_row(query).values())

    def shut(self, method: RunMethod) -> np.ndarray:
        """A mask of the questions where the method's gate is known to be shut, and its answer is replayed."""
        evidence = self._evidence_by_row(0) if method.gated else {}
        lengths = enumerate(self._questions["max_tokens"].tolist())
        return np.array([method.is_shut(max_tokens, evidence.get(row)) for row, max_tokens in lengths], bool)

    def coefficients(self, method: LinearMethod, query: int) -> np.ndarray:
        """[question, branch]. A user's rule may hold an `if` or a `max`, so it is called once for each question."""
        weights = self.weights(query)
        if method.takes_arrays:
            scales = method.rule(Weights(*weights.T), method.gamma)
            return np.stack([np.broadcast_to(scale, len(weights)) for scale in scales], axis=1, dtype=float)
        evidence = self.evidence(query) if method.needs_evidence else [None] * len(weights)
        rows = [method.coefficients(Weights(*row), each) for row, each in zip(weights.tolist(), evidence, strict=True)]
        return np.array(rows).reshape(-1, len(BRANCHES))

    def answer_keys(self, method: RunMethod, stored: Container[AnswerKey]) -> list[AnswerKey]:
        """For every question, the key of the answer that this method generates."""
        coefficients = {}
        if method.rule:
            coefficients = dict(zip(self.recorded.tolist(), self.coefficients(method.rule, 0).tolist(), strict=True))
        keys = [method.answer_key(key, coefficients.get(row, ())) for row, key in enumerate(self._questions["key"])]
        if method.version:
            row_keys = map(method.row_answer_key, self._questions.to_dict("records"))
            keys = [row_key if row_key in stored else key for key, row_key in zip(keys, row_keys, strict=True)]
        return keys

    def _evidence_by_row(self, query: int) -> dict[int, Evidence]:
        """Of the questions that have any: format 1 stored none."""
        if query not in self._evidence:
            self.weights(query)  # which refuses a query that some lack
            has_evidence = self.records["entropy"].is_valid().to_numpy()
            records = self.records.select([*EVIDENCE_COLUMNS, "text_modality_logits"]).filter(has_evidence)
            rows = self.recorded[has_evidence].tolist()
            columns = zip(*(records[name].to_numpy() for name in EVIDENCE_COLUMNS), strict=True)
            word_logits = records["text_modality_logits"].to_pylist()
            questions = self._questions.iloc[rows].to_dict("records")
            self._evidence[query] = {
                row: make_evidence(
                    dict(zip(EVIDENCE_COLUMNS, values, strict=True)),
                    evidence_choices(question),
                    modality_weights(words[query], self._missing_modality),
                    evidence_row(question),
                )
                for row, values, words, question in zip(rows, columns, word_logits, questions, strict=True)
            }
        return self._evidence[query]
