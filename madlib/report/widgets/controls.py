"""What both widgets share: a method, gamma and the three weights, which fuse stored logits again with no model."""

import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ipywidgets as widgets
import numpy as np

from madlib.common.errors import InputError
from madlib.decoding.evidence import Evidence
from madlib.distortion import BRANCHES
from madlib.extraction import MODALITY_WORDS, Weights
from madlib.fusion import GAMMA, Coefficients, fuse
from madlib.methods import METHODS, LinearMethod, MethodLike, as_method, named_methods
from madlib.report.names import GAMMA_SIGN
from madlib.report.widgets.views import marked, paragraph, push_table, reporting

END = "(end)"  # stands for a token with no text

Methods = Sequence[MethodLike] | Mapping[str, MethodLike]


class Candidates(NamedTuple):
    """The tokens that some rule could choose at one step, and each branch's logits for them."""

    tokens: np.ndarray
    logits: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class StoredAnswer:
    weights: Weights  # from self-assessment
    steps: Sequence[Candidates]
    said: Sequence[int]  # the tokens that the later steps followed
    text: Callable[[Sequence[int]], str]
    evidence: Callable[[], Evidence]
    unfinished: Callable[[Sequence[int]], str]  # why these tokens are not a whole answer, if they are not
    recorded: Callable[[], str | None] = lambda: None  # the chosen method's whole reply, if a run has it


class FusionControls:
    """`methods` are the user's own, which are offered first. `recorded` are built-in ones that are more than a rule."""

    def __init__(self, gamma: float = GAMMA, methods: Methods = (), recorded: Sequence[str] = ()) -> None:
        own = named_methods(methods)
        offered = [name for name, method in METHODS.items() if method.replayable or name in recorded]
        self.methods = own | {name: name for name in offered if name not in own}
        self.method = widgets.Dropdown(options=list(self.methods), value=next(iter(own), "mad"), description="Method")
        self.gamma = widgets.FloatSlider(gamma, min=min(gamma, 0), max=max(gamma, 10), step=0.1, description=GAMMA_SIGN)
        self.weights = [
            widgets.FloatSlider(min=0, max=1, step=0.01, description=f"w {word}") for word in MODALITY_WORDS
        ]
        self.reset = widgets.Button(description="Use the model's weights", layout={"width": "auto"}, disabled=True)
        self.reset.on_click(self._reset)
        self.view = widgets.HTML(layout={"flex": "1 1 420px", "min_width": "0", "margin": "0 0 0 12px"})
        sliders = [self.method, self.gamma, *self.weights]
        column = widgets.VBox([*sliders, self.reset], layout={"flex": "0 0 auto"})
        self.box = widgets.HBox([column, self.view], layout={"flex_flow": "row wrap"})
        self._answer: StoredAnswer | None = None
        for control in sliders:
            control.observe(self._redraw, "value")

    @property
    def sliders(self) -> Weights:
        return rounded([slider.value for slider in self.weights])

    def rule(self) -> LinearMethod:
        """The chosen method at the chosen gamma."""
        if not (method := self._linear_method()):
            raise InputError(f"{self.method.value} is more than a rule, so stored logits cannot be fused for it.")
        return method

    def load(self, answer: StoredAnswer, weights: Weights | None = None) -> None:
        """Show it with these weights, or else with the model's."""
        self._answer = None
        for slider, weight in zip(self.weights, rounded(weights or answer.weights), strict=True):
            slider.value = weight
        self._answer = answer
        self._redraw()

    def clear(self) -> None:
        self._answer = None
        self.view.value = ""

    def _reset(self, _: object) -> None:
        if self._answer:
            self.load(self._answer)

    def _linear_method(self) -> LinearMethod | None:
        method = as_method(self.methods[self.method.value], gamma=self.gamma.value)
        return method if isinstance(method, LinearMethod) and method.replayable else None

    def _redraw(self, _: object = None) -> None:
        if not (answer := self._answer):
            return
        is_by_hand = self.sliders != rounded(answer.weights)
        weights = self.sliders if is_by_hand else answer.weights
        self.reset.disabled = not is_by_hand
        with reporting(self.view):
            reply = None if is_by_hand else answer.recorded()
            if reply is not None and not self._linear_method():
                self.view.value = paragraph(f"Answer: <b>{html.escape(reply)}</b>", lines=9)
                return
            rule = self.rule()
            coefficients = rule.coefficients(weights, answer.evidence() if rule.needs_evidence else None)
            tokens, departures = _replayed(answer, coefficients)
            said = _marked_answer(answer, tokens, departures) if reply is None else f"<b>{html.escape(reply)}</b>"
            self.view.value = (
                paragraph(f"Answer: {said}", lines=5)
                + _pushes(answer, answer.steps[min(departures, default=0)], coefficients)
                + paragraph(f"<small>{self._setting(is_by_hand)}</small>")
            )

    def _setting(self, is_by_hand: bool) -> str:
        weights = ", ".join(f"{word} {weight:.2f}" for word, weight in zip(MODALITY_WORDS, self.sliders, strict=True))
        whose = "your weights" if is_by_hand else "the model's weights"
        return f"{html.escape(self.method.value)} at {GAMMA_SIGN} = {self.gamma.value:g}, with {whose}: {weights}."


def rounded(weights: Sequence[float]) -> Weights:
    """As the sliders hold them: a browser sends each value back at the slider's step."""
    return Weights(*(round(weight, 2) for weight in weights))


def _replayed(answer: StoredAnswer, coefficients: Coefficients) -> tuple[list[int], dict[int, int]]:
    """The tokens that these coefficients choose and, by step, plain decoding's wherever it differs."""
    tokens = []
    departures = {}
    for place, step in enumerate(answer.steps):
        tokens.append(int(step.tokens[fuse(step.logits, coefficients).argmax()]))
        if (plain := int(step.tokens[step.logits["av"].argmax()])) != tokens[-1]:
            departures[place] = plain
        if tokens[-1] not in answer.said[place : place + 1]:  # the later steps followed another token
            break
    return tokens, departures


def _marked_answer(answer: StoredAnswer, tokens: list[int], departures: dict[int, int]) -> str:
    def length(count: int) -> int:
        return len(answer.text(tokens[:count]).rstrip("\ufffd"))  # a character may take several tokens

    spans = [(length(place), length(place + 1), answer.text([plain]) or END) for place, plain in departures.items()]
    text = f"<b>{marked(answer.text(tokens), spans)}</b>"
    return f"{text} \N{HORIZONTAL ELLIPSIS} <i>({why})</i>" if (why := answer.unfinished(tokens)) else text


def _pushes(answer: StoredAnswer, step: Candidates, coefficients: Coefficients) -> str:
    """What each branch adds to the chosen token's lead over plain decoding's choice, or over the next best."""

    def quoted(place: int) -> str:
        return repr(answer.text([int(step.tokens[place])]) or END)

    chosen, *others = np.argsort(-fuse(step.logits, coefficients), kind="stable")
    plain = int(step.logits["av"].argmax())
    rival = next(iter(others), plain) if plain == chosen else plain
    scales = coefficients._asdict()
    pushes = {name: scales[name] * float(step.logits[name][chosen] - step.logits[name][rival]) for name in BRANCHES}
    favourites = {name: quoted(int(step.logits[name].argmax())) for name in BRANCHES}
    return push_table(favourites, scales, pushes, f"for {quoted(chosen)} over {quoted(rival)}")
