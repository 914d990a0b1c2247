"""Figures that set MAD beside its successors."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from madlib.report.figures.groups import plot_by_method
from madlib.report.figures.layout import GivenAxes, Panels, add_legend, one_panel
from madlib.report.style import BRANCH_LABELS, COLOURS, ONE_COLUMN, Colours, Labels, label_of, literal

PAPER_MARKERS = {"MAD": "o", "CAD": "s", "CaRe": "D", "SECRET": "^"}
MASKED_COLOURS = {"question barred from audio": COLOURS["v"], "question barred from video": COLOURS["a"]}
PASS_COLOURS = {label: COLOURS[branch] for branch, label in BRANCH_LABELS.items()} | MASKED_COLOURS


def plot_reported(
    scores: pd.DataFrame,
    ax: GivenAxes = None,
    labels: Labels = None,
    colours: Colours = None,
    width: float | None = None,
) -> Panels:
    """One model's `reported_scores`, a panel for each group. A grey bar spans the papers that ran the same method."""

    def draw(ax: Axes, rows: pd.DataFrame, height: float, room: float, colour: Any) -> None:
        ax.hlines(height, rows["accuracy"].min(), rows["accuracy"].max(), "0.8", lw=4)
        for row in rows.itertuples():
            ax.plot(row.accuracy, height, PAPER_MARKERS[row.reported_by], color=colour, mfc="none")

    def handles() -> list[Line2D]:
        return [
            Line2D([], [], color="0.45", marker=marker, mfc="none", ls="", label=f"reported by {paper}")
            for paper, marker in PAPER_MARKERS.items()
        ]

    return plot_by_method(scores, draw, handles, 0.14, ax, labels, colours, width)


def plot_lens(
    lens: pd.DataFrame, choice: str, ax: Axes | None = None, labels: Labels = None, colours: Colours = None
) -> Axes:
    """One choice's share in each pass of a `logit_lens`. SECRET's masked passes are dashed."""
    palette = PASS_COLOURS | dict(colours or {})
    with one_panel(ax, (ONE_COLUMN, 2.5)) as ax:
        for name, rows in lens.groupby("pass", sort=False):
            dashes = "--" if name in MASKED_COLOURS else "o-"
            ax.plot(rows["layers"], rows[choice], dashes, color=palette[name], label=label_of(name, labels))
        ax.set(xlabel="After this many layers", ylabel=literal(f"Share of “{choice}”"), ylim=(-0.05, 1.05))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        add_legend([ax], ax.lines, above=True)
    return ax
