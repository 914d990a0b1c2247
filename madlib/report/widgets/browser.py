"""A widget to go through a recorded run: the questions that a method fixed, broke or failed on."""

import html

import ipywidgets as widgets
import numpy as np
import pandas as pd

from madlib.distortion import BRANCHES
from madlib.extraction import Weights
from madlib.fusion import GAMMA
from madlib.media import read_clip
from madlib.report.tables import fixed
from madlib.report.widgets.controls import SHOWN_FRAMES, FusionControls, Methods, media_html, reporting
from madlib.runs.run import Run

FILTERS = ("fixed", "broken", "failed", "all")
LISTED_QUESTIONS = 200


class RunBrowser:
    """Go through the questions of a run that a method fixed, broke or failed on. `methods` are rules of your own.

    The method and gamma apply to the whole run, against plain decoding, and the weights to the question on show.
    """

    def __init__(self, run: Run, gamma: float = GAMMA, methods: Methods = ()) -> None:
        self._run = run
        self.controls = FusionControls(gamma, methods)
        self.method, self.gamma = self.controls.method, self.controls.gamma
        self._base, _ = self._judge("base", gamma)
        self._titles = (run.questions["id"] + ": " + run.questions["prompt"].str.slice(0, 110)).tolist()
        self.filter = widgets.ToggleButtons(options=FILTERS)
        self.questions = widgets.Select(rows=7, layout={"width": "95%"})
        self.summary, self.question = widgets.HTML(), widgets.HTML()
        self.box = widgets.VBox([self.summary, self.filter, self.questions, self.question, self.controls.box])
        self._shown: int | None = None
        self._listing = False
        for control in (self.method, self.gamma):
            control.observe(self._list, "value")
        self.filter.observe(self._refilter, "value")
        self.questions.observe(lambda change: self._show(change["new"]), "value")
        self._refilter()

    def static(self) -> str:
        return self.summary.value + self.question.value + self.controls.static()

    def _refilter(self, _: object = None) -> None:
        self._list()
        if self.questions.options:
            self.questions.index = 0
        else:
            self._shown, self.question.value = None, "<p>No question is of this kind.</p>"
            self.controls.clear()

    def _list(self, _: object = None) -> None:
        """List the questions anew. The one on show stays, so that moving a slider never waits for a decoder."""
        run = self._run
        method = self.method.value
        gamma = self.gamma.value
        rows = []
        with reporting(self.summary):
            correct, failed = self._judge(method, gamma)
            kinds = dict(
                zip(FILTERS, (correct & ~self._base, self._base & ~correct, failed, np.ones_like(failed)), strict=True)
            )
            counts = ", ".join(f"{kinds[name].sum():,} {name}" for name in FILTERS[:3])
            if run.scored.any():
                ours, base = (run.scorer.overall(each[run.scored]) for each in (correct, self._base))
                counts = f"{html.escape(method)} <b>{fixed(ours)}%</b> against base {fixed(base)}%; {counts}"
            about = html.escape(f"Measured on {run.model_name}, for {run.benchmark.title}")
            self.summary.value = f"<p>{about}: {counts}.</p>"
            rows = np.flatnonzero(kinds[self.filter.value])[:LISTED_QUESTIONS].tolist()
        shown = self._shown
        self._listing = True
        self.questions.options = [(self._titles[row], row) for row in rows]
        self.questions.value = shown if shown in rows else None
        self._listing = False

    def _judge(self, method: str, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """Which questions are right, and which failed."""
        replies = self._run.replies(self.controls.methods[method], gamma)
        return self._run.judge(replies).correct, pd.notna(replies.errors)

    def _show(self, row: int | None) -> None:
        if self._listing or row is None:
            return
        self._shown, run = row, self._run
        question = run.question(row)
        label = f" The answer is {question['label']!r}." if question["label"] else ""
        heading = f'<p style="white-space:pre-wrap"><b>{html.escape(question["prompt"])}</b>{html.escape(label)}</p>'
        if row in run.failures.index:  # its clip is not opened, since it may hang a decoder
            self.controls.clear()
            self.question.value = f"{heading}<p>It failed: {html.escape(run.failures.loc[row, 'error'])}</p>"
            return
        with reporting(self.question):
            clip = read_clip(*(question[name] for name in ("video_file", "audio_file", "start", "end")))
            times = np.linspace(0, clip.duration, 1 if clip.is_still else SHOWN_FRAMES * clip.has_video, endpoint=False)
            given = f" The model was given {question['given']}." if question["given"] else ""
            self.question.value = media_html(clip, times.tolist(), clip.has_audio, f"{question['video']}.{given}")
        self.question.value = heading + self.question.value
        if run.forced[row]:
            candidates = run.choice_logits(question["id"]).reset_index(names="text")
        else:
            candidates = run.candidates(question["id"])
        weights = Weights(*run.weights().loc[row, list(Weights._fields)])
        logits = {branch: candidates[branch].to_numpy() for branch in BRANCHES}
        texts = candidates["text"].tolist()
        self.controls.load(weights, [logits], [], lambda places: texts[places[0]], lambda: run.evidence(question["id"]))
