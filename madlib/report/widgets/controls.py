"""What both widgets share: sliders that fuse stored logits again, and a view of what the model was given."""

import base64
import html
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import ipywidgets as widgets
import numpy as np
from IPython import get_ipython
from IPython.display import HTML, display
from PIL import Image, ImageOps

from madlib.common.errors import InputError
from madlib.decoding.evidence import Evidence
from madlib.distortion import BRANCHES
from madlib.extraction import MODALITY_WORDS, Weights
from madlib.fusion import GAMMA, fuse
from madlib.media import SAMPLE_RATE, Clip
from madlib.media.sampling import evenly
from madlib.media.write import wav_bytes
from madlib.methods import METHODS, LinearMethod, MethodLike, as_method, named_methods
from madlib.report.style import BRANCH_LABELS, COLOURS, GAMMA_SIGN

SHOWN_FRAMES = 8
FRAME_BOX = (160, 96)
PLAYED_SECONDS = 60
BAR_PIXELS = 110

Methods = Sequence[MethodLike] | Mapping[str, MethodLike]
Logits = Mapping[str, np.ndarray]  # one step: [tokens] for each branch


class Widget(Protocol):
    box: widgets.Widget

    def static(self) -> str:
        """The same view as plain HTML."""


def show(widget: Widget) -> None:
    """Display a widget in JupyterLab, or the same view as plain HTML under Papermill."""
    kernel = getattr(get_ipython(), "kernel", None)
    if kernel and kernel.get_parent().get("content", {}).get("allow_stdin"):
        display(widget.box)
    else:
        display(HTML(f'<div class="tex2jax_ignore mathjax_ignore">{widget.static()}</div>'))


