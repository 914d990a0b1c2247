"""Longer answers, with each token at which a method departs from plain decoding."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from madlib.common.errors import InputError
from madlib.common.text import one_line
from madlib.decoding.answer import Answer
from madlib.report.figures.layout import inches, one_panel, root_figure
from madlib.report.figures.saving import credit_answer
from madlib.report.style import COLOURS, ONE_COLUMN, Colours, Labels, literal

if TYPE_CHECKING:
    from madlib.model import Model

CHARACTER_WIDTH, LINE_HEIGHT = 0.602, 1.2  # over the size, of DejaVu Sans Mono


class Word(NamedTuple):
    row: int
    column: int
    text: str
    kind: str  # "title", "plain", "fused" for a departure, or "av" for the token that lost to it


def plot_tokens(
    model: "Model",
    answers: Mapping[str, Answer],
    ax: Axes | None = None,
    labels: Labels = None,
    colours: Colours = None,
) -> Axes:
    """Each answer under its key. A departure has the colour of "fused", and plain decoding's token stands above it."""
    given, palette = ax, {"fused": COLOURS["fused"], "av": "0.5"} | dict(colours or {})
    with one_panel(ax, (ONE_COLUMN, 1)) as ax:
        figure, points = root_figure(ax), 0.9 * plt.rcParams["font.size"]
        columns = int(0.8 * inches(ax) * 72 / (CHARACTER_WIDTH * points))
        titled = {(labels or {}).get(title, title): answer for title, answer in answers.items()}
        words = list(_words(titled, columns, model.end_tokens))
        rows = words[-1].row + 1
        if given is None:
            figure.set_figheight(0.1 + rows * LINE_HEIGHT * points / 72)
        ax.set(xlim=(0, columns), ylim=(rows - 0.5, -0.5))
        ax.set_axis_off()
        figure.draw_without_rendering()
        _, _, across, down = ax.bbox.bounds
        points = min(across / columns / CHARACTER_WIDTH, down / rows / LINE_HEIGHT) * 72 / figure.dpi
        pixels = points * figure.dpi / 72
        ax.set(xlim=(0, across / (CHARACTER_WIDTH * pixels)), ylim=(down / (LINE_HEIGHT * pixels) - 0.5, -0.5))
        for row, column, text, kind in words:
            style: Any = {"style": "italic"} if kind == "title" else {"family": "DejaVu Sans Mono", "usetex": False}
            style |= {"color": palette.get(kind), "weight": "bold" if kind == "fused" else None, "in_layout": False}
            written = literal(text) if kind == "title" else text
            ax.text(column, row, written, size=points, va="center", parse_math=kind == "title", **style)
    credit_answer(given, ax, model, *answers.values())
    return ax


def _words(answers: Mapping[str, Answer], columns: int, end_tokens: set[int]) -> Iterator[Word]:
    row = 0
    for title, answer in answers.items():
        for line in textwrap.wrap(one_line(title), columns) or [""]:
            yield Word(row, 0, line, "title")
            row += 1
        row, column = row + 1, 0
        for step in answer.steps:
            if "av" not in step.branches:
                raise InputError(f"{answer.method} does not run plain decoding beside its own, so none can be drawn.")
            text, plain = (one_line(choice.text) for choice in (step.chosen, step.branches["av"]))
            departs = step.chosen.token != step.branches["av"].token
            if step.chosen.token in end_tokens and not departs:
                break
            width = max(len(text), len(plain) * departs)
            if column + width > columns:
                row, column = row + 2, 0
            if departs:
                yield Word(row - 1, column, plain, "av")
            yield Word(row, column, text, "fused" if departs else "plain")
            column += width
        row += 3
