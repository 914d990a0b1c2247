"""Figures of scores: accuracies with their intervals, the gamma curve, and cost."""

import re
import textwrap
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from madlib.benchmarks import BENCHMARKS
from madlib.common.errors import InputError
from madlib.common.text import one_line
from madlib.fusion import GAMMA, PAPER_GAMMAS
from madlib.report.results import MEASURED, cell_order, with_datasets
from madlib.report.style import GAMMA_SIGN, METHOD_COLOURS, ONE_COLUMN, TWO_COLUMNS, method_colour, paper_style

MEASURED_MARKERS, PUBLISHED_MARKERS = "o^vP*X", "Ds"
OWN_COLOURS = ("black", "#AA4499", "#88CCEE", "#DDCC77", "#661100")  # for the curves of a user's rules
COST_COLOURS = {
    "five stock passes": "#56B4E9",
    "madlib": method_colour("mad"),
    "stock greedy": method_colour("base"),
    "greedy with prefix reuse": "#BBBBBB",
}


@paper_style()
def plot_accuracies(scores: pd.DataFrame) -> Figure:
    """A panel for each group. Measured scores are filled, with their intervals; published ones are hollow.

    The demo world's sets are not the benchmarks, so they get a row of panels to themselves.
    """
    scores = with_datasets(scores[scores["group"] != "pooled"])
    cells = cell_order(scores)
    methods = list(dict.fromkeys(scores["method"]))
    series = _series(scores)
    markers = {source: cycle(MEASURED_MARKERS if source == MEASURED else PUBLISHED_MARKERS) for source, _ in series}
    styles = {(source, model): _series_style(source, next(markers[source])) for source, model in series}
    is_real = scores["dataset"].isin([benchmark.title for benchmark in BENCHMARKS.values()])
    worlds = [rows for _, rows in scores.groupby(is_real)]
    heights = [0.8 + len(methods) * (0.08 + 0.05 * len(_series(rows))) for rows in worlds]
    size = TWO_COLUMNS if len(cells) > 2 else ONE_COLUMN, 0.4 + sum(heights)
    figure, grid = plt.subplots(len(worlds), len(cells), figsize=size, sharex=True, squeeze=False)
    for axes, world in zip(grid, worlds, strict=True):
        for ax, (benchmark, group) in zip(axes, cells, strict=True):
            rows = world[(world["benchmark"] == benchmark) & (world["group"] == group)]
            ax.set_visible(not rows.empty)
            if not rows.empty:
                _draw_accuracies(ax, rows, methods, {each: styles[each] for each in _series(world)})
        shown = [ax for ax in axes if ax.get_visible()]
        shown[0].set_yticks(range(len(methods)), [one_line(method) for method in methods])
        shown[len(shown) // 2].set_xlabel("Accuracy (%)")
    handles = [
        Line2D([], [], color="0.25", label=one_line(f"{model}, {source}"), **style)
        for (source, model), style in styles.items()
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=3 if len(cells) > 2 else 2)
    return figure


def _draw_accuracies(ax: Axes, rows: pd.DataFrame, methods: list[str], styles: dict[tuple[str, str], Any]) -> None:
    for row in rows.itertuples():
        series = (row.source, row.model)
        colour = method_colour(row.method)
        place = methods.index(row.method) + (list(styles).index(series) - (len(styles) - 1) / 2) * 0.72 / len(styles)
        if row.source == MEASURED:
            ax.hlines(place, row.low, row.high, colour, lw=1.1)
        ax.plot(row.accuracy, place, color=colour, **styles[series])
    for stripe in range(0, len(methods), 2):
        ax.axhspan(stripe - 0.5, stripe + 0.5, color="0.95", lw=0, zorder=0)
    _set_title(ax, rows)
    ax.set(ylim=(len(methods) - 0.5, -0.5), yticks=[])
    ax.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    ax.tick_params(axis="y", length=0)
    ax.tick_params(labelbottom=True)


@paper_style()
def plot_gamma_curves(curves: pd.DataFrame, plain: pd.DataFrame) -> Figure:
    """`curves` are what `Run.sweep` gives, with a benchmark column, and `plain` the scores of plain decoding."""
    cells = cell_order(curves[curves["group"] != "pooled"])
    plain = with_datasets(plain)
    figure, [axes] = plt.subplots(1, len(cells), figsize=(TWO_COLUMNS, 2.1), sharex=True, sharey=True, squeeze=False)
    for ax, (benchmark, group) in zip(axes, cells, strict=True):
        curve, base = (
            table[(table["benchmark"] == benchmark) & (table["group"] == group)] for table in (curves, plain)
        )
        if len(base) != 1:
            raise InputError(f"`plain` must have one score for {benchmark} and {group!r}, not {len(base)}.")
        plot_gamma_curve(curve, base["accuracy"].item(), ax)
        _set_title(ax, base)
        ax.label_outer()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def plot_gamma_curve(curves: pd.DataFrame, plain_accuracy: float, ax: Axes | None = None) -> Axes:
    """A curve for each method."""
    if curves.duplicated(["method", "gamma"]).any():
        raise InputError("A method has several scores at one gamma. Give each curve a name of its own as its method.")
    ax = ax or plt.gca()
    own_colours = cycle(OWN_COLOURS)
    for number, (method, rows) in enumerate(curves.groupby("method", sort=False)):
        curve = rows.sort_values("gamma")
        colour = METHOD_COLOURS.get(method) or next(own_colours)
        grid = curve[curve["gamma"].isin(PAPER_GAMMAS)]
        unlisted = "_" if number else ""  # so that the legend explains the band and the grid only once
        # A zero-width space, for the legend leaves out a label that begins with an underscore.
        label = re.sub("^_", "\N{ZERO WIDTH SPACE}_", one_line(method))
        ax.plot(curve["gamma"], curve["accuracy"], color=colour, lw=1, label=label)
        band: dict[str, Any] = {"color": colour, "alpha": 0.18, "lw": 0, "label": f"{unlisted}95% interval"}
        ax.fill_between(curve["gamma"], curve["low"], curve["high"], **band)
        ax.plot(grid["gamma"], grid["accuracy"], "o", color=colour, ms=2.2, label=f"{unlisted}the paper's grid")
    ax.axhline(plain_accuracy, color=method_colour("base"), lw=0.9, ls="--", label="base")
    ax.axvline(GAMMA, color="0.6", lw=0.6, ls=":", label=f"the paper's {GAMMA_SIGN}")
    ax.set(xlabel=GAMMA_SIGN, ylabel="Accuracy (%)")
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    return ax


@paper_style()
def plot_costs(costs: pd.DataFrame) -> Figure:
    """A panel for each `case`, with a bar for each `side`."""
    cases = list(costs.groupby("case", sort=False))
    figure, [axes] = plt.subplots(1, len(cases), figsize=(TWO_COLUMNS, 1.75), sharey=True, squeeze=False)
    for ax, (case, rows) in zip(axes, cases, strict=True):
        order = list(COST_COLOURS)
        sns.barplot(rows, x="value", y="side", hue="side", order=order, palette=COST_COLOURS, saturation=1, ax=ax)
        for row in rows.itertuples():
            label = f"{row.value:,.0f}" if row.value >= 100 else f"{row.value:.1f}"
            ax.annotate(label, (row.value, order.index(row.side)), (2, 0), textcoords="offset points", va="center")
        ax.set(
            title=textwrap.fill(case, 22), xlabel=rows["unit"].iloc[0], ylabel="", xlim=(0, 1.3 * rows["value"].max())
        )
        ax.xaxis.set_major_locator(MaxNLocator(3))
    return figure


def _set_title(ax: Axes, scores: pd.DataFrame) -> None:
    dataset, group = scores.iloc[0][["dataset", "group"]]
    title = f"{one_line(dataset)}\n{textwrap.fill(one_line(group), 14)}"
    ax.set_title(title, fontsize=7, fontweight="bold" if group == "overall" else None)


def _series(scores: pd.DataFrame) -> list[tuple[str, str]]:
    return list(dict.fromkeys(zip(scores["source"], scores["model"], strict=True)))


def _series_style(source: str, marker: str) -> dict[str, Any]:
    return {
        "marker": marker,
        "ls": "",
        **({"ms": 3.8} if source == MEASURED else {"ms": 3, "mfc": "white", "mew": 0.7}),
    }
