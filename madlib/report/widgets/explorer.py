"""A widget to ask a model about any clip, and see what it was given and how the branches decide."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import numpy as np

from madlib.benchmarks.question import evidence_choices, evidence_row
from madlib.common.errors import InputError
from madlib.decoding.evidence import Evidence
from madlib.decoding.logits import Logits
from madlib.distortion import BRANCHES
from madlib.extraction import Weights
from madlib.fusion import GAMMA, Coefficients
from madlib.media import PathLike, read_clip
from madlib.methods import LinearMethod
from madlib.report.folders import project_path
from madlib.report.widgets.controls import Candidates, FusionControls, Methods, StoredAnswer, rounded
from madlib.report.widgets.display import Widget
from madlib.report.widgets.picker import QuestionPicker, Runs
from madlib.report.widgets.views import frame_strip, paragraph, player, reporting
from madlib.runs.hull import candidate_tokens

if TYPE_CHECKING:
    from madlib.decoding.request import Request
    from madlib.model import Model

LONGEST_ANSWER = 1024  # tokens, until the user asks for more


class Explorer(Widget):
    """Ask a model about a clip's path, or about a question of `run`, which may be a list or dict of runs.

    A path that is typed starts from the project's folder. `methods` are rules of your own to offer, and `choices`
    names the answers for their evidence, as in `ask`.
    """

    def __init__(
        self,
        model: "Model",
        clip: PathLike = "",
        question: str = "",
        gamma: float = GAMMA,
        run: Runs | None = None,
        methods: Methods = (),
        choices: Sequence[str] = (),
    ) -> None:
        self._model, self._choices = model, choices
        self._picked: dict[str, Any] = {}  # the run's question, for as long as its clip is the one in the box
        self._asked = ("", "", "")  # what the boxes held at the last answer
        self._sliders = Weights(0, 0, 0)  # as that answer left them
        self._assessed = Weights(0, 0, 0)  # the model's own for it

        wide, narrow = {"flex": "1 1 0", "width": "auto"}, {"flex": "0 0 auto", "width": "160px"}
        self.clip = widgets.Text(_as_typed(clip), description="Clip", placeholder="video, audio or image", layout=wide)
        self.audio = widgets.Text(description="Audio", placeholder="optional: a file to use in its place", layout=wide)
        self.question = widgets.Textarea(question, description="Question", rows=2, layout=wide)
        self.tokens = widgets.BoundedIntText(LONGEST_ANSWER, min=1, max=10**6, description="Max tokens", layout=narrow)
        self.button = widgets.Button(description="Ask", button_style="primary", layout=narrow | {"width": "80px"})
        self.media = widgets.HTML(layout={"flex": "0 0 auto", "margin": "4px 12px 0 2px"})
        self.given = widgets.HTML(layout={"min_width": "0"})
        self.controls = FusionControls(gamma, methods)
        self.views = [self.given, self.media, self.controls.view]
        rows = [[self.clip, self.audio], [self.question, self.tokens, self.button], [self.media, self.given]]
        if run is not None:
            self.picker = widgets.Dropdown(layout=wide | {"min_width": "0", "flex": "2 1 0"})
            self.questions = QuestionPicker(run, self.picker, self._pick)
            rows.insert(0, [self.questions.benchmark, self.picker, *self.questions.pager])
        self.box = widgets.VBox([*map(widgets.HBox, rows), self.controls.box])

        self.button.on_click(self.ask)
        self.clip.observe(self._change_clip, "value")
        if clip and question:
            self.ask()

    def ask(self, _: object = None) -> None:
        self.controls.clear()
        self.media.value = ""
        self.given.value = paragraph("Asking\N{HORIZONTAL ELLIPSIS}")
        self.button.disabled = True
        try:
            with reporting(self.given):
                self._ask()
        except KeyboardInterrupt:
            self.given.value = paragraph("Interrupted.")
        finally:
            self.button.disabled = False

    def _ask(self) -> None:
        model, picked = self._model, self._picked
        asked = self.clip.value, self.audio.value, self.question.value
        if not (path := _typed_path(self.clip.value)):
            raise InputError("Type the path of a clip.")
        clip = read_clip(path, _typed_path(self.audio.value), picked.get("start"), picked.get("end"))
        is_the_runs = picked.get("prompt") == self.question.value
        rule = self.controls.rule()
        by_hand = self._weights_by_hand(asked)
        evidences: list[Evidence] = []
        steps: list[Candidates] = []
        pieces: list[str] = []

        def keeping_evidence(weights: Weights, gamma: float, evidence: Evidence) -> Coefficients:
            """The chosen rule. It keeps the evidence, so that the dropdown can change to any rule with no model."""
            evidences.append(replace(evidence, question=evidence_row(picked)) if is_the_runs else evidence)
            return rule.coefficients(by_hand or weights, evidences[0] if rule.needs_evidence else None)

        def stream(piece: str) -> None:
            pieces.append(piece)
            self.controls.view.value = paragraph(html.escape("".join(pieces)), lines=9)

        def unfinished(tokens: Sequence[int]) -> str:
            if tokens[-1] in model.end_tokens:
                return ""
            if tokens == answer.tokens:
                return "stopped: raise Max tokens for the rest"
            return "a new path: press Ask to finish it"

        answer = model.ask(
            clip,
            self.question.value,
            method=_KeepingCandidates.of(keeping_evidence, steps=steps),
            max_new_tokens=self.tokens.value,
            choices=evidence_choices(picked) if is_the_runs else self._choices,
            stream=stream,
        )
        stored = StoredAnswer(answer.weights, steps, answer.tokens, model.decode, lambda: evidences[0], unfinished)
        self.controls.load(stored, by_hand)
        self._asked = asked
        self._assessed = rounded(answer.weights)
        self._sliders = self.controls.sliders
        caption = html.escape(f"The model {Path(model.name).name} was given {answer.given}.")
        heading = paragraph(f"<b>{html.escape(self.question.value)}</b>", lines=1)
        self.given.value = heading + frame_strip(clip, answer.given.frame_times) + paragraph(caption, lines=2)
        self.media.value = player(clip, with_audio="audio" in answer.given.streams)

    def _weights_by_hand(self, asked: tuple[str, str, str]) -> Weights | None:
        """Weights that the user has set hold for the next answer, and then for as long as the question is the same."""
        weights = self.controls.sliders
        is_current = weights != self._sliders or asked == self._asked
        return weights if is_current and weights != self._assessed else None

    def _change_clip(self, _: object) -> None:
        self._picked = {}
        if self.audio.value == self._asked[1]:  # it belongs to the earlier clip
            self.audio.value = ""

    def _pick(self, row: int) -> None:
        question = self.questions.run.question(row)
        self.clip.value = _as_typed(question["video_file"])
        self.audio.value = _as_typed(question["audio_file"] or "")
        self.question.value = question["prompt"]
        self._picked = question
        self._asked = "", self.audio.value, ""
        self._sliders = self.controls.sliders
        self.ask()


class _KeepingCandidates(LinearMethod):
    """Keeps only the tokens that a rule could choose. Whole logits would take megabytes a step."""

    steps: list[Candidates]

    def logits(self, request: "Request", tokens: list[int]) -> Iterator[Logits]:
        for step in super().logits(request, tokens):
            logits = np.stack([step.branches[branch].cpu().numpy() for branch in BRANCHES])
            kept = candidate_tokens(logits)
            self.steps.append(Candidates(kept, dict(zip(BRANCHES, logits[:, kept], strict=True))))
            yield step


def _typed_path(text: str) -> Path | None:
    name = text.strip().strip("\"'")  # as pasted
    return project_path(name, Path.cwd()) if name else None


def _as_typed(path: PathLike) -> str:
    """A path from Python starts from the current folder, which may not be the project's."""
    if not path or not (whole := Path(path).absolute()).exists():
        return str(path)
    project = project_path("", Path.cwd())
    return str(whole.relative_to(project) if whole.is_relative_to(project) else whole)
