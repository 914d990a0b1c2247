"""How well self-assessment picks the modality: the paper's Video-MME check, from `Run.weights()`."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon

from madlib.benchmarks import BENCHMARKS
from madlib.benchmarks.modality import NEEDS
from madlib.report.figures.layout import GivenAxes, Panels, add_legend, one_panel, panels, returned
from madlib.report.names import WEIGHT_LABELS, WORDS
from madlib.report.results import MEASURED, PUBLISHED, Runs, published
from madlib.report.style import COLOURS, ONE_COLUMN, Colours, Labels, label_of
from madlib.report.tables import Table, plain_table
from madlib.runs.run import Run

PAPER_QUESTIONS = 100  # of each kind
CORNERS = pd.DataFrame({"v": [0, 0], "a": [1, 0], "av": [0.5, 0.75**0.5]}).T
MARKERS = dict(zip(NEEDS, "os^", strict=True))
SIZE = ONE_COLUMN, 2.2


def confusion(weights: pd.DataFrame) -> pd.DataFrame:
    """How many questions of each kind gave each modality the largest weight."""
    counts = pd.crosstab(weights["group"], weights[["av", "v", "a"]].idxmax(axis=1))
    return counts.reindex(index=list(NEEDS), columns=list(WORDS), fill_value=0)


def right_share(weights: pd.DataFrame) -> float:
    """The percentage of questions whose largest weight is on the modality that they need."""
    return 100 * np.trace(confusion(weights).to_numpy()) / max(len(weights), 1)


def weights_table(model: str, weights: pd.DataFrame | None) -> Table:
    parts = [published("weights").assign(model="not stated", n=PAPER_QUESTIONS)]
    if weights is not None and len(weights):
        kinds = weights.groupby("group", sort=False)
        parts.insert(0, kinds[list(WORDS)].mean().assign(source=MEASURED, model=model, n=kinds.size()).reset_index())
    table = pd.concat(parts)[["source", "model", "group", *WORDS, "n"]]
    table = table.rename(columns={"group": "questions"} | {branch: f"w_{branch}" for branch in WORDS})
    caption = "Mean weights by kind of question. The paper's questions were not released."
    return plain_table(table, caption, places=3, label_columns=3).with_labels(WEIGHT_LABELS)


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
    ours = {
        "source": MEASURED,
        "model": model,
        "n": sum(len(run.recorded) for run in (modality, *runs.values()) if run),
    }
    rows = [
        table.assign(**ours, wording=[str(query + 1) for query in table.index]),
        table.std().to_frame().T.assign(**ours, wording="standard deviation"),
        spreads.to_frame().T.assign(source=PUBLISHED, model="not stated", n=pd.NA, wording="standard deviation"),
    ]
    whole = pd.concat(rows if columns else rows[-1:], ignore_index=True)
    labels = ["source", "model", "wording"]
    return whole[[*labels, *whole.columns.drop([*labels, "n"]), "n"]]


def plot_assessment(
    weights: pd.DataFrame,
    ax: GivenAxes = None,
    labels: Labels = None,
    colours: Colours = None,
    width: float | None = None,
) -> Panels:
    """The mean weights beside the paper's, each question on the simplex, and counts. One `ax` gets only the first."""
    if isinstance(ax, Axes):
        return plot_mean_weights(weights, ax, labels, colours)
    with panels(ax, [3], (1.9, 1.9), width) as axes:
        plot_mean_weights(weights, axes[0], labels, colours)
        plot_simplex(weights, axes[1], labels, colours)
        counts = confusion(weights).rename(lambda key: label_of(key, labels))
        counts.columns = [label_of(branch, labels, WORDS) for branch in WORDS]
        sns.heatmap(counts, annot=True, fmt="d", cmap="Blues", cbar=False, vmin=0, ax=axes[2])
        axes[2].set(xlabel="Largest weight", ylabel="Kind of question")
        axes[2].tick_params(length=0, rotation=0)
    return returned(axes)


def plot_mean_weights(
    weights: pd.DataFrame, ax: Axes | None = None, labels: Labels = None, colours: Colours = None
) -> Axes:
    palette = COLOURS | dict(colours or {})
    ours = weights.groupby("group")[list(WORDS)].mean().reindex(NEEDS)
    papers = published("weights").set_index("group").reindex(NEEDS)
    diamond: Any = {"marker": "D", "ls": "", "mew": 0.6, "mec": "black", "mfc": "white"}
    with one_panel(ax, SIZE) as ax:
        handles: list[Artist] = []
        for offset, branch in zip((-0.27, 0, 0.27), WORDS, strict=True):
            places = np.arange(len(NEEDS)) + offset
            handles.append(ax.bar(places, ours[branch], 0.27, color=palette[branch])[0])
            handles[-1].set_label(label_of(branch, labels, WORDS))
            ax.plot(places, papers[branch], **diamond)
        ax.set_xticks(range(len(NEEDS)), [label_of(group, labels) for group in NEEDS])
        ax.set(xlabel="Kind of question", ylabel="Mean weight", ylim=(0, 1))
        add_legend([ax], [*handles, Line2D([], [], label="published", **diamond)], above=True)
    return ax


def plot_simplex(weights: pd.DataFrame, ax: Axes | None = None, labels: Labels = None, colours: Colours = None) -> Axes:
    palette = COLOURS | dict(colours or {})
    with one_panel(ax, SIZE) as ax:
        ax.add_patch(Polygon(CORNERS.to_numpy(), fill=False, lw=0.6, ec="0.5"))
        for group, rows in weights.groupby("group", sort=False):
            x, y = (rows[list(WORDS)].to_numpy() @ CORNERS.to_numpy()).T
            style: Any = {"marker": MARKERS[group], "color": palette[NEEDS[group]], "alpha": 0.55, "lw": 0}
            ax.scatter(x, y, 14, label=label_of(group, labels), **style)
        handles = list(ax.collections)
        paper = published("weights")
        x, y = (paper[list(WORDS)].to_numpy() @ CORNERS.to_numpy()).T
        ax.scatter(x, y, 16, paper["group"].map(NEEDS).map(palette), marker="D", edgecolors="black", lw=0.6)
        for branch, (x, y) in CORNERS.iterrows():
            beside: Any = {"textcoords": "offset points", "ha": "center", "va": "bottom" if y else "top"}
            ax.annotate(label_of(branch, labels, WORDS), (x, y), (0, 4 if y else -4), **beside)
        ax.set(xlim=(-0.12, 1.12), ylim=(-0.1, 1))
        ax.set_axis_off()
        add_legend([ax], handles, above=True)
    return ax


def _queries(run: Run) -> range:
    return range(run.logits.queries)
