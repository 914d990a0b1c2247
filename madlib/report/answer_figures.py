"""Figures of one answer: what the model was given, the weights, and the branches."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.signal import spectrogram
from scipy.special import softmax

from madlib.common.errors import InputError
from madlib.common.text import one_line, printable
from madlib.decoding.answer import Answer
from madlib.extraction import MODALITY_WORDS
from madlib.media import SAMPLE_RATE, Clip
from madlib.media.sampling import evenly
from madlib.report.style import BRANCH_LABELS, COLOURS, ONE_COLUMN, TWO_COLUMNS, paper_style

if TYPE_CHECKING:
    from madlib.model import Model

SHOWN_FRAMES = 4
FEWEST_TOKENS = 2
LINE_CHARACTERS, MONOSPACE_WIDTH = 100, 0.602  # a character's width over its size


@paper_style()
def plot_given(model: "Model", clip: Clip, answer: Answer) -> Figure:
    """Some of the frames that the model was given, and the audio as a spectrogram."""
    times = evenly(answer.given.frame_times, SHOWN_FRAMES)
    widths = [1.0] * len(times)
    if answer.given.audio_seconds:
        widths.append(2.0)
    figure, [axes] = plt.subplots(1, len(widths), figsize=(TWO_COLUMNS, 1.75), width_ratios=widths, squeeze=False)
    for ax, time, frame in zip(axes, times, clip.frames(times) if times else (), strict=False):
        ax.imshow(frame)
        ax.set_title(f"{time:.1f} s")
        ax.set_axis_off()
    if answer.given.audio_seconds:
        _draw_audio(axes[-1], clip.sound())
    figure.supxlabel(one_line(f"The model {Path(model.name).name} was given {answer.given}."))
    return figure


@paper_style()
def plot_weights(model: "Model", answer: Answer) -> Figure:
    figure, ax = plt.subplots(figsize=(ONE_COLUMN, 1.45))
    colours = [COLOURS[branch] for branch in answer.weights._fields]
    bars = ax.barh(MODALITY_WORDS, answer.weights, color=colours)
    ax.bar_label(bars, fmt="{:.2f}", padding=2)
    ax.set(xlim=(0, 1.12), ylim=(2.6, -0.6), xticks=[0, 0.5, 1], xlabel="Weight from self-assessment")
    _credit(figure, model, "\n")
    return figure


@paper_style()
def plot_branches(model: "Model", answer: Answer, step: int = 0) -> Figure:
    """Each branch's probabilities at one step, for the tokens that any of them favours, and the fused ones."""
    logits = answer.steps[step].logits
    if not logits:
        raise InputError("This answer has no logits to draw. Ask with keep_logits=True.")
    favourites = [*np.argsort(-logits["fused"])[:FEWEST_TOKENS], *(values.argmax() for values in logits.values())]
    tokens = list(dict.fromkeys(map(int, favourites)))
    labels = [one_line(model.adapter.tokenizer.decode([token])).strip() or f"token {token}" for token in tokens]
    size = (TWO_COLUMNS, 1.1 + 0.2 * len(tokens))
    figure, [axes] = plt.subplots(1, len(logits), figsize=size, sharex=True, sharey=True, squeeze=False)
    for ax, (branch, values) in zip(axes, logits.items(), strict=True):
        bars = ax.barh(range(len(tokens)), softmax(values)[tokens], color=COLOURS[branch])
        ax.bar_label(bars, fmt="{:.2f}", padding=2)
        if branch == "fused":
            ax.set_title(f"fused\n({one_line(answer.method)})", fontweight="bold")
        elif answer.coefficients is None:
            ax.set_title(BRANCH_LABELS[branch])
        else:
            ax.set_title(f"{BRANCH_LABELS[branch]}\ncoefficient {getattr(answer.coefficients, branch):+.2f}")
        ax.set(xlim=(0, 1.3), ylim=(len(tokens) - 0.4, -0.6), xticks=[0, 0.5, 1], xlabel="Probability")
        ax.set_yticks(range(len(tokens)), labels)
    _credit(figure, model, " ")
    return figure


@paper_style()
def plot_tokens(model: "Model", answers: Mapping[str, Answer]) -> Figure:
    """Each answer, token by token. Where it departs from plain decoding, the token that lost is shown above it."""
    cells = list[tuple[int, int, str, str | None, bool]]()
    row = 0
    for question, answer in answers.items():
        cells.append((row, 0, textwrap.shorten(one_line(question), LINE_CHARACTERS), None, True))
        row += 2
        column = 0
        for step in answer.steps:
            if "av" not in step.branches:
                raise InputError(f"{answer.method} does not run plain decoding beside its own, so none can be drawn.")
            text, plain = (one_line(choice.text) for choice in (step.chosen, step.branches["av"]))
            departs = step.chosen.token != step.branches["av"].token
            if step.chosen.token in model.adapter.end_tokens and not departs:
                break
            width = max(len(text), len(plain) * departs)
            if column + width > LINE_CHARACTERS:
                row += 2
                column = 0
            cells.append((row, column, text, plain if departs else None, False))
            column += width
        row += 2
    figure, ax = plt.subplots(figsize=(TWO_COLUMNS, 0.3 + 0.125 * row))
    ax.set(xlim=(0, LINE_CHARACTERS), ylim=(row - 1, -1))
    ax.set_axis_off()
    figure.draw_without_rendering()
    points = ax.get_window_extent().width / figure.dpi * 72 / LINE_CHARACTERS / MONOSPACE_WIDTH
    font: Any = {"family": "DejaVu Sans Mono", "size": points, "va": "center"}
    for row, column, text, lost, is_question in cells:
        if is_question:
            ax.text(column, row, text, style="italic", va="center")
            continue
        ax.text(column, row, text, color=COLOURS["fused"] if lost else "black", weight="bold" if lost else None, **font)
        ax.text(column, row - 1, lost or "", color="0.5", **font)
    _credit(figure, model, " ")
    return figure


def _draw_audio(ax: Axes, audio: np.ndarray) -> None:
    _, _, power = spectrogram(audio, SAMPLE_RATE, window="hann", nperseg=min(400, len(audio)))
    decibels = 10 * np.log10(power + 1e-12)
    extent = (0, len(audio) / SAMPLE_RATE, 0, SAMPLE_RATE / 2000)
    ax.imshow(decibels, "magma", vmin=np.median(decibels), origin="lower", aspect="auto", extent=extent)
    ax.set(xlabel="Time (s)", ylabel="kHz", yticks=[0, 4, 8])


def _credit(figure: Figure, model: "Model", separator: str) -> None:
    caveat = model.disclaimer.replace(". ", f".{separator}")
    figure.supxlabel(printable(f"Measured on the model {Path(model.name).name}. {caveat}"), color="0.35")
