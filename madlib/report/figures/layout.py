"""Where a plot is drawn: on a new figure, or on the user's axes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from madlib.common.errors import InputError
from madlib.report.style import CONTENT_STYLE, TWO_COLUMNS, is_set_by_user, paper_style, where_not_set

MARGIN = 0.75  # inches beside the panels, for the labels of their rows
LEGEND_HEIGHT = 0.25

Panels: TypeAlias = Axes | np.ndarray  # an array, if there are several
GivenAxes: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None


@contextmanager
def one_panel(ax: Axes | None, size: tuple[float, float]) -> Iterator[Axes]:
    with where_not_set(CONTENT_STYLE) if ax else paper_style():
        yield ax or plt.subplots(figsize=None if is_set_by_user("figure.figsize") else size)[1]


@contextmanager
def panels(
    ax: GivenAxes, blocks: Sequence[int], least_size: tuple[float, float], width: float | None = None
) -> Iterator[list[Axes]]:
    """As many axes as `blocks` add up to, in rows that fit the width. A block is kept in one row if it can be.

    One given axes is divided, and becomes the first of them.
    """
    if not (count := sum(blocks)):
        raise InputError("There is nothing to draw: the table has no rows.")
    is_crowded = isinstance(ax, Axes) and count > 1
    with paper_style() if ax is None else where_not_set(CONTENT_STYLE | ({"font.size": 7} if is_crowded else {})):
        if ax is None:
            width = width or (plt.rcParams["figure.figsize"][0] if is_set_by_user("figure.figsize") else TWO_COLUMNS)
            scale = plt.rcParams["font.size"] / 8
            places = _places(blocks, (width / scale - MARGIN) // least_size[0])
            height = scale * (LEGEND_HEIGHT + (places[-1][0] + 1) * least_size[1])
            yield _divided(plt.subplots(figsize=(width, height))[1], places)
        elif isinstance(ax, Axes):
            if is_crowded and not ax.has_data():
                ax.clear()  # so that its text is as small as the other panels'
            yield _divided(ax, _places(blocks, (inches(ax) - MARGIN) // least_size[0]))
        elif len(given := list(np.ravel(np.array(ax, object)))) == count:
            yield given
        else:
            raise InputError(f"This plot has {count} panels, so give it that many axes or one, not {len(given)}.")


def returned(axes: list[Axes]) -> Panels:
    return axes[0] if len(axes) == 1 else np.array(axes, object)


def starts_a_row(ax: Axes) -> bool:
    return (place := ax.get_subplotspec()) is None or place.is_first_col()


def add_legend(axes: list[Axes], handles: Sequence[Artist], above: bool = False) -> None:
    """Above the panels if they have the figure to themselves, and else on the first: inside it, or `above` it."""
    figure = root_figure(axes[0])
    has_figure = len(figure.axes) == len(axes) and figure.get_constrained_layout()
    if not has_figure and not above:
        axes[0].legend(handles=handles)
        return
    owner: Any = figure if has_figure else axes[0]
    place = {"loc": "outside upper center"} if has_figure else {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
    for columns in range(len(handles), 0, -1):
        legend = owner.legend(handles=handles, ncols=columns, **place)
        if columns == 1 or legend.get_window_extent().width <= owner.bbox.width:
            return
        legend.remove()


def root_figure(ax: Axes) -> Figure:
    figure: Any = ax.figure
    return figure.figure  # its own is a SubFigure in a figure that has those


def inches(ax: Axes) -> float:
    """The width that these axes have, with their labels."""
    columns = place.get_gridspec().ncols / len(place.colspan) if (place := ax.get_subplotspec()) else 1
    return ax.figure.bbox.width / ax.figure.dpi / columns


def _places(blocks: Sequence[int], columns: float) -> list[tuple[int, int]]:
    """Each panel's row and column."""
    places = []
    row, column = 0, 0
    for size in blocks:
        for left in range(size, 0, -1):
            needed = size if left == size else 1
            if column and column + needed > columns:
                row, column = row + 1, 0
            places.append((row, column))
            column += 1
    return places


def _divided(ax: Axes, places: list[tuple[int, int]]) -> list[Axes]:
    if len(places) == 1:
        return [ax]
    if (whole := ax.get_subplotspec()) is None:
        raise InputError(f"This plot has {len(places)} panels. Give it that many axes, or one from plt.subplots.")
    if not (figure := root_figure(ax)).get_layout_engine():  # or the panels' labels would overlap
        figure.set_layout_engine("constrained")
    grid = whole.subgridspec(*np.max(places, axis=0) + 1)
    ax.set_subplotspec(grid[places[0]])
    return [ax, *(ax.figure.add_subplot(grid[place]) for place in places[1:])]
