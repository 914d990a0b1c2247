"""`madlib.Run`: any rule and any gamma, replayed from a recorded run with no model."""

import json
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from madlib.benchmarks import find_benchmark
from madlib.benchmarks.question import Form
from madlib.errors import InputError
from madlib.extraction import Weights
from madlib.fusion import GAMMA, PAPER_GAMMAS, RULES, Rule
from madlib.options import WITHOUT_WEIGHTS, answer_key, choose_method, named_methods
from madlib.runs import predictions, selection
from madlib.runs.logits import StoredLogits
from madlib.runs.replies import Judge, Replies, given_replies, is_scored
from madlib.runs.scoring import Scorer, column_values
from madlib.runs.store import Store
from madlib.runs.subset import chosen_rows

NOT_RECORDED = "It has not been recorded yet."
LETTERS = np.array(list(ascii_uppercase), object)

Source: TypeAlias = str | Rule | pd.Series  # of replies: a method's name, a rule, or text made elsewhere, by id


class EmptyRun(InputError):
    """The run has none of the questions that were asked for."""


class Run:
    """A recorded run, as it stood when it was opened. `query` is a place in `settings["queries"]`.

    `groups` and `limit` keep only the questions that those options of `madlib.record` choose, and `one_token` only
    those on which any rule can be replayed.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        groups: Collection[str] | None = None,
        limit: int | None = None,
        one_token: bool = False,
    ) -> None:
        self.folder, self._groups, self._limit = Path(folder).expanduser(), groups, limit
        store = Store(self.folder)
        self.settings, questions = store.settings(), store.questions()
        self._every_id = set(questions["id"].to_pylist())
        if groups is not None or limit is not None:
            rows = questions.select(["group", "clip", "video", "audio", "start"]).to_pylist()
            questions = questions.take(np.array(chosen_rows(rows, groups, limit), np.int64))
        self._clips = len(questions["clip"].unique())
        if one_token:
            questions = questions.filter(questions["max_tokens"].to_numpy() == 1)
        if not len(questions):
            raise EmptyRun(f"{self.folder} has no {'one-token answers' if one_token else 'questions yet'}.")
        self.model_name = Path(self.settings["model"]).name
        self.benchmark = find_benchmark(self.settings["benchmark"], self.settings.get("demo_world", False))
        self.questions = questions.to_pandas().assign(choices=list(map(tuple, questions["choices"].to_pylist())))
        self._keys = questions["key"].to_pylist()
        self.scored = is_scored(self.questions)
        self.forced = (self.questions["form"] == Form.LETTER).to_numpy() & self.settings["forced_choice"]
        self._generated = (self.questions["max_tokens"] > 1).to_numpy()

        records, self._errors = store.records("logits"), np.full(len(questions), NOT_RECORDED, object)
        by_key = {key: place for place, key in enumerate(records["key"].to_pylist())}
        places = {row: by_key[key] for row, key in enumerate(self._keys) if key in by_key}
        self._errors[list(places)] = records["error"].to_numpy()[list(places.values())]
        self.recorded = np.flatnonzero(pd.isna(self._errors))  # the questions that `logits` holds, in order
        records = records.take(np.array([places[row] for row in self.recorded.tolist()], np.int64))
        forced = np.flatnonzero(self.forced[self.recorded])
        self.logits = StoredLogits(records, forced, self.settings["missing_modality"])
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
        settings, clips = self.settings, self._clips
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

    def one_token(self) -> "Run":
        """The same run without its questions whose answers take several tokens, so that any rule can be replayed."""
        return Run(self.folder, self._groups, self._limit, one_token=True) if self._generated.any() else self

    def has(self, method: Source, gamma: float = GAMMA) -> bool:
        """Whether this method can be scored: it is replayed, or its answers have been generated for every question."""
        if isinstance(method, pd.Series):
            return bool(self.scored.any())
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
        place = self._place(question_id, self.recorded, "logits")
        span, logits = self.logits.span(place), self.logits.of_question(place)
        return pd.DataFrame(
            {"text": self.logits.texts(span), **logits}, pd.Index(self.logits.tokens[span], name="token")
        )

    def letter_logits(self, question_id: str) -> pd.DataFrame:
        """Each branch's logit for each letter of a question that is scored as a forced choice."""
        place = self._place(question_id, self.recorded[self.logits.forced], "letters' logits")
        return pd.DataFrame(self.logits.choices.of_question(place), LETTERS[: self.logits.choices.counts[place]])

    def predict(
        self, method: Source = "mad", gamma: float = GAMMA, query: int = 0, scored_only: bool = False
    ) -> pd.DataFrame:
        """One row per question. `prediction` is its answer, "unparsed" or "failed"; `correct` needs a label.

        In place of a method, here and in `score` and `compare`, give a Series of replies that is indexed by id.
        """
        replies = self.replies(method, gamma, query, self.scored if scored_only else True)
        verdicts = self.judge(replies.judged.tolist())
        correct = verdicts.correct
        columns = {name: self.questions[name] for name in ("id", "video", "group", "prompt", "label")} | {
            "token": pd.arrays.IntegerArray(replies.tokens, replies.tokens < 0),
            "text": replies.texts,
            "prediction": verdicts.predictions,
            "correct": correct if self.scored.all() else pd.arrays.BooleanArray(correct, ~self.scored),
            "error": replies.errors,
        }
        return pd.DataFrame(columns)[self.scored] if scored_only else pd.DataFrame(columns)

    def score(
        self, method: Source = "mad", gamma: float = GAMMA, query: int = 0, by: str | None = None
    ) -> pd.DataFrame:
        """Percentages for each group and overall, or for each value of the benchmark's own column `by`."""
        if by is None:
            scorer = self.scorer
        else:
            questions = self.questions[self.scored]
            scorer = Scorer(questions, self.benchmark, column_values(questions, by))
        replies = self.replies(method, gamma, query, self.scored)
        return scorer.score(replies.judged[self.scored].tolist(), replies.texts[self.scored].tolist())

    def compare(
        self, method: Source = "mad", baseline: Source = "base", gamma: float = GAMMA, query: int = 0
    ) -> pd.DataFrame:
        """The gain over the baseline in points, with its interval and p-value. Both get the gamma and the query."""
        return self.scorer.compare(*(self.scored_texts(each, gamma, query) for each in (method, baseline)))

    def sweep(
        self, methods: Sequence[str | Rule] | Mapping[str, Source], gammas: Sequence[float] = (GAMMA,)
    ) -> pd.DataFrame:
        """`score` for every method at every gamma, as one long table. A mapping gives them names of your own."""
        scores = [
            self.score(method, gamma).reset_index().assign(method=name, gamma=gamma)
            for name, method in named_methods(methods).items()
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
        self, path: str | os.PathLike[str], method: Source = "mad", gamma: float = GAMMA, query: int = 0
    ) -> None:
        """Write `predict` as .csv or .xlsx. JSON of CMM or AVHBench has the keys of the paper's code."""
        if (target := Path(path).expanduser()).exists():
            raise InputError(f"{path} already exists.")
        fields = [json.loads(text) for text in self.questions["fields"]]
        predictions.export(target, self.settings["benchmark"], self.predict(method, gamma, query), fields)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.questions[self.scored], self.benchmark)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.questions)

    def scored_texts(self, method: Source, gamma: float, query: int = 0) -> list[str | None]:
        """What the judge is given for each question that has a label."""
        return self.replies(method, gamma, query, self.scored).judged[self.scored].tolist()

    def replies(self, method: Source, gamma: float, query: int, among: np.ndarray | bool = True) -> Replies:
        """Replayed from logits where an answer is one token of a linear rule, and otherwise as generated."""
        if isinstance(method, pd.Series):
            return given_replies(method, self.questions["id"].tolist(), self.scored, self._every_id)
        choose_method(method, gamma)
        replies, rule = Replies.blank(self._errors), RULES.get(method) if isinstance(method, str) else method
        generated, query = (self._generated | (rule is None)) & among, self._checked(query)
        if rule and len(self.recorded) and not generated.all():
            coefficients = self.logits.coefficients(rule, gamma, query)
            winners = self.logits.winners(coefficients)
            replies.tokens[self.recorded] = self.logits.tokens[winners]
            replies.texts[self.recorded] = self.logits.texts(winners)
            replies.letters[self.recorded[self.logits.forced]] = LETTERS[self.logits.forced_choices(coefficients)]
        if generated.any():
            answers = self._generated_by(method, gamma, query)
            for row in np.flatnonzero(generated).tolist():
                answer = answers.get(self._keys[row]) or {"error": self._errors[row] or NOT_RECORDED}
                replies.tokens[row] = answer["tokens"][0] if answer.get("tokens") else -1
                replies.texts[row], replies.errors[row] = answer.get("text"), answer["error"]
                if self.forced[row] and not answer["error"]:
                    replies.letters[row] = LETTERS[np.argmax(answer["choice_logits"])]
        return replies

    def _generated_by(self, method: str | Rule, gamma: float, query: int) -> dict[str, dict[str, Any]]:
        if not isinstance(method, str) or (query and method not in WITHOUT_WEIGHTS):
            raise InputError(
                f"These answers were generated token by token, so {'another query' if query else 'your own rule'} "
                "cannot be replayed on them. Use model.ask, or run.one_token() for the other questions."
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

    def _place(self, question_id: str, among: np.ndarray, what: str) -> int:
        [places] = np.nonzero(self.questions["id"].to_numpy()[among] == question_id)
        if not len(places):
            raise InputError(f"{self.folder} has no {what} for a question with the id {question_id!r}.")
        return int(places[0])
