"""Measured scores beside the paper's, as long tables with a `source` column, and as tables and sentences to show."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from madlib.benchmarks import find_benchmark
from madlib.common.errors import InputError
from madlib.common.shipped import shipped_folder
from madlib.common.text import printable
from madlib.fusion import GAMMA
from madlib.methods import MethodLike, as_method, named_methods
from madlib.report.names import WEIGHT_LABELS, method_name
from madlib.report.parameters import BASELINES
from madlib.report.questions import by_question, outcomes
from madlib.report.remarks import say_skipped
from madlib.report.tables import ABSENT, PAPER_MODELS, Table, fixed, plain_table, published_name
from madlib.runs.run import Run, Source

MEASURED, PUBLISHED = "measured", "published"
ROW = ["source", "model", "method"]
CELL = ["benchmark", "group"]  # `benchmark` is a format; `dataset` says whose data
SIGNIFICANCE = 0.05

Runs = Mapping[str, Run]


def published(name: str) -> pd.DataFrame:
    """The paper's accuracy, weights, wordings or cost, at its gamma."""
    return pd.read_csv(shipped_folder("data") / f"published_{name}.csv").assign(source=PUBLISHED, gamma=GAMMA)


def published_scores(benchmarks: Sequence[str], methods: Sequence[str], model: str | None = None) -> pd.DataFrame:
    """The paper's accuracies. `model` is its name for one of its two models, or that model's hub id."""
    titles = {
        name: find_benchmark(name).title for name in ([benchmarks] if isinstance(benchmarks, str) else benchmarks)
    }
    names = list(named_methods(methods))
    table = published("accuracy").drop(columns="table")
    if model is not None:
        if (model := published_name(model) or model) not in PAPER_MODELS.values():
            raise InputError(f"The paper has no results for {model!r}. Its models are {' and '.join(PAPER_MODELS)}.")
        table = table[table["model"] == model]
    table = table[table["benchmark"].isin(titles) & table["method"].isin(names)]
    table = table.assign(dataset=table["benchmark"].map(titles))
    return table.sort_values("method", key=lambda column: column.map(names.index), kind="stable")


def measured_scores(
    model: str, runs: Runs, methods: Sequence[MethodLike] | Mapping[str, Source], gamma: float = GAMMA
) -> pd.DataFrame:
    """Score each method on each run that has it, as one long table. A dict gives them names of your own."""
    scores = [
        labelled(run.score(rule, gamma), model, name, benchmark, run.benchmark.title).assign(gamma=gamma)
        for name, rule in named_methods(methods).items()
        for benchmark, run in runs.items()
        if _can_score(run, name, rule, gamma)
    ]
    empty = pd.DataFrame(columns=[*ROW, *CELL, "dataset", "accuracy", "low", "high", "n", "gamma"])
    return pd.concat(scores, ignore_index=True) if scores else empty


def swept_scores(runs: Runs, methods: Sequence[MethodLike], gammas: Sequence[float]) -> pd.DataFrame:
    """`Run.sweep` of each run, as one long table."""
    sweeps = [
        run.sweep(methods, gammas).assign(benchmark=name, dataset=run.benchmark.title) for name, run in runs.items()
    ]
    return pd.concat(sweeps, ignore_index=True)


def labelled(score: pd.DataFrame, model: str, method: str, benchmark: str, dataset: str | None = None) -> pd.DataFrame:
    about = {"source": MEASURED, "model": model, "method": method, "benchmark": benchmark, "dataset": dataset}
    return pd.DataFrame(about, score.index).join(score).reset_index()[[*ROW, *CELL, "dataset", *score.columns]]


def joined(*scores: pd.DataFrame) -> pd.DataFrame:
    table = pd.concat([part for part in scores if len(part)] or scores, ignore_index=True)
    return with_datasets(table)[[*ROW, *CELL, "dataset", *table.columns.drop([*ROW, *CELL, "dataset"], "ignore")]]


def with_datasets(scores: pd.DataFrame) -> pd.DataFrame:
    """Fill in the `dataset` column: from other rows of the same source, or else with the benchmark's title."""
    keys = scores.reindex(columns=["source", "benchmark", "dataset"]).astype(object).fillna({"source": MEASURED})
    stated = keys.dropna().groupby(["source", "benchmark"])["dataset"].first().to_dict()
    titles = [
        dataset if isinstance(dataset, str) else stated.get((source, name)) or find_benchmark(name).title
        for source, name, dataset in keys.to_numpy()
    ]
    return scores.assign(dataset=titles)


