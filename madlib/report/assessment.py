"""How well self-assessment picks the modality: tables and figures for the paper's Video-MME check."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from madlib.benchmarks import BENCHMARKS
from madlib.benchmarks.modality import NEEDS
from madlib.report.results import MEASURED, PUBLISHED, Runs, published
from madlib.report.style import COLOURS, TWO_COLUMNS, paper_style
from madlib.report.tables import Table, plain_table
from madlib.runs.run import Run

WORDS = {"v": "video", "a": "audio", "av": "both"}
CORNERS = pd.DataFrame({"v": [0, 0], "a": [1, 0], "av": [0.5, 0.75**0.5]}).T
MARKERS = dict(zip(NEEDS, "os^", strict=True))
GROUP_COLOURS = {group: COLOURS[needs] for group, needs in NEEDS.items()}


def confusion(weights: pd.DataFrame) -> pd.DataFrame:
    """How many questions of each kind gave each modality the largest weight."""
    counts = pd.crosstab(weights["group"], weights[["av", "v", "a"]].idxmax(axis=1))
    return counts.reindex(index=list(NEEDS), columns=list(WORDS), fill_value=0).rename(columns=WORDS)


def right_share(weights: pd.DataFrame) -> float:
    """The percentage of questions whose largest weight is on the modality that they need."""
    return 100 * np.trace(confusion(weights).to_numpy()) / max(len(weights), 1)


def weights_table(model: str, weights: pd.DataFrame | None) -> Table:
    parts = [published("weights").assign(model="not stated")]
    if weights is not None:
        means = weights.groupby("group", sort=False)[list(WORDS)].mean().reset_index()
        parts.insert(0, means.assign(source=MEASURED, model=model))
    table = pd.concat(parts)[["source", "model", "group", *WORDS]]
    caption = "Mean weights by kind of question. Published rows are the MAD paper's, on unreleased questions."
    return plain_table(table.rename(columns={"group": "questions"} | {b: f"w_{b}" for b in WORDS}), caption, 3, 3)


def wording_scores(model: str, modality: Run | None, runs: Runs, gamma: float) -> pd.DataFrame:
    """For each wording of the query: how often the right modality is on top, and MAD's overall accuracy."""
    columns = {}
    if modality:
        columns["right modality"] = [right_share(modality.weights(query)) for query in _queries(modality)]
    for run in runs.values():
        columns[run.benchmark.title] = [run.score("mad", gamma, q).loc["overall", "accuracy"] for q in _queries(run)]
    table = pd.DataFrame({name: pd.Series(values) for name, values in columns.items()})  # runs may have fewer
    spreads = (
        published("wordings").set_index("benchmark")["standard_deviation"].rename(lambda name: BENCHMARKS[name].title)
    )
    rows = [
        table.assign(source=MEASURED, model=model, wording=[str(query + 1) for query in table.index]),
        table.std().to_frame().T.assign(source=MEASURED, model=model, wording="standard deviation"),
        spreads.to_frame().T.assign(source=PUBLISHED, model="not stated", wording="standard deviation"),
    ]
    whole = pd.concat(rows if columns else rows[-1:], ignore_index=True)
    return whole[["source", "model", "wording", *whole.columns.drop(["source", "model", "wording"])]]


@paper_style()
def plot_assessment(weights: pd.DataFrame) -> Figure:
    figure, (means, simplex, matrix) = plt.subplots(1, 3, figsize=(TWO_COLUMNS, 2.35), width_ratios=[1.15, 1.1, 0.85])
    plot_mean_weights(weights, means)
    plot_simplex(weights, simplex)
    sns.heatmap(confusion(weights), annot=True, fmt="d", cmap="Blues", cbar=False, square=True, vmin=0, ax=matrix)
    matrix.set(xlabel="Largest weight", ylabel="", title="Questions")
    matrix.tick_params(length=0, rotation=0)
    return figure


def plot_mean_weights(weights: pd.DataFrame, ax: Axes | None = None) -> Axes:
    ax = ax or plt.gca()
    long = weights.melt("group", list(WORDS), "weight")
    layout = {"x": "group", "y": "value", "hue": "weight", "order": list(NEEDS), "hue_order": list(WORDS), "ax": ax}
    sns.barplot(long, **layout, palette=COLOURS, saturation=1, errorbar=None, legend=False)
    paper = published("weights").melt("group", list(WORDS), "weight")
    sns.stripplot(
        paper,
        **layout,
        dodge=True,
        jitter=False,
        palette=COLOURS,
        marker="D",
        size=4,
        linewidth=0.6,
        edgecolor="black",
        legend=False,
    )
    handles: list[Artist] = [
        plt.Rectangle((0, 0), 1, 1, color=COLOURS[branch], label=word) for branch, word in WORDS.items()
    ]
    handles.append(
        Line2D([], [], marker="D", ms=3.5, mew=0.6, color="black", mfc="white", ls="", label="published mean")
    )
    ax.legend(
        handles=handles, ncols=4, loc="lower center", bbox_to_anchor=(0.45, 1), columnspacing=0.7, handlelength=0.8
    )
    ax.set(xlabel="Kind of question", ylabel="Mean weight", ylim=(0, 1))
    return ax


def plot_simplex(weights: pd.DataFrame, ax: Axes | None = None) -> Axes:
    ax = ax or plt.gca()
    ax.add_patch(plt.Polygon(CORNERS.to_numpy(), fill=False, lw=0.6, ec="0.5"))
    for group, rows in weights.groupby("group", sort=False):
        x, y = (rows[list(WORDS)].to_numpy() @ CORNERS.to_numpy()).T
        style = {"marker": MARKERS[group], "color": GROUP_COLOURS[group], "alpha": 0.55, "lw": 0, "clip_on": False}
        ax.scatter(x, y, 14, label=group, **style)  # type: ignore[arg-type]
    paper = published("weights")
    x, y = (paper[list(WORDS)].to_numpy() @ CORNERS.to_numpy()).T
    ax.scatter(x, y, 16, paper["group"].map(GROUP_COLOURS), marker="D", edgecolors="black", lw=0.6)
    for branch, (x, y) in CORNERS.iterrows():
        ax.annotate(WORDS[branch], (x, y), (0, 5 if y else -11), textcoords="offset points", ha="center")
    ax.legend(loc="upper left", bbox_to_anchor=(-0.1, 1.1), handlelength=0.8)
    ax.set(aspect="equal", xlim=(-0.08, 1.08), ylim=(-0.1, 0.95))
    ax.set_axis_off()
    return ax


def _queries(run: Run) -> range:
    return range(run.logits.queries)
