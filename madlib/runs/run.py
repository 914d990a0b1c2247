"""`madlib.Run`: any rule and any gamma, replayed from a recorded run with no model."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from madlib.benchmarks import find_benchmark
from madlib.benchmarks.question import CLOSED_FORMS
from madlib.common.errors import InputError
from madlib.common.paths import user_path
from madlib.decoding.evidence import Evidence
from madlib.extraction import Weights
from madlib.fusion import GAMMA, PAPER_GAMMAS
from madlib.methods import MethodLike, as_method, named_methods
from madlib.runs import predictions
from madlib.runs.calibration import calibration, softmax
from madlib.runs.folds import Selection, select
from madlib.runs.logits import LACKS, NOT_RECORDED
from madlib.runs.methods import RunMethod
from madlib.runs.replay import NotGenerated, Replay
from madlib.runs.replies import Judge, Replies, Verdicts, given_replies, is_scored
from madlib.runs.scoring import Scorer, column_values
from madlib.runs.store import Store
from madlib.runs.subset import chosen_rows

Source: TypeAlias = MethodLike | pd.Series  # of replies: a method, or text made elsewhere and indexed by id


class EmptyRun(InputError):
    """The run has none of the questions that were asked for."""


class Run:
    """A recorded run, as it stood when it was opened. It has the DataFrame `questions` and the dict `settings`.

    `groups` and `limit` keep only the questions that those options of `record` choose. Below:

    - `method` is a name, a rule or a `Method`. Where only text is needed, it may be a Series of replies, by id.
    - `gamma` is by default the method's own, 2.5 for MAD and for rules.
    - `query` is the place of a wording in `settings["queries"]`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        groups: Collection[str] | None = None,
        limit: int | None = None,
        one_token: bool = False,
    ) -> None:
        self.folder = user_path(folder)
        self._groups, self._limit = groups, limit
        store = Store(self.folder)
        self.settings = store.settings()
        self.model_name = Path(self.settings["model"]).name
        self.benchmark = find_benchmark(self.settings["benchmark"], self.settings.get("demo_world", False))

        questions = store.questions()
        self._every_id = set(questions["id"].to_pylist())
        if groups is not None or limit is not None:
            rows = questions.select(["group", "clip", "video", "audio", "start"]).to_pylist()
            questions = questions.take(np.array(chosen_rows(rows, groups, limit), np.int64))
        self._clips = len(questions["clip"].unique())
        if one_token:
            questions = questions.filter(questions["max_tokens"].to_numpy() == 1)
        if not len(questions):
            raise EmptyRun(f"{self.folder} has no {'one-token answers' if one_token else 'questions yet'}.")
        self.questions = questions.to_pandas().assign(choices=list(map(tuple, questions["choices"].to_pylist())))
        self.scored = is_scored(self.questions)

        self._replay = Replay(store, self.settings, self.questions)
        self.logits, self.forced = self._replay.logits, self._replay.forced
        self.recorded = self.logits.recorded
        self.questions["given"] = pd.Series(self.logits.records["given"].to_pylist(), self.recorded, dtype="str")

    def __repr__(self) -> str:
        counts = f"{len(self.questions):,} questions on {self.questions['clip'].nunique():,} clips"
        return f"<Run of {self.model_name} on {self.benchmark.title}: {counts}, {len(self.failures)} failed>"

    def predict(
        self, method: Source = "mad", gamma: float | None = None, query: int = 0, scored_only: bool = False
    ) -> pd.DataFrame:
        """A row for each question, or with `scored_only` for each that has an answer.

        The columns are `id`, `video`, `group`, `prompt`, `label`, the first `token`, the raw `text`, the `prediction`
        (an answer, "unparsed" or "failed"), `correct` and `error`.
        """
        replies = self.replies(method, gamma, query, scored_only)
        verdicts = self.judge(replies)
        columns = {name: self.questions[name] for name in ("id", "video", "group", "prompt", "label")} | {
            "token": pd.arrays.IntegerArray(replies.tokens, replies.tokens < 0),
            "text": replies.texts,
            "prediction": verdicts.predictions,
            "correct": verdicts.correct
            if self.scored.all()
            else pd.arrays.BooleanArray(verdicts.correct, ~self.scored),
            "error": replies.errors,
        }
        return pd.DataFrame(columns)[self.scored] if scored_only else pd.DataFrame(columns)

    def score(
        self, method: Source = "mad", gamma: float | None = None, query: int = 0, by: str | None = None
    ) -> pd.DataFrame:
        """Percentages for each group and `overall`, or for each value of the benchmark's own column `by`.

        The columns are `accuracy` with its interval from `low` to `high`, `n`, `failed`, `unparsed`, `no_letter` and
        the benchmark's own metrics. Where `by` holds a list, a question counts under each of its values.
        """
        return self._scorer(by).score(self.verdicts(method, gamma, query))

    def compare(
        self, method: Source = "mad", baseline: Source = "base", gamma: float | None = None, query: int = 0
    ) -> pd.DataFrame:
        """The gain over the baseline in points, its interval, `p`, and how many answers were `fixed` and `broken`.

        Both sides get the gamma and the query.
        """
        return self.scorer.compare(self.verdicts(method, gamma, query), self.verdicts(baseline, gamma, query))

    def sweep(
        self, methods: Sequence[MethodLike] | Mapping[str, Source], gammas: Sequence[float | None] = (None,)
    ) -> pd.DataFrame:
        """`score` for every method at every gamma, as one long table. A dict gives them names of your own."""
        scores = []
        for name, method in named_methods(methods).items():
            own_gamma = GAMMA if isinstance(method, pd.Series) else as_method(method).gamma
            for gamma in gammas:
                shown = next(each for each in (gamma, own_gamma, GAMMA) if each is not None)
                scores.append(self.score(method, gamma).reset_index().assign(method=name, gamma=shown))
        table = pd.concat(scores, ignore_index=True)
        return table[["method", "gamma", *table.columns[:-2]]]

    def select_gamma(
        self, gammas: Sequence[float] = PAPER_GAMMAS, method: MethodLike = "mad", folds: int = 5, seed: int = 0
    ) -> Selection:
        """Choose gamma on some clips and judge it on the others, in turn.

        It gives the `best` on all clips, each of the `folds`' choice, and the held-out `score`.
        """
        return select(self.scorer, {float(gamma): self.verdicts(method, gamma) for gamma in gammas}, folds, seed)

    def select(
        self, methods: Mapping[Any, Source], gamma: float | None = None, folds: int = 5, seed: int = 0
    ) -> Selection:
        """As `select_gamma`, among any methods, such as one at several strengths. The choices are the dict's keys."""
        return select(self.scorer, {name: self.verdicts(each, gamma) for name, each in methods.items()}, folds, seed)

    def probabilities(self, method: MethodLike = "mad", gamma: float | None = None, query: int = 0) -> pd.DataFrame:
        """The softmax of the choices' fused logits, by id, for each yes/no and letter question that did not fail.

        There is a column for each choice, and 0 where a question lacks it. No cutoff or temperature is applied. A
        question is left out if your own method gave all its choices -inf.
        """
        logits = self._choice_logits(method, gamma, query)
        ids = pd.Index(self.questions["id"][logits.index])
        return pd.DataFrame(softmax(logits.to_numpy()), ids, logits.columns)

    def calibration(
        self,
        method: MethodLike = "mad",
        gamma: float | None = None,
        query: int = 0,
        by: str | None = None,
        baseline: MethodLike | None = None,
    ) -> pd.DataFrame:
        """The `auroc` and the expected calibration error `ece` of `probabilities`, with intervals, in `score`'s rows.

        With a baseline they are differences from its figures, each with the `p` of `compare`'s test.
        """
        places = pd.Series(np.arange(self.scored.sum()), np.flatnonzero(self.scored))
        sides = [self._choice_logits(each, gamma, query) for each in (method, baseline) if each is not None]
        rows = places.index.intersection(sides[0].index).intersection(sides[-1].index)
        is_label = self.questions["label"][rows].to_numpy(object)[:, None] == sides[0].columns.to_numpy(object)
        logits = [side.loc[rows].to_numpy() for side in sides]
        return calibration(self._scorer(by), places[rows].to_numpy(), is_label, *logits)

    def has(self, method: Source, gamma: float | None = None) -> bool:
        """Whether this method can be scored: it is replayed, or its answers have been generated for every question."""
        if isinstance(method, pd.Series):
            return bool(self.scored.any())
        chosen = RunMethod(method, gamma, self.settings)
        linear = chosen.replayed or chosen.rule
        if not self.scored.any() or (linear and linear.needs_evidence and not self.has_evidence):
            return False
        try:
            answers = self._replay.generated(chosen, 0, self.scored)
        except NotGenerated:
            return False
        return all("key" in answer or self.logits.errors[row] for row, answer in answers.items())

    def weights(self, query: int = 0) -> pd.DataFrame:
        """The self-assessment of each question that did not fail."""
        weights = pd.DataFrame(self.logits.weights(self._replay.checked(query)), self.recorded, Weights._fields)
        return self.questions[["id", "video", "group", "prompt"]].join(weights, how="inner")

    def evidence(self, question_id: str, query: int = 0) -> Evidence:
        """What a rule is given for one question."""
        return self.logits.evidence(self._replay.checked(query))[self._place(question_id)]

    def candidates(self, question_id: str) -> pd.DataFrame:
        """The tokens that some rule could choose for one question, with their text and each branch's logit."""
        place = self._place(question_id)
        hull = self.logits.hull
        tokens = pd.Index(self.logits.tokens[hull.span(place)], name="token")
        return pd.DataFrame({"text": self.logits.texts(hull.span(place)), **hull.of_question(place)}, tokens)

    def choice_logits(self, question_id: str) -> pd.DataFrame:
        """Each branch's logit for each choice of a yes/no or letter question."""
        place = self._place(question_id)
        question = self.question(self.recorded[place])
        if question["form"] not in CLOSED_FORMS:
            raise InputError(f"The question {question_id!r} is not a yes/no or letter question.")
        if place not in self.logits.with_choices:
            raise InputError(LACKS.format("logits for their choices"))
        logits = self.logits.choices.of_question(int(np.searchsorted(self.logits.with_choices, place)))
        return pd.DataFrame(logits, list(question["choices"]))

    @property
    def has_evidence(self) -> bool:
        """Whether a rule can be given the evidence. A run that madlib 0.2 began has none."""
        return self.logits.has_evidence

    @property
    def answers(self) -> pd.DataFrame:
        """Every generated answer, also those of earlier versions of your own methods."""
        columns = ["key", "method", "gamma", "version", "text", "error"]
        answers = pd.DataFrame(self._replay.answers.values(), columns=columns).astype({"key": "str"})
        return self.questions[["id", "key"]].merge(answers).drop(columns="key")

    @property
    def failures(self) -> pd.DataFrame:
        """The questions that have no logits, with the reason."""
        return self.questions[["id", "video", "group"]].assign(error=self.logits.errors).dropna(subset="error")

    def one_token(self) -> "Run":
        """The same run without its questions whose answers take several tokens, so that any rule can be replayed."""
        if (self.questions["max_tokens"] == 1).all():
            return self
        return Run(self.folder, self._groups, self._limit, one_token=True)

    def export(
        self, path: str | os.PathLike[str], method: Source = "mad", gamma: float | None = None, query: int = 0
    ) -> None:
        """Write `predict` as .csv, .xlsx, .json or .jsonl. JSON of CMM or AVHBench is as the paper's code writes it."""
        if (target := user_path(path)).exists():
            raise InputError(f"{path} already exists.")
        fields = [json.loads(text) for text in self.questions["fields"]]
        predictions.export(target, self.settings["benchmark"], self.predict(method, gamma, query), fields)

    # The rest serves madlib's own reports.

    @property
    def conditions(self) -> dict[str, Any]:
        """Its settings, with a `window` or a `limit` only where it is not the benchmark's usual."""
        is_sample = self.settings.get("sample") or self._clips == self._limit
        window = None if self.settings["window"] == self.benchmark.window else self.settings["window"]
        return self.settings | {"window": window, "limit": self._clips if is_sample else None}

    @property
    def unrecorded(self) -> int:
        """How many questions have not been tried yet."""
        return int((self.logits.errors == NOT_RECORDED).sum())

    def question(self, row: int) -> dict[str, Any]:
        """A row of `questions`, with None for what is missing."""
        return {name: None if value != value else value for name, value in self.questions.iloc[row].items()}

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.questions)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.questions[self.scored], self.benchmark)

    def replies(self, method: Source, gamma: float | None = None, query: int = 0, scored_only: bool = True) -> Replies:
        if isinstance(method, pd.Series):
            return given_replies(method, self.questions["id"].tolist(), self.scored, self._every_id)
        wanted = self.scored if scored_only else np.ones_like(self.scored)
        return self._replay.replies(RunMethod(method, gamma, self.settings), query, wanted)

    def verdicts(self, method: Source, gamma: float | None = None, query: int = 0) -> Verdicts:
        """For the questions that have a label."""
        return self.judge(self.replies(method, gamma, query)).take(self.scored)

    def _scorer(self, by: str | None) -> Scorer:
        if by is None:
            return self.scorer
        questions = self.questions[self.scored]
        return Scorer(questions, self.benchmark, column_values(questions, by))

    def _choice_logits(self, method: MethodLike, gamma: float | None, query: int) -> pd.DataFrame:
        """[row, choice], with -inf for a choice that a question lacks."""
        if isinstance(method, pd.Series):
            raise InputError("Replies made elsewhere are text, and have no probabilities.")
        closed = self.questions["form"].isin(CLOSED_FORMS).to_numpy()
        if not closed.any():
            raise InputError("Only yes/no and letter questions have probabilities, and this run has none.")
        fused = self._replay.choice_logits(RunMethod(method, gamma, self.settings), query, closed)
        choices = self.questions["choices"].tolist()
        rows = [dict(zip(choices[row], values, strict=True)) for row, values in fused.items()]
        columns = list(dict.fromkeys(choice for row in np.flatnonzero(closed) for choice in choices[row]))
        return pd.DataFrame(rows, list(fused), columns, float).fillna(-np.inf)

    def _place(self, question_id: str) -> int:
        if question_id not in self._places:
            raise InputError(f"{self.folder} has no logits for a question with the id {question_id!r}.")
        return self._places[question_id]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.questions["id"].to_numpy()[self.recorded])}
