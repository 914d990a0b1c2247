"""`madlib.Run`: any rule and any gamma, replayed from a recorded run with no model."""

import json
import os
import shlex
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from madlib.benchmarks import find_benchmark
from madlib.distortion import BRANCHES
from madlib.errors import InputError
from madlib.extraction import Weights
from madlib.fusion import GAMMA, PAPER_GAMMAS, RULES, Rule
from madlib.options import answer_key, choose_method
from madlib.runs import predictions, selection
from madlib.runs.logits import StoredLogits
from madlib.runs.scoring import Scorer, is_scored, parse_replies
from madlib.runs.store import Store
from madlib.runs.subset import chosen_rows

NOT_RECORDED = "It has not been recorded yet."


class EmptyRun(InputError):
    """The run has none of the questions that were asked for."""


class Replies(NamedTuple):
    """One of each for every question. A failure has an error, no text and the token -1."""

    tokens: np.ndarray
    texts: np.ndarray
    errors: np.ndarray


class Run:
    """A recorded run, as it stood when it was opened. `query` is a place in `settings["queries"]`.

    `groups` and `limit` keep only the questions that those options of `madlib.record` choose.
    """

    def __init__(
        self, folder: str | os.PathLike[str], groups: Collection[str] | None = None, limit: int | None = None
    ) -> None:
        self.folder = Path(folder).expanduser()
        store = Store(self.folder)
        self.settings, questions = store.settings(), store.questions()
        if groups is not None or limit is not None:
            questions = questions.take(np.array(chosen_rows(questions.to_pylist(), groups, limit), np.int64))
        if not len(questions):
            raise EmptyRun(f"Nothing has been recorded in {self.folder} yet.")
        self._limit = limit
        self.model_name = Path(self.settings["model"]).name
        self.benchmark = find_benchmark(self.settings["benchmark"])
        self.questions = questions.to_pandas().assign(choices=list(map(tuple, questions["choices"].to_pylist())))
        self._keys = questions["key"].to_pylist()
        self.scored = is_scored(self.questions)
        self._generated = (self.questions["max_tokens"] > 1).to_numpy()

        records, self._errors = store.records("logits"), np.full(len(questions), NOT_RECORDED, object)
        by_key = {key: place for place, key in enumerate(records["key"].to_pylist())}
        places = {row: by_key[key] for row, key in enumerate(self._keys) if key in by_key}
        self._errors[list(places)] = records["error"].to_numpy()[list(places.values())]
        self.recorded = np.flatnonzero(pd.isna(self._errors))  # the questions that `logits` holds, in order
        records = records.take(np.array([places[row] for row in self.recorded.tolist()], np.int64))
        self.logits = StoredLogits(records)
        self.questions["given"] = pd.Series(records["given"].to_pylist(), self.recorded, dtype="str")
        self._answers: dict[Any, dict[str, dict[str, Any]]] = {}
        for answer in store.records("answers").to_pylist():
            self._answers.setdefault((answer["method"], answer["gamma"]), {})[answer["key"]] = answer

    def __repr__(self) -> str:
        counts = f"{len(self.questions):,} questions on {self.questions['clip'].nunique():,} clips"
        return f"<Run of {self.model_name} on {self.benchmark.title}: {counts}, {len(self.failures)} failed>"

    @property
    def failures(self) -> pd.DataFrame:
        """The questions that have no logits, with the reason."""
        return self.questions[["id", "video", "group"]].assign(error=self._errors).dropna(subset="error")

    @property
    def conditions(self) -> dict[str, Any]:
        """Its settings, with a `window` or a `limit` only where it is not the benchmark's usual."""
        settings, clips = self.settings, self.questions["clip"].nunique()
        is_sample = settings.get("sample") or clips == self._limit
        window = None if settings["window"] == self.benchmark.window else settings["window"]
        return settings | {"window": window, "limit": clips if is_sample else None}

    @property
    def unrecorded(self) -> int:
        """How many questions have not been tried yet."""
        return int((self._errors == NOT_RECORDED).sum())

    def question(self, row: int) -> dict[str, Any]:
        """A row of `questions`, with None for what is missing."""
        return {name: None if value != value else value for name, value in self.questions.iloc[row].items()}

    def has(self, method: str | Rule, gamma: float = GAMMA) -> bool:
        """Whether this method can be scored: it is replayed, or its answers have been generated for every question."""
        is_linear = callable(method) or method in RULES
        generated = self.scored & (self._generated | (not is_linear))
        if not generated.any():
            return bool(self.scored.any())
        if not isinstance(method, str) or list(key := answer_key(method, gamma)) not in self.settings["generated"]:
            return False
        answers = self._answers.get(key, {})
        return all(self._keys[row] in answers for row in self.recorded[generated[self.recorded]])

    def weights(self, query: int = 0) -> pd.DataFrame:
        """The self-assessment of each question that did not fail."""
        weights = pd.DataFrame(self.logits.weights(self._checked(query)), self.recorded, Weights._fields)
        return self.questions[["id", "video", "group", "prompt"]].join(weights, how="inner")

    def candidates(self, question_id: str) -> pd.DataFrame:
        """One question's stored tokens, with their text and each branch's logit."""
        [places] = np.nonzero(self.questions["id"].to_numpy()[self.recorded] == question_id)
        if not len(places):
            raise InputError(f"{self.folder} has no logits for a question with the id {question_id!r}.")
        span = self.logits.starts[places[0]] + np.arange(self.logits.counts[places[0]])
        logits = {branch: self.logits.branches[branch][span] for branch in BRANCHES}
        return pd.DataFrame(
            {"text": self.logits.texts(span), **logits}, pd.Index(self.logits.tokens[span], name="token")
        )

    def predict(
        self, method: str | Rule = "mad", gamma: float = GAMMA, query: int = 0, scored_only: bool = False
    ) -> pd.DataFrame:
        """One row per question. `prediction` is a choice, "unparsed" or "failed"; `correct` needs a label."""
        tokens, texts, errors = self.replies(method, gamma, query, self.scored if scored_only else True)
        parsed = parse_replies(texts.tolist(), self._choices)
        correct = (parsed == self._labels) & (tokens >= 0)
        columns = {name: self.questions[name] for name in ("id", "video", "group", "prompt", "label")} | {
            "token": pd.arrays.IntegerArray(tokens, tokens < 0),
            "text": texts,
            "prediction": parsed,
            "correct": correct if self.scored.all() else pd.arrays.BooleanArray(correct, ~self.scored),
            "error": errors,
        }
        return pd.DataFrame(columns)[self.scored] if scored_only else pd.DataFrame(columns)

    def score(
        self, method: str | Rule = "mad", gamma: float = GAMMA, query: int = 0, by: str | None = None
    ) -> pd.DataFrame:
        """Percentages for each group and overall, or for each value of the benchmark's own column `by`."""
        scorer = self.scorer if by is None else Scorer(self.questions[self.scored], self.benchmark, self._column(by))
        return scorer.score(self.scored_texts(method, gamma, query))

    def compare(
        self, method: str | Rule = "mad", baseline: str | Rule = "base", gamma: float = GAMMA, query: int = 0
    ) -> pd.DataFrame:
        """The gain over the baseline in points, on the same questions, with its interval and p-value."""
        return self.scorer.compare(self.scored_texts(method, gamma, query), self.scored_texts(baseline, gamma))

    def sweep(self, methods: Sequence[str | Rule], gammas: Sequence[float] = (GAMMA,)) -> pd.DataFrame:
        """`score` for every method at every gamma, as one long table."""
        scores = [
            self.score(method, gamma).reset_index().assign(method=choose_method(method).name, gamma=gamma)
            for method in ([methods] if isinstance(methods, str) else methods)
            for gamma in gammas
        ]
        table = pd.concat(scores, ignore_index=True)
        return table[["method", "gamma", *table.columns[:-2]]]

    def select_gamma(
        self, gammas: Sequence[float] = PAPER_GAMMAS, method: str | Rule = "mad", folds: int = 5, seed: int = 0
    ) -> selection.Selection:
        """Choose gamma on some clips and judge it on the others, in turn."""
        return selection.select_gamma(self, gammas, method, folds, seed)

    def export(
        self, path: str | os.PathLike[str], method: str | Rule = "mad", gamma: float = GAMMA, query: int = 0
    ) -> None:
        """Write `predict` as .csv or .xlsx. A .json file of CMM or AVHBench is in the format of the paper's code."""
        if (target := Path(path).expanduser()).exists():
            raise InputError(f"{path} already exists.")
        predictions.export(target, self.settings["benchmark"], self.predict(method, gamma, query), self._fields)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.questions[self.scored], self.benchmark)

    def scored_texts(self, method: str | Rule, gamma: float, query: int = 0) -> list[str | None]:
        return self.replies(method, gamma, query, self.scored).texts[self.scored].tolist()

    def replies(self, method: str | Rule, gamma: float, query: int, among: np.ndarray | bool = True) -> Replies:
        """Replayed from logits where an answer is one token of a linear rule, and otherwise as generated."""
        choose_method(method, gamma)
        count, rule = len(self.questions), RULES.get(method) if isinstance(method, str) else method
        replies = Replies(np.full(count, -1), np.full(count, None, object), self._errors.copy())
        generated = (self._generated | (rule is None)) & among
        if rule and len(self.recorded) and not generated.all():
            winners = self.logits.winners(self.logits.coefficients(rule, gamma, self._checked(query)))
            replies.tokens[self.recorded] = self.logits.tokens[winners]
            replies.texts[self.recorded] = self.logits.texts(winners)
        if generated.any():
            answers = self._generated_by(method, gamma, query)
            for row in np.flatnonzero(generated).tolist():
                answer = answers.get(self._keys[row]) or {"error": self._errors[row] or NOT_RECORDED}
                replies.tokens[row] = answer["tokens"][0] if answer.get("tokens") else -1
                replies.texts[row], replies.errors[row] = answer.get("text"), answer["error"]
        return replies

    def _generated_by(self, method: str | Rule, gamma: float, query: int) -> dict[str, dict[str, Any]]:
        if not isinstance(method, str) or query:
            raise InputError(
                f"These answers were generated token by token, so {'another query' if query else 'your own rule'} "
                "cannot be replayed on them. Use model.ask, or record only the groups with one-token answers."
            )
        key = answer_key(method, gamma)
        if list(key) not in self.settings["generated"]:
            options = f"--methods {method}" + f" --gammas {gamma:g}" * (key[1] is not None)
            cause = "Answers of several tokens" if method in RULES else f"The answers of {method}"
            raise InputError(f"{cause} cannot be replayed, and these were not recorded. {self._remedy(options)}")
        return self._answers.get(key, {})

    def _checked(self, query: int) -> int:
        if query not in range(count := len(self.settings["queries"])):
            recorded = f"This run has {count} wording{'s' * (count > 1)} of the modality query, numbered from 0"
            raise InputError(f"{recorded}, so no query {query!r}. {self._remedy('--queries 5')}")
        return query

    def _remedy(self, options: str) -> str:
        return (
            f"Add {options} to the `madlib record` command that made {shlex.quote(str(self.folder))}, and run it again."
        )

    def _column(self, name: str) -> pd.Series:
        table = pd.DataFrame(self._fields, dtype=object).assign(group=self.questions["group"])[self.scored]
        if name not in table:
            raise InputError(f"There is no column {name!r}. Choose from {', '.join(table)}.")
        return table[name].map(lambda value: "" if pd.isna(value) else str(value))

    @cached_property
    def _fields(self) -> list[dict[str, Any]]:
        return [json.loads(text) for text in self.questions["fields"]]

    @cached_property
    def _choices(self) -> list[tuple[str, ...]]:
        return self.questions["choices"].tolist()

    @cached_property
    def _labels(self) -> np.ndarray:
        return self.questions["label"].to_numpy(object)
