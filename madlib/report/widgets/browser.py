"""A widget to go through recorded runs: the questions that a method fixed, broke or failed on."""

import html
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import ipywidgets as widgets
import numpy as np
import pandas as pd

from madlib.distortion import BRANCHES
from madlib.extraction import Weights
from madlib.fusion import GAMMA
from madlib.media import read_clip
from madlib.methods import MethodLike
from madlib.report.tables import fixed
from madlib.report.widgets.controls import Candidates, FusionControls, Methods, StoredAnswer
from madlib.report.widgets.display import Widget
from madlib.report.widgets.picker import QuestionPicker, Runs, listed
from madlib.report.widgets.views import paragraph, player, reporting
from madlib.runs.replay import NotGenerated
from madlib.runs.run import Run

FILTERS = ("fixed", "broken", "failed", "all")


class Predictions(NamedTuple):
    """One method's, with a place for each question."""

    is_known: np.ndarray
    replies: np.ndarray  # whole, or the letter of a forced choice
    correct: np.ndarray
    failed: np.ndarray


def _predictions(run: Run, method: MethodLike, gamma: float | None) -> Predictions:
    replies = run.replies(method, gamma, scored_only=False)
    texts = np.where(replies.letters.astype(bool), replies.letters, replies.texts)
    return Predictions(np.ones(len(texts), bool), texts, run.judge(replies).correct, pd.notna(replies.errors))


class RunBrowser(Widget):
    """Go through the questions that a method fixed, broke or failed on, in a run or in a list or dict of runs.

    `methods` are your own. The method and gamma apply to the whole run, and the weights to the question on show.
    """

    def __init__(self, run: Runs, gamma: float = GAMMA, methods: Methods = ()) -> None:
        recorded = [name for each in listed(run) for name, _ in each.settings["generated"]]
        self.controls = FusionControls(gamma, methods, recorded)
        self.method, self.gamma = self.controls.method, self.controls.gamma
        self.filter = widgets.ToggleButtons(
            options=FILTERS, style={"button_width": "68px"}, layout={"flex": "0 0 auto"}
        )
        self.questions = widgets.Select(rows=4, layout={"width": "auto"})
        self.picker = QuestionPicker(run, self.questions, self._show)
        self.summary = widgets.HTML(layout={"margin": "0 0 0 8px"})
        self.media = widgets.HTML(layout={"flex": "0 0 auto", "margin": "4px 12px 0 2px"})
        self.question = widgets.HTML()
        self.views = [self.summary, self.question, self.media, self.controls.view]
        bar = widgets.HBox([self.picker.benchmark, *self.picker.pager])
        outcome = widgets.HBox([self.filter, self.summary])
        chosen = widgets.HBox([self.media, self.question])
        self.box = widgets.VBox([bar, outcome, self.questions, chosen, self.controls.box])

        self._predictions = lru_cache(4)(self._predict)
        self._one_token = cache(Run.one_token)
        for control in (self.method, self.gamma):
            control.observe(self._list, "value")
        for control in (self.filter, self.picker.benchmark):
            control.observe(self._start_again, "value")
        self._start_again()

    def _start_again(self, _: object = None) -> None:
        self.picker.row = None
        self._list()
        self.picker.turn_to(0)
        if self.questions.options:
            self.questions.index = 0
        else:
            self.controls.clear()
            self.media.value = ""
            self.question.value = paragraph("No question is of this kind.")

    def _list(self, _: object = None) -> None:
        run = self.picker.run
        everything = np.ones(len(run.questions), bool)
        kinds = {"all": everything, "fixed": ~everything, "broken": ~everything, "failed": pd.notna(run.logits.errors)}
        with reporting(self.summary):
            ours, base = self._chosen(run), self._predictions(run, "base", None)
            is_known = ours.is_known & base.is_known
            right, was_right = ours.correct & is_known, base.correct & is_known
            kinds |= {"fixed": right & ~was_right, "broken": was_right & ~right, "failed": ours.failed}
            found = ", ".join(f"{kinds[name].sum():,} {name}" for name in FILTERS[:3])
            if (count := (is_known & run.scored).sum()) > 0:
                now, before = (
                    run.scorer.overall(each[run.scored], is_known[run.scored]) for each in (right, was_right)
                )
                scores = f"{html.escape(self.method.value)} <b>{fixed(now)}%</b> against base {fixed(before)}%"
                found = f"{scores}, n = {count:,}; {found}"
            if not is_known.all():
                found += f". The {(~is_known).sum():,} longer answers were not recorded with this setting"
            self.summary.value = paragraph(
                html.escape(f"Measured on {run.model_name}, {run.benchmark.title}: ") + f"{found}."
            )
        self.picker.keep_only(kinds[self.filter.value])

    def _predict(self, run: Run, method: str, gamma: float | None) -> Predictions:
        """Where the longer answers were not recorded with this setting, the others are still replayed."""
        try:
            return _predictions(run, self.controls.methods[method], gamma)
        except NotGenerated:
            is_short = (run.questions["max_tokens"] == 1).to_numpy()
            whole = Predictions(is_short, np.full(len(is_short), None), *np.zeros((2, len(is_short)), bool))
            if is_short.any():
                short = _predictions(self._one_token(run), self.controls.methods[method], gamma)
                for column, values in zip(whole[1:], short[1:], strict=True):
                    column[is_short] = values
            return whole

    def _chosen(self, run: Run) -> Predictions:
        return self._predictions(run, self.method.value, self.gamma.value)

    def _show(self, row: int) -> None:
        run = self.picker.run
        question = run.question(row)
        self.controls.clear()
        self.media.value = ""
        heading = paragraph(f"<b>{html.escape(question['prompt'])}</b>")
        if row in run.failures.index:  # its clip is not opened, since it may hang a decoder
            self.question.value = heading + paragraph(html.escape(f"It failed: {run.failures.loc[row, 'error']}"))
            return
        with reporting(self.question):
            plain = self._predictions(run, "base", None).replies[row]
            facts = {"The true answer": question["label"], "Plain decoding": plain}
            answers = "&emsp;".join(f"{name}: <b>{html.escape(text)}</b>" for name, text in facts.items() if text)
            given = html.escape(f"{question['video']}. The model was given {question['given']}.")
            self.question.value = heading + paragraph(answers, 2) + paragraph(f"<small>{given}</small>", 2)
            self.controls.load(self._stored(run, row))
        with reporting(self.media):
            clip = read_clip(*(question[name] for name in ("video_file", "audio_file", "start", "end")))
            self.media.value = player(clip)

    def _stored(self, run: Run, row: int) -> StoredAnswer:
        question = run.question(row)
        if run.forced[row]:
            table = run.choice_logits(question["id"]).reset_index(names="text")
        else:
            table = run.candidates(question["id"])

        def text(places: Sequence[int]) -> str:
            return "".join(table["text"].iloc[list(places)])

        why = "only the first token is known for this setting" if question["max_tokens"] > 1 else ""
        return StoredAnswer(
            weights=Weights(*run.weights().loc[row, list(Weights._fields)]),
            steps=[Candidates(np.arange(len(table)), {branch: table[branch].to_numpy() for branch in BRANCHES})],
            said=[],
            text=text,
            evidence=lambda: run.evidence(question["id"]),
            unfinished=lambda tokens: why,
            recorded=lambda: self._chosen(run).replies[row],
        )