def accuracy_table(scores: pd.DataFrame, caption: str = "") -> Table:
    """A row for each model and method, as in the paper's Table 1. Overall figures carry their interval and n."""
    shown = with_datasets(scores[scores["group"] != "pooled"])
    columns = cell_order(shown)
    rows = []
    for _, of_model in shown.groupby(ROW[:2], sort=False):
        for (source, model, method), of_method in of_model.groupby(ROW, sort=False):
            cells = {(row.benchmark, row.group): _accuracy_cell(row) for row in of_method.itertuples()}
            overall = of_method[of_method["group"] == "overall"]
            counts = [ABSENT, ABSENT]
            if source == MEASURED:
                sizes = overall.set_index("benchmark")["n"].reindex(shown["benchmark"].unique())
                lost = f"{overall['failed'].sum():.0f} / {overall['unparsed'].sum():.0f}"
                counts = [", ".join(fixed(size, 0) for size in sizes), lost]
            rows.append([source, model, method, *(cells.get(column, ABSENT) for column in columns), *counts])
    titles = {name: _column_title(of_benchmark) for name, of_benchmark in shown.groupby("benchmark")}
    header = [("", name) for name in ROW] + [(titles[name], group) for name, group in columns]
    cells = pd.DataFrame(rows, columns=pd.MultiIndex.from_tuples([*header, ("", "n"), ("", "failed / unparsed")]))
    note = "Accuracy in percent, with 95% intervals over clips. Failed and unparsed answers count as wrong."
    return Table(scores, cells, f"{caption} {note}".strip(), len(ROW))


def cell_order(scores: pd.DataFrame) -> list[tuple[str, str]]:
    """The (benchmark, group) columns of a table, in their order of appearance and with "overall" last."""
    cells = list(dict.fromkeys(zip(scores["benchmark"], scores["group"], strict=True)))
    benchmarks = list(dict.fromkeys(scores["benchmark"]))
    return sorted(cells, key=lambda cell: (benchmarks.index(cell[0]), cell[1] == "overall"))


def gains(
    model: str, runs: Runs, methods: Sequence[str] | Mapping[str, Any], baseline: str, gamma: float = GAMMA
) -> pd.DataFrame:
    """Each method's overall gain over the baseline, on the same questions. One may be a Selection for each run."""
    as_method(baseline)
    rows = []
    for (benchmark, run), (name, rule) in product(runs.items(), named_methods(methods).items()):
        has_rule = benchmark in rule if isinstance(rule, Mapping) else _can_score(run, name, rule, gamma)
        if name != baseline and has_rule and _can_score(run, baseline, baseline, gamma):
            judged = rule[benchmark].verdicts if isinstance(rule, Mapping) else run.verdicts(rule, gamma)
            gain = run.scorer.compare(judged, run.verdicts(baseline, gamma)).loc[["overall"]]
            gain = gain.assign(baseline=baseline, gamma=gamma, n=sum(map(len, run.scorer.rows["overall"])))
            rows.append(labelled(gain, model, name, benchmark, run.benchmark.title))
    columns = [*ROW, *CELL, "dataset", "difference", "low", "high", "p", "fixed", "broken", "baseline", "gamma", "n"]
    return pd.concat(rows, ignore_index=True) if rows else pd.DataFrame(columns=columns)


def corrected(table: pd.DataFrame) -> pd.DataFrame:
    """`gains`, with each `p` corrected by Holm's method for the number of rows. The intervals stay as they are."""
    if table.empty:
        return table
    ascending = table["p"].sort_values(kind="stable")
    return table.assign(uncorrected_p=table["p"], p=(ascending * np.arange(len(table), 0, -1)).cummax().clip(upper=1))


