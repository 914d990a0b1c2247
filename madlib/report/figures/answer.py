"""Figures of one answer: its weights, its branches, and the whole idea."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from scipy.special import softmax

from madlib.common.errors import InputError
from madlib.decoding.answer import Answer
from madlib.distortion import BRANCHES
from madlib.media import Clip
from madlib.report.figures.clip import draw_audio, log_spectrogram, seen_frame
from madlib.report.figures.layout import GivenAxes, Panels, add_legend, one_panel, panels, returned
from madlib.report.figures.saving import credit_answer
from madlib.report.names import METHOD_NAMES, WORDS
from madlib.report.style import BRANCH_LABELS, COLOURS, ONE_COLUMN, Colours, Labels, label_of, literal

if TYPE_CHECKING:
    from madlib.model import Model

FEWEST_TOKENS = 2
TOKEN_COLOURS = ("#88CCEE", "#DDCC77", "#CC99BB", "#AAAAAA", "#99DDAA", "#EEAA88")  # light, under black figures
TIMES = "\N{MULTIPLICATION SIGN}"


def plot_weights(
    model: "Model", answer: Answer, ax: Axes | None = None, labels: Labels = None, colours: Colours = None
) -> Axes:
    """The three weights of its self-assessment."""
    given, palette, branches = ax, COLOURS | dict(colours or {}), answer.weights._fields
    with one_panel(ax, (ONE_COLUMN, 1.15)) as ax:
        bars = ax.barh(range(3), answer.weights, color=[palette[branch] for branch in branches])
        ax.bar_label(bars, fmt="{:.2f}", padding=2)
        ax.set_yticks(range(3), [label_of(branch, labels, WORDS) for branch in branches])
        ax.set(xlim=(0, 1.35), ylim=(2.6, -0.6), xticks=[0, 0.5, 1], xlabel="Weight")
    credit_answer(given, ax, model, answer)
    return ax


def plot_branches(
    model: "Model",
    answer: Answer,
    step: int = 0,
    ax: Axes | None = None,
    labels: Labels = None,
    colours: Colours = None,
) -> Axes:
    """Each branch's probabilities at one step, for the tokens that any favours. `colours` go by a token's text."""
    given, logits = ax, _logits(answer, step)
    favourites = [*np.argsort(-logits["fused"])[:FEWEST_TOKENS], *(values.argmax() for values in logits.values())]
    tokens = list(dict.fromkeys(map(int, favourites)))
    shares = np.array([softmax(values)[tokens] for values in logits.values()])
    with one_panel(ax, (ONE_COLUMN, 1.8)) as ax:
        handles = []
        for token, own, end, colour in zip(tokens, shares.T, shares.cumsum(axis=1).T, TOKEN_COLOURS, strict=False):
            text = _token_text(model, token)
            bars = ax.barh(range(len(logits)), own, left=end - own, color=(colours or {}).get(text, colour))
            values = [f"{share:.2f}" if share > 0.12 else "" for share in own]
            ax.bar_label(bars, values, label_type="center", color="black", size="small")
            bars[0].set_label(label_of(text, labels))
            handles.append(bars[0])
        ax.set_yticks(range(len(logits)), [_branch_label(answer, branch, labels) for branch in logits])
        ax.set(xlim=(0, 1), ylim=(len(logits) - 0.4, -0.6), xlabel="Probability of the next token")
        add_legend([ax], handles, above=True)
    credit_answer(given, ax, model, answer)
    return ax


def plot_idea(
    model: "Model",
    clip: Clip,
    question: str,
    answer: Answer,
    ax: GivenAxes = None,
    labels: Labels = None,
    colours: Colours = None,
    width: float | None = None,
) -> Panels:
    """The whole method on an answer's first token: the clip, the weights, the four branches, and what is said."""
    palette, logits = COLOURS | dict(colours or {}), _logits(answer, 0)
    if not logits.keys() >= set(BRANCHES):
        raise InputError("This answer lacks a branch. Ask with every_branch=True.")
    chosen, plain = answer.tokens[0], int(logits["av"].argmax())
    rival = plain if plain != chosen else int(np.argsort(-logits["fused"])[1])
    with panels(ax, [2, 2], (1.2, 1.4), width) as axes:
        _draw_clip(axes[0], clip, answer, colours)
        axes[0].text(0.5, -0.08, _wrapped(f"“{question}”"), ha="center", va="top", transform=axes[0].transAxes)
        plot_weights(model, answer, axes[1], labels, colours)

        leads = [logits[branch][chosen] - logits[branch][rival] for branch in BRANCHES]
        axes[2].barh(range(4), leads, color=[palette[branch] for branch in BRANCHES])
        axes[2].axvline(0, color="0.5", lw=0.6)
        axes[2].set_yticks(range(4), [_branch_label(answer, branch, labels) for branch in BRANCHES], size="small")
        contest = f"Logit of {_token_text(model, chosen)} over {_token_text(model, rival)}"
        reach = 1.1 * np.abs(leads).max() or 1
        axes[2].set(xlim=(-reach, reach), ylim=(3.6, -0.6), xlabel=literal(contest))

        for height, method, token, colour in ((0.7, "base", plain, "t"), (0.15, answer.method, chosen, "fused")):
            axes[3].text(0.5, height, label_of(method, labels, METHOD_NAMES), ha="center", va="bottom")
            said = literal(f"“{_token_text(model, token)}”")
            axes[3].text(0.5, height - 0.04, said, ha="center", va="top", size="xx-large", color=palette[colour])
        axes[3].set_axis_off()
        titles = ("1. The clip", "2. The weights", "3. Four branches", "4. The answer")
        for panel, title in zip(axes, titles, strict=True):
            panel.set_title(label_of(title, labels), weight="bold")
    credit_answer(ax, axes[0], model, answer)
    return returned(axes)


def _draw_clip(ax: Axes, clip: Clip, answer: Answer, colours: Colours) -> None:
    streams = answer.given.streams
    if "video" in streams:
        ax.imshow(seen_frame(clip, answer, answer.given.frame_times[0]), extent=(0, 1, 0, 1))
    if "audio" in streams:
        draw_audio(ax, log_spectrogram(clip), (len(streams) - 1, len(streams), 0, 1), colours)
    ax.set(xlim=(0, len(streams)), anchor="N")
    ax.set_axis_off()


def _logits(answer: Answer, step: int) -> dict[str, np.ndarray]:
    if not answer.steps[step].logits:
        raise InputError("This answer has no logits to draw. Ask with keep_logits=True.")
    return answer.steps[step].logits


def _branch_label(answer: Answer, branch: str, labels: Labels) -> str:
    if branch == "fused":
        return f"fused ({label_of(answer.method, labels, METHOD_NAMES)})"
    name = label_of(branch, labels, BRANCH_LABELS)
    if answer.coefficients is None:
        return name
    return name + literal(f" {TIMES} {getattr(answer.coefficients, branch):z.1f}".replace("-", "\N{MINUS SIGN}"))


def _token_text(model: "Model", token: int) -> str:
    return model.adapter.tokenizer.decode([token]).strip() or f"token {token}"


def _wrapped(text: str) -> str:
    return "\n".join(map(literal, textwrap.wrap(text, 22, max_lines=4)))
