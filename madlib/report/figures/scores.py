"""Figures of scores: accuracies with their intervals, and gamma curves. Each has a panel for each group."""

from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from madlib.common.errors import InputError
from madlib.fusion import GAMMA, PAPER_GAMMAS
from madlib.report.figures.groups import ACCURACY, PANEL_WIDTH, group_blocks, plot_by_method, title_groups
from madlib.report.figures.layout import GivenAxes, Panels, add_legend, panels, returned, starts_a_row
from madlib.report.names import GAMMA_SIGN, METHOD_NAMES
from madlib.report.results import MEASURED, with_datasets
from madlib.report.style import ONE_COLUMN, Colours, Labels, is_set_by_user, label_of, literal, method_colours

MEASURED_MARKERS, PUBLISHED_MARKERS = "o^vP*X", "Ds"

Series = tuple[str, str]  # source and model


def plot_accuracies(
    scores: pd.DataFrame,
    ax: GivenAxes = None,
    labels: Labels = None,
    colours: Colours = None,
    width: float | None = None,
) -> Panels:
    """`results.measured_scores`, filled and with their intervals, and any published ones, hollow.

    There is a panel for each group. One `ax` gets only the overall scores.
    """
    scores = _shown(with_datasets(scores), ax)
    styles = _series_styles(scores)

    def draw(ax: Axes, rows: pd.DataFrame, height: float, room: float, colour: Any) -> None:
        series = _series(scores[scores["dataset"] == rows["dataset"].iloc[0]])
        for row in rows.itertuples():
            offset = (series.index((row.source, row.model)) - (len(series) - 1) / 2) * 0.72 * room / len(series)
            if row.source == MEASURED:
                ax.hlines(height + offset, row.low, row.high, colour)
            ax.plot(row.accuracy, height + offset, color=colour, **styles[row.source, row.model])

    def handles() -> list[Artist]:
        return [
            Line2D([], [], color="0.45", label=f"{label_of(model, labels)}, {label_of(source, labels)}", **style)
            for (source, model), style in styles.items()
        ]

    most_series = max((len(_series(rows)) for _, rows in scores.groupby("dataset")), default=1)
    if len(scores.groupby(["dataset", "group"])) <= 2 and not is_set_by_user("figure.figsize"):
        width = width or ONE_COLUMN
    return plot_by_method(scores, draw, handles, 0.08 + 0.04 * most_series, ax, labels, colours, width)


def plot_gamma_curves(
    curves: pd.DataFrame,
    plain: pd.DataFrame | None = None,
    ax: GivenAxes = None,
    labels: Labels = None,
    colours: Colours = None,
    width: float | None = None,
) -> Panels:
    """A curve for each method of `Run.sweep`, with its interval. `plain` has the `measured_scores` of plain decoding.

    There is a panel for each group, or on one `ax` for each overall score. A `dataset` column keeps several runs apart.
    """
    curves = _shown(_with_plain_accuracy(curves, plain), ax)
    if curves.duplicated(["dataset", "group", "method", "gamma"]).any():
        raise InputError("A method has several scores at one gamma. Give each curve its own method or dataset.")
    blocks = group_blocks(curves)
    with panels(ax, list(map(len, blocks)), (PANEL_WIDTH, 1.7), width) as axes:
        palette = method_colours([*curves["method"], "base"], colours)
        for panel, rows in zip(axes, (rows for block in blocks for rows in block), strict=True):
            handles = _draw_curves(panel, rows, palette, labels)
            if panel is not axes[0]:
                panel.sharey(axes[0])
            panel.set_ylabel(literal(ACCURACY) if starts_a_row(panel) else "")
            panel.tick_params(labelleft=starts_a_row(panel))
        title_groups(axes, blocks, labels, GAMMA_SIGN)
        axes[0].autoscale()
        handles.append(Patch(color="0.5", alpha=0.25, lw=0, label=literal("95% interval")))
        handles.append(Line2D([], [], color="0.45", marker="o", ms=2.2, ls="", label="the paper's grid"))
        add_legend(axes, handles)
    return returned(axes)


def _shown(scores: pd.DataFrame, ax: GivenAxes) -> pd.DataFrame:
    is_overall = scores["group"] == "overall"
    return scores[is_overall if isinstance(ax, Axes) and is_overall.any() else scores["group"] != "pooled"]


def _draw_curves(ax: Axes, rows: pd.DataFrame, palette: dict[str, Any], labels: Labels) -> list[Artist]:
    lines: list[Artist] = []
    for method, of_method in rows.groupby("method", sort=False):
        curve, colour = of_method.sort_values("gamma"), palette[method]
        grid = curve[curve["gamma"].isin(PAPER_GAMMAS)]
        lines += ax.plot(curve["gamma"], curve["accuracy"], color=colour, label=label_of(method, labels, METHOD_NAMES))
        ax.fill_between(curve["gamma"], curve["low"], curve["high"], color=colour, alpha=0.15, lw=0)
        ax.plot(grid["gamma"], grid["accuracy"], "o", color=colour, ms=2.2)
    if pd.notna(plain := rows["plain"].iloc[0]):
        lines.append(ax.axhline(plain, color=palette["base"], ls="--", label=label_of("base", labels, METHOD_NAMES)))
    lines.append(ax.axvline(GAMMA, color="0.6", lw=0.6, ls=":", label=literal(f"the paper's {GAMMA_SIGN}")))
    return lines


def _with_plain_accuracy(curves: pd.DataFrame, plain: pd.DataFrame | None) -> pd.DataFrame:
    """With the columns `plain` and `dataset`, which `plain` may supply."""
    if plain is None:
        named = with_datasets(curves) if "benchmark" in curves else curves
        return named.assign(dataset=named.get("dataset", ""), plain=float("nan"))
    keys = [name for name in ("dataset", "benchmark", "group") if name in curves]
    plain = with_datasets(plain).rename(columns={"accuracy": "plain"})
    if plain.duplicated(keys).any():
        raise InputError("`plain` must have one score for each dataset and group of the curves.")
    merged = curves.merge(plain[list(dict.fromkeys([*keys, "dataset", "plain"]))], "left")
    return merged.fillna({"dataset": ""})


def _series(scores: pd.DataFrame) -> list[Series]:
    return list(dict.fromkeys(zip(scores["source"], scores["model"], strict=True)))


def _series_styles(scores: pd.DataFrame) -> dict[Series, dict[str, Any]]:
    filled, hollow = cycle(MEASURED_MARKERS), cycle(PUBLISHED_MARKERS)
    published = {"ms": 3, "mfc": "none", "mew": 0.7}
    return {
        (source, model): {"ls": "", "marker": next(filled)}
        if source == MEASURED
        else {"ls": "", "marker": next(hollow), **published}
        for source, model in _series(scores)
    }