def gains_table(table: pd.DataFrame) -> Table:
    cells = [
        {
            "benchmark": row.dataset,
            "method": row.method,
            "against": row.baseline,
            "points gained": _with_interval(row.difference, row.low, row.high, signed=True),
            "p": "< 0.001" if row.p < 0.001 else fixed(row.p, 3),
            "fixed": row.fixed,
            "broken": row.broken,
        }
        for row in table.itertuples()
    ]
    caption = "Paired on the same questions: a 95% bootstrap interval, and a permutation test that swaps whole clips."
    if "uncorrected_p" in table:
        caption += f" Each p is corrected for the {len(table)} tests by Holm's method; the intervals are not."
    return Table(table, pd.DataFrame(cells), caption, label_columns=3)


def verdicts(table: pd.DataFrame) -> str:
    """A sentence for each row of `gains`."""
    sentences = []
    for row in table.itertuples():
        method, baseline = method_name(row.method), method_name(row.baseline)
        if row.p >= SIGNIFICANCE:
            outcome = f"cannot be told from {baseline} ({fixed(row.difference, signed=True)} points, p = {row.p:.2f})"
        else:
            direction = "beats" if row.difference > 0 else "loses to"
            outcome = f"{direction} {baseline} by {fixed(abs(row.difference))} points"
        sentences.append(f"On {row.dataset}, {method} {outcome}.")
    return printable("\n".join(sentences))


def against_paper(scores: pd.DataFrame, paper_model: str | None) -> Table | None:
    """Measured against published scores, cell by cell. None unless these are the paper's experiments."""
    ours = scores[(scores["source"] == MEASURED) & (scores["model"].map(published_name) == paper_model)]
    theirs = published("accuracy").query("model == @paper_model")[["method", *CELL, "accuracy"]]
    if paper_model is None or (both := ours.merge(theirs.rename(columns={"accuracy": PUBLISHED}))).empty:
        return None
    both = both[["model", "method", *CELL, "n", PUBLISHED, "accuracy", "low", "high"]]
    both = both.rename(columns={"accuracy": MEASURED})
    both["difference"] = both[MEASURED] - both[PUBLISHED]
    both["covered"] = both[PUBLISHED].between(both["low"], both["high"]).map({True: "yes", False: "no"})
    count = (both["covered"] == "yes").sum()
    return plain_table(both, f"The 95% interval covers {count} of the {len(both)} published values.", label_columns=4)


def changed_answers(runs: Runs, gamma: float, each: int = 3) -> Table:
    """The first questions that MAD fixed, and the first that it broke, with the weights that it used."""
    questions = by_question(runs, ["base", "mad"], gamma)
    changed = questions.assign(outcome=outcomes(questions, "mad")).query("outcome != 'unchanged'")
    first = changed.groupby(["dataset", "outcome"]).head(each).sort_values(["dataset", "outcome"], ascending=False)
    table = first[["dataset", "outcome", "id", "question", "label", "base", "mad", *WEIGHT_LABELS, "n"]]
    caption = "The first of each kind, in the benchmark's order."
    return plain_table(table, caption, places=2, label_columns=7, hidden=["n"]).with_labels(WEIGHT_LABELS)


def _can_score(run: Run, name: str, method: Source, gamma: float) -> bool:
    """Whether the run has this method. If not, say so, unless it is a baseline that nobody asked to record."""
    if run.has(method, gamma):
        return True
    if run.scored.any() and not (isinstance(method, str) and method in BASELINES):
        cause = (
            "is not recorded for"
            if isinstance(method, str)
            else "was not recorded, and cannot be replayed on the answers of"
        )
        say_skipped(f"{name} {cause} {run.benchmark.title}")
    return False


def _column_title(scores: pd.DataFrame) -> str:
    """A benchmark's heading. It names both datasets if the demo world's rows stand beside the paper's."""
    sources = scores.groupby("dataset", sort=False)["source"].first()
    return ", ".join(f"{dataset} ({source})" if len(sources) > 1 else dataset for dataset, source in sources.items())


def _accuracy_cell(row: "pd.Series") -> str:
    if row.source == MEASURED and row.group == "overall":
        return _with_interval(row.accuracy, row.low, row.high)
    return fixed(row.accuracy)


def _with_interval(value: float, low: float, high: float, signed: bool = False) -> str:
    return f"{fixed(value, signed=signed)}\N{NO-BREAK SPACE}[{fixed(low)},\N{NO-BREAK SPACE}{fixed(high)}]"