class FusionControls:
    """A method, gamma and the three weights. Moving any of them fuses the stored logits again, with no model.

    `methods` are the user's own rules, which are offered first.
    """

    def __init__(self, gamma: float = GAMMA, methods: Methods = ()) -> None:
        own = named_methods(methods)
        self.methods = own | {name: name for name, method in METHODS.items() if method.replayable and name not in own}
        for name in own:
            self.linear(name)
        self.method = widgets.Dropdown(options=list(self.methods), value=next(iter(own), "mad"), description="Method")
        self.gamma = widgets.FloatSlider(gamma, min=min(gamma, 0), max=max(gamma, 10), step=0.1, description=GAMMA_SIGN)
        self.weights = [
            widgets.FloatSlider(min=0, max=1, step=0.01, description=f"w {word}") for word in MODALITY_WORDS
        ]
        self.view = widgets.HTML()
        controls = widgets.VBox([self.method, self.gamma, *self.weights], layout={"flex": "0 0 auto"})
        self.box = widgets.HBox([controls, self.view], layout={"flex_flow": "row wrap"})
        self._steps: Sequence[Logits] = ()
        for control in controls.children:
            control.observe(self._redraw, "value")

    def linear(self, name: str, gamma: float | None = None) -> LinearMethod:
        method = as_method(self.methods[name], gamma=gamma)
        if not isinstance(method, LinearMethod) or not method.replayable:
            raise InputError(f"The widgets fuse stored logits again, so they take rules, and {name} is more than one.")
        return method

    def load(
        self,
        weights: Weights,
        steps: Sequence[Logits],
        said: Sequence[int],
        text: Callable[[Sequence[int]], str],
        evidence: Callable[[], Evidence],
    ) -> None:
        """Show an answer: each step's logits, the tokens that were `said`, and a function that spells tokens."""
        self.clear()
        for slider, weight in zip(self.weights, weights, strict=True):
            slider.value = weight
        self._steps = steps
        self._said = list(said)
        self._text = text
        self._evidence = evidence
        self._redraw()

    def clear(self) -> None:
        self._steps = ()
        self.view.value = ""

    def static(self) -> str:
        weights = ", ".join(f"{slider.description} {slider.value:.2f}" for slider in self.weights)
        setting = f"<p>{self.method.value} at {GAMMA_SIGN} = {self.gamma.value:g}, with {weights}.</p>"
        return setting + self.view.value if self._steps else ""

    def _redraw(self, _: object = None) -> None:
        if not self._steps:
            return
        with reporting(self.view):
            weights = Weights(*(slider.value for slider in self.weights))
            method = self.linear(self.method.value, self.gamma.value)
            coefficients = method.coefficients(weights, self._evidence() if method.needs_evidence else None)
            tokens = []
            for place, logits in enumerate(self._steps):
                tokens.append(int(fuse(logits, coefficients).argmax()))
                if tokens != self._said[: place + 1]:  # the later steps followed another token
                    break
            more = ""
            if len(self._steps) > 1 and tokens != self._said:
                more = " \N{HORIZONTAL ELLIPSIS} <i>(a new path: ask again to finish it)</i>"
            answer = f"<p>Answer: <b>{html.escape(self._text(tokens))}</b>{more}</p>"
            # The step to explain is the first that departs from plain decoding, or else the first of all.
            departures = (
                step for step, token in zip(self._steps, tokens, strict=False) if step["av"].argmax() != token
            )
            logits = next(departures, self._steps[0])
            self.view.value = answer + self._pushes(logits, coefficients._asdict(), fuse(logits, coefficients))

    def _pushes(self, logits: Logits, coefficients: dict[str, float], fused: np.ndarray) -> str:
        """What each branch adds to the chosen token's lead over plain decoding's choice, or the next best."""
        chosen, plain = int(fused.argmax()), int(logits["av"].argmax())
        rival = plain if plain != chosen else int(np.where(np.arange(len(fused)) == chosen, -np.inf, fused).argmax())
        pushes = {b: coefficients[b] * float(logits[b][chosen] - logits[b][rival]) for b in BRANCHES}
        scale = BAR_PIXELS / max(*map(abs, pushes.values()), 1e-9)
        rows = []
        for branch, push in pushes.items():
            margin = BAR_PIXELS + min(push, 0) * scale
            bar = (
                f"margin-left:{margin:.0f}px;width:{abs(push) * scale:.0f}px;height:0.9em;background:{COLOURS[branch]}"
            )
            cells = [BRANCH_LABELS[branch], self._quoted(int(logits[branch].argmax())), f"{coefficients[branch]:+.2f}"]
            rows.append(
                [*cells, f"{push:+.1f}", f'<div style="width:{2 * BAR_PIXELS}px"><div style="{bar}"></div></div>']
            )
        header = ["branch", "prefers", "coefficient", "push", f"for {self._quoted(chosen)} over {self._quoted(rival)}"]
        return html_table(header, rows)

    def _quoted(self, token: int) -> str:
        return html.escape(repr(self._text([token])))


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table of cells that are already HTML."""
    style = 'style="padding:0 0.6em;text-align:left;line-height:1.7"'
    lines = (
        "".join(f"<{tag} {style}>{cell}</{tag}>" for cell in row)
        for tag, row in [("th", header), *(("td", row) for row in rows)]
    )
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def media_html(clip: Clip, times: Sequence[float], with_audio: bool, caption: str) -> str:
    parts = []
    for frame in clip.iter_frames(shown) if (shown := evenly(times, SHOWN_FRAMES)) else ():
        ImageOps.contain(Image.fromarray(frame), FRAME_BOX).save(image := io.BytesIO(), "JPEG", quality=85)
        parts.append(
            f'<img src="{_data_address("image/jpeg", image.getvalue())}" style="display:inline;margin:0 3px 3px 0">'
        )
    if with_audio:
        audio = wav_bytes(clip.sound()[: PLAYED_SECONDS * SAMPLE_RATE])
        parts.append(f'<br><audio controls src="{_data_address("audio/wav", audio)}"></audio>')
        if clip.audio_duration > PLAYED_SECONDS:
            caption += f" The player has the first {PLAYED_SECONDS} s."
    return f"<div>{''.join(parts)}</div><p>{html.escape(caption)}</p>"


@contextmanager
def reporting(view: widgets.HTML) -> Iterator[None]:
    """Show any error in the widget, since JupyterLab hides an error in a callback."""
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        view.value = f'<p style="color:{COLOURS["fused"]}">{html.escape(message)}</p>'


def _data_address(kind: str, contents: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"
