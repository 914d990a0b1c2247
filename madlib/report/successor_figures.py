"""Figures that set MAD beside its successors."""

from itertools import cycle

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from madlib.common.text import one_line
from madlib.report.style import BRANCH_LABELS, COLOURS, TWO_COLUMNS, method_colour, paper_style

PAPER_MARKERS = {"MAD": "o", "CAD": "s", "CaRe": "D", "SECRET": "^"}


@paper_style()
def plot_reported(scores: pd.DataFrame) -> Figure:
    """One model's `reported_scores`, a panel for each group. A grey bar spans the papers that ran the same method."""
    methods = list(dict.fromkeys(scores["method"]))
    panels = list(scores.groupby(["dataset", "group"], sort=False))
    figure, [axes] = plt.subplots(1, len(panels), figsize=(TWO_COLUMNS, 2.1), sharex=True, sharey=True, squeeze=False)
    for ax, ((dataset, group), rows) in zip(axes, panels, strict=True):
        for method, of_method in rows.groupby("method"):
            place = methods.index(method)
            ax.hlines(place, of_method["accuracy"].min(), of_method["accuracy"].max(), "0.85", lw=5)
            for row in of_method.itertuples():
                marker = PAPER_MARKERS[row.reported_by]
                ax.plot(row.accuracy, place, marker, color=method_colour(method), mfc="none", ms=4, mew=0.8)
        ax.set(title=f"{dataset}\n{group}", xlabel="Accuracy (%)", ylim=(len(methods) - 0.5, -0.5))
        ax.set_yticks(range(len(methods)), methods)
    handles = [axes[0].plot([], marker, color="0.25", mfc="none", ms=4)[0] for marker in PAPER_MARKERS.values()]
    figure.legend(handles, [f"reported by {paper}" for paper in PAPER_MARKERS], loc="outside upper center", ncols=4)
    return figure


@paper_style()
def plot_lens(lens: pd.DataFrame, choice: str) -> Figure:
    """One choice's share in a `logit_lens`: the branches on the left, and SECRET's masked passes on the right."""
    colours = {BRANCH_LABELS[branch]: COLOURS[branch] for branch in BRANCH_LABELS}
    masked = {"question barred from audio": COLOURS["v"], "question barred from video": COLOURS["a"]}
    panels = {"The four branches": colours, "Both streams, with masks": {BRANCH_LABELS["av"]: COLOURS["av"]} | masked}
    figure, axes = plt.subplots(1, 2, figsize=(TWO_COLUMNS, 2.3), sharey=True)
    for ax, (title, palette) in zip(axes, panels.items(), strict=True):
        rows = lens[lens["pass"].isin(palette)]
        sns.lineplot(rows, x="layers", y=choice, hue="pass", palette=palette, marker="o", ms=4, lw=1, ax=ax)
        ax.set(title=title, xlabel="After this many layers", ylabel=one_line(f"Share of {choice}"), ylim=(-0.05, 1.05))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        sns.move_legend(ax, "upper center", bbox_to_anchor=(0.5, -0.3), ncols=2, title=None)
    return figure


@paper_style()
def plot_accuracy_against_cost(scores: pd.DataFrame, costs: pd.Series) -> Figure:
    """Each method's overall accuracy with its interval, against its `method_costs`. A panel for each dataset."""
    points = scores[scores["group"] == "overall"].merge(costs.reset_index())
    panels = list(points.groupby("dataset", sort=False))
    figure, [axes] = plt.subplots(1, len(panels), figsize=(TWO_COLUMNS, 2.5), sharex=True, squeeze=False)
    for ax, (dataset, rows) in zip(axes, panels, strict=True):
        for row, marker in zip(rows.itertuples(), cycle("os^vDPX<>")):
            colour = method_colour(row.method)
            ax.vlines(row.cost, row.low, row.high, colour, lw=0.6)
            ax.plot(row.cost, row.accuracy, marker, color=colour, mfc="none", mew=0.8, ms=5, label=one_line(row.method))
        ax.set(title=one_line(dataset), xscale="log", ylabel="Accuracy (%)")
        ax.set_xlabel("Time for a first question, in multiples of base's")
        ax.set_xticks([1, 1.5, 2, 3, 4], ["1", "1.5", "2", "3", "4"])
        ax.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure
