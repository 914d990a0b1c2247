"""Laying scores out by dataset and group: as a panel for each, or as bands of one axes."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from madlib.report.figures.layout import GivenAxes, Panels, add_legend, panels, returned, starts_a_row
from madlib.report.names import METHOD_NAMES
from madlib.report.style import Colours, Labels, label_of, literal, method_colours

PANEL_WIDTH = 0.6  # inches, at the least
ACCURACY = "Accuracy (%)"

# Draws one method's rows of one group: at a height, within so much room, and in a colour.
Draw = Callable[[Axes, pd.DataFrame, float, float, Any], None]


def plot_by_method(
    scores: pd.DataFrame,
    draw: Draw,
    handles: Callable[[], Sequence[Artist]],
    line_height: float,
    ax: GivenAxes,
    labels: Labels,
    colours: Colours,
    width: float | None,
) -> Panels:
    """A line for each method in each group. `handles` explain the marks that `draw` makes."""
    blocks = group_blocks(scores)
    groups = [rows for block in blocks for rows in block]
    palette = method_colours(scores["method"], colours)
    names = {method: label_of(method, labels, METHOD_NAMES) for method in palette}
    is_banded = isinstance(ax, Axes) and len(groups) > 1
    size = PANEL_WIDTH, 0.85 + len(palette) * line_height
    with panels(ax, [1] if is_banded else list(map(len, blocks)), size, width) as axes:
        if is_banded:
            _draw_bands(axes[0], groups, draw, palette, labels)
            patches = [Patch(color=colour, label=names[method]) for method, colour in palette.items()]
            add_legend(axes, [*patches, *handles()], above=True)
            return axes[0]
        for panel, rows in zip(axes, groups, strict=True):
            for method, own in rows.groupby("method", sort=False):
                draw(panel, own, list(palette).index(method), 1, palette[method])
            _label_lines(panel, list(names.values()))
        title_groups(axes, blocks, labels, ACCURACY)
        add_legend(axes, handles())
    return returned(axes)


def group_blocks(scores: pd.DataFrame) -> list[list[pd.DataFrame]]:
    """For each dataset, the rows of each group, with "overall" last."""
    ordered = scores.sort_values("group", key=lambda group: group == "overall", kind="stable")
    datasets = (ordered[ordered["dataset"] == name] for name in dict.fromkeys(scores["dataset"]))
    return [[rows for _, rows in dataset.groupby("group", sort=False)] for dataset in datasets]


def title_groups(axes: list[Axes], blocks: list[list[pd.DataFrame]], labels: Labels, quantity: str) -> None:
    """Name each panel's group, and each dataset once. The panels share their x axis, which shows `quantity`."""
    remaining = iter(axes)
    for block in blocks:
        own = [next(remaining) for _ in block]
        dataset = label_of(block[0]["dataset"].iloc[0], labels)
        groups = [rows["group"].iloc[0] for rows in block]
        titles = [(labels or {}).get(group) or "\n".join(map(literal, textwrap.wrap(group, 12))) for group in groups]
        for panel, title in zip(own, titles, strict=True):
            panel.set_title(title, size=None if len(axes) == 1 else "small")
            if panel is not axes[0]:
                panel.sharex(axes[0])
        above_titles = "\n " * (1 + max(title.count("\n") for title in titles))
        own[0].set_title(dataset + above_titles, loc="left", weight="bold")
        own[(len(own) - 1) // 2].set_xlabel(literal(quantity))
    axes[0].xaxis.set_major_locator(MaxNLocator(3 if len(axes) > 2 else 5, integer=True))
    axes[0].autoscale(axis="x")


def _draw_bands(ax: Axes, groups: list[pd.DataFrame], draw: Draw, palette: Mapping[str, Any], labels: Labels) -> None:
    room = 0.9 / len(palette)
    for band, rows in enumerate(groups):
        for method, own in rows.groupby("method", sort=False):
            draw(ax, own, band + (list(palette).index(method) - (len(palette) - 1) / 2) * room, room, palette[method])
    keys = (rows[["dataset", "group"]].iloc[0] for rows in groups)
    _label_lines(ax, [f"{label_of(dataset, labels)}\n{label_of(group, labels)}" for dataset, group in keys])
    ax.tick_params(axis="y", labelleft=True)
    ax.set_xlabel(literal(ACCURACY))


def _label_lines(ax: Axes, names: list[str]) -> None:
    for stripe in range(0, len(names), 2):
        ax.axhspan(stripe - 0.5, stripe + 0.5, color="0.5", alpha=0.1, lw=0, zorder=0)
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0, labelleft=starts_a_row(ax))
