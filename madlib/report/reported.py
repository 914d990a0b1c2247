"""What the papers since MAD report, each under its own protocol."""

import pandas as pd

from madlib.benchmarks import find_benchmark
from madlib.common.shipped import shipped_folder
from madlib.report.names import GAMMA_SIGN
from madlib.report.results import CELL, MEASURED, published
from madlib.report.tables import Table, plain_table, published_name

REPORTED = "reported"
OWN_SETTINGS = f" {GAMMA_SIGN} and n are each paper's own."
GROUPS = {
    "cmm_visual": ("cmm", "visual"),
    "cmm_audio": ("cmm", "audio"),
    "avhbench_video_driven": ("avhbench", "video-driven"),
    "avhbench_audio_driven": ("avhbench", "audio-driven"),
}


def reported_scores() -> pd.DataFrame:
    """Accuracies on the four cross-modal groups, with the paper that each is `reported_by`, MAD's own among them."""
    wide = pd.read_csv(shipped_folder("data") / "reported_accuracy.csv")
    theirs = wide.melt(["reported_by", "model", "method"], value_name="accuracy")
    theirs[CELL] = theirs.pop("variable").map(GROUPS).tolist()
    mads = published("accuracy").query("method in @theirs.method").assign(reported_by="MAD")
    mads = mads.merge(pd.DataFrame(GROUPS.values(), columns=CELL))[theirs.columns]
    scores = pd.concat([mads, theirs]).drop_duplicates().assign(source=REPORTED)
    scores["dataset"] = [find_benchmark(name).title for name in scores["benchmark"]]
    return scores[["source", "reported_by", "model", "method", *CELL, "dataset", "accuracy"]].reset_index(drop=True)


def reported_table(scores: pd.DataFrame) -> Table:
    rows = ["source", "model", "reported_by", "method"]
    wide = scores.assign(cell=scores["dataset"] + " " + scores["group"]).pivot_table(
        "accuracy", rows, "cell", sort=False
    )
    wide = wide.sort_index(level="model", sort_remaining=False, ascending=False).rename_axis(columns=None).reset_index()
    caption = "Accuracy in percent, as reported by each paper under its own protocol. None of it is measured here."
    caption += OWN_SETTINGS
    return plain_table(wide.rename(columns={"reported_by": "reported by"}), caption, label_columns=len(rows))


def reruns(scores: pd.DataFrame | None = None) -> pd.DataFrame:
    """The range of plain decoding and of MAD, wherever several papers ran them.

    If `scores` has measured ones of the same model and benchmark, each stands beside its range.
    """
    cell = ["model", "method", "dataset", "group"]
    by_cell = reported_scores().query("method in ['base', 'mad']").groupby(cell, sort=False)
    table = by_cell.agg(papers=("reported_by", ", ".join), lowest=("accuracy", "min"), highest=("accuracy", "max"))
    table = table[by_cell.size() > 1].reset_index().sort_values(cell[:2], ascending=[False, True], kind="stable")
    table.insert(0, "source", REPORTED)
    table["spread"] = table["highest"] - table["lowest"]
    if scores is not None:
        ours = scores[scores["source"] == MEASURED].reindex(columns=[*cell, "accuracy", "low", "high", "n", "gamma"])
        ours = ours.assign(model=[published_name(name) or name for name in ours["model"]])
        if len(both := table.merge(ours.astype(dict.fromkeys(cell, str)).rename(columns={"accuracy": MEASURED}))):
            overlaps = (both["low"] <= both["highest"]) & (both["high"] >= both["lowest"])
            return both.assign(agrees=overlaps.map({True: "yes", False: "no"}))
    return table


def reruns_table(table: pd.DataFrame) -> Table:
    caption = "Accuracy in percent: the lowest and highest that these papers report for the same model and method."
    caption += OWN_SETTINGS
    if MEASURED in table:
        caption += " A measured score agrees if its 95% interval reaches that range."
    return plain_table(table, caption, label_columns=6)
