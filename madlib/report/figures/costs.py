"""Figures of time and memory."""

import textwrap
from itertools import cycle

import pandas as pd
from matplotlib.ticker import MaxNLocator, NullFormatter

from madlib.report.figures.layout import GivenAxes, Panels, add_legend, panels, returned, starts_a_row
from madlib.report.names import METHOD_NAMES
from madlib.report.style import METHOD_COLOURS, Colours, Labels, label_of, literal, method_colours

SIDE_COLOURS = {
    "five stock passes": "#56B4E9",
    "madlib": METHOD_COLOURS["mad"],
    "stock greedy": METHOD_COLOURS["base"],
    "greedy with prefix reuse": "#BBBBBB",
}


def plot_costs(
    costs: pd.DataFrame,
    ax: GivenAxes = None,
    labels: Labels = None,
    colours: Colours = None,
    width: float | None = None,
) -> Panels:
    """`cost.read_bench`: a panel for each `case`, with a bar for each `side`."""
    cases = list(costs.groupby("case", sort=False))
    sides = [side for side in dict.fromkeys([*SIDE_COLOURS, *costs["side"]]) if side in set(costs["side"])]
    palette = method_colours(sides, SIDE_COLOURS | dict(colours or {}))
    with panels(ax, [1] * len(cases), (1.1, 1.3), width) as axes:
        for panel, (case, rows) in zip(axes, cases, strict=True):
            bars = panel.barh(rows["side"].map(sides.index), rows["value"], color=rows["side"].map(palette))
            values = [f"{value:,.0f}" if value >= 100 else f"{value:.1f}" for value in rows["value"]]
            panel.bar_label(bars, values, padding=2, size="small")
            title = (labels or {}).get(case) or "\n".join(map(literal, textwrap.wrap(case, 18)))
            panel.set_title(title, size="small")
            panel.set(xlabel=rows["unit"].iloc[0], xlim=(0, 1.45 * rows["value"].max()), ylim=(len(sides) - 0.4, -0.6))
            panel.set_yticks(range(len(sides)), [label_of(side, labels) for side in sides], size="small")
            panel.tick_params(labelleft=starts_a_row(panel))
            panel.xaxis.set_major_locator(MaxNLocator(3))
    return returned(axes)


def plot_accuracy_against_cost(
    scores: pd.DataFrame,
    costs: pd.Series,
    ax: GivenAxes = None,
    labels: Labels = None,
    colours: Colours = None,
    width: float | None = None,
) -> Panels:
    """Each method's overall accuracy with its interval, against its `cost.method_costs`. A panel for each dataset."""
    points = scores[scores["group"] == "overall"].merge(costs.reset_index())
    datasets = list(points.groupby("dataset", sort=False))
    markers = dict(zip(dict.fromkeys(points["method"]), cycle("os^vDPX<>")))
    with panels(ax, [len(datasets)], (1.2, 2.2), width) as axes:
        palette = method_colours(points["method"], colours)
        handles = {}
        for panel, (dataset, rows) in zip(axes, datasets, strict=True):
            for row in rows.itertuples():
                style = {"color": palette[row.method], "label": label_of(row.method, labels, METHOD_NAMES)}
                panel.vlines(row.cost, row.low, row.high, palette[row.method], lw=0.6)
                [handles[row.method]] = panel.plot(row.cost, row.accuracy, markers[row.method], mfc="none", **style)
            panel.set(title=label_of(dataset, labels), xscale="log", xlabel="Time (Base = 1)")
            panel.set_ylabel(literal("Accuracy (%)") if starts_a_row(panel) else "")
            panel.set_xticks([1, 1.5, 2, 3, 4], ["1", "1.5", "2", "3", "4"])
            panel.set_xlim(left=0.92 * points["cost"].min())
            panel.xaxis.set_minor_formatter(NullFormatter())
        add_legend(axes, list(handles.values()))
    return returned(axes)
