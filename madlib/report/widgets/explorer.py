"""A widget to ask a model about any clip, and see what it was given and how the branches decide."""

import html
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from madlib.benchmarks.question import evidence_choices, evidence_row
from madlib.decoding.evidence import Evidence
from madlib.distortion import BRANCHES
from madlib.extraction import Weights
from madlib.fusion import GAMMA, Coefficients
from madlib.media import PathLike, read_clip
from madlib.report.widgets.controls import FusionControls, Methods, media_html, reporting
from madlib.runs.run import Run

if TYPE_CHECKING:
    from madlib.model import Model

LONGEST_ANSWER = 32  # tokens, each of which a slider fuses again
LISTED_QUESTIONS = 500


class Explorer:
    """Ask a model about a clip's path, or about one of the questions of `run`.

    `methods` are rules of your own to offer, and `choices` names the answers for their evidence, as in `ask`.
    """

    def __init__(
        self,
        model: "Model",
        clip: PathLike = "",
        question: str = "",
        gamma: float = GAMMA,
        run: Run | None = None,
        methods: Methods = (),
        choices: Sequence[str] = (),
    ) -> None:
        wide = {"width": "95%"}
        self._model, self._choices = model, choices
        self._picked: dict[str, Any] = {}  # the run's question, for as long as its clip is the one in the box
        self.clip = widgets.Text(
            str(clip), description="Clip", placeholder="the path of a video, an audio file or an image", layout=wide
        )
        self.audio = widgets.Text(description="Audio", placeholder="optional: a file to use in its place", layout=wide)
        self.question = widgets.Textarea(question, description="Question", rows=2, layout=wide)
        self.button = widgets.Button(description="Ask", button_style="primary")
        self.given = widgets.HTML()
        self.controls = FusionControls(gamma, methods)
        self.button.on_click(self.ask)
        self.clip.observe(lambda _: setattr(self, "_picked", {}), "value")
        self.box = widgets.VBox([self.clip, self.audio, self.question, self.button, self.given, self.controls.box])
        if run:
            rows = map(run.question, range(min(len(run.questions), LISTED_QUESTIONS)))
            options = [(f"{row['id']}: {row['prompt'][:80]}", row) for row in rows]
            self.picker = widgets.Dropdown(options=options, value=None, description=run.benchmark.title, layout=wide)
            self.picker.observe(self._pick, "value")
            self.box.children = (self.picker, *self.box.children)
        if clip and question:
            self.ask()

    def ask(self, _: object = None) -> None:
        self.controls.clear()
        self.given.value, self.button.disabled = "<p>Asking\N{HORIZONTAL ELLIPSIS}</p>", True
        try:
            with reporting(self.given):
                self._ask()
        finally:
            self.button.disabled = False

    def static(self) -> str:
        return f"<p><b>{html.escape(self.question.value)}</b></p>{self.given.value}{self.controls.static()}"

    def _ask(self) -> None:
        model, controls, picked = self._model, self.controls, self._picked
        path, audio = (box.value.strip().strip("\"'") for box in (self.clip, self.audio))  # as pasted
        clip = read_clip(path, audio or None, picked.get("start"), picked.get("end"))
        is_the_runs = picked.get("prompt") == self.question.value
        method = controls.linear(controls.method.value, controls.gamma.value)
        kept: list[Evidence] = []

        def keeping_evidence(weights: Weights, gamma: float, evidence: Evidence) -> Coefficients:
            """The chosen rule. It keeps the evidence, so that the dropdown can change to any rule with no model."""
            kept.append(replace(evidence, question=evidence_row(picked)) if is_the_runs else evidence)
            return method.coefficients(weights, kept[0] if method.needs_evidence else None)

        answer = model.ask(
            clip,
            self.question.value,
            method=keeping_evidence,
            max_new_tokens=LONGEST_ANSWER,
            choices=evidence_choices(picked) if is_the_runs else self._choices,
            keep_logits=True,
        )
        caption = f"The model {Path(model.name).name} was given {answer.given}. {model.disclaimer}"
        self.given.value = media_html(clip, answer.given.frame_times, "audio" in answer.given.streams, caption)
        steps = [{branch: step.logits[branch] for branch in BRANCHES} for step in answer.steps]
        controls.load(answer.weights, steps, answer.tokens, model.adapter.text, lambda: kept[0])

    def _pick(self, _: object) -> None:
        row = self.picker.value
        self.clip.value = row["video_file"]
        self.audio.value = row["audio_file"] or ""
        self.question.value = row["prompt"]
        self._picked = row
        self.ask()
