"""Measured scores beside the paper's, as long tables with a `source` column, and as tables and sentences to show."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import pandas as pd

from madlib.benchmarks import BENCHMARKS
from madlib.fusion import GAMMA, Rule
from madlib.report.tables import ABSENT, Table, fixed, plain_table, published_name
from madlib.runs.run import Run
from madlib.shipped import shipped_folder

MEASURED, PUBLISHED = "measured", "published"
ROW, CELL = ["source", "model", "method"], ["benchmark", "group"]
SIGNIFICANCE = 0.05

Runs = Mapping[str, Run]


def published(name: str) -> pd.DataFrame:
    """The paper's accuracy, weights, wordings or cost."""
    return pd.read_csv(shipped_folder("data") / f"published_{name}.csv").assign(source=PUBLISHED)


def published_scores(benchmarks: Sequence[str], methods: Sequence[str], model: str | None = None) -> pd.DataFrame:
    table = published("accuracy").drop(columns="table")
    table = table[table["benchmark"].isin(benchmarks) & table["method"].isin(methods)]
    table = table if model is None else table[table["model"] == model]
    return table.sort_values("method", key=lambda column: column.map(list(methods).index), kind="stable")


def measured_scores(
    model: str, runs: Runs, methods: Sequence[str] | Mapping[str, Rule | str], gamma: float = GAMMA
) -> pd.DataFrame:
    """Of those methods that each run can give. A mapping names rules of your own."""
    rules = methods if isinstance(methods, Mapping) else {name: name for name in methods}
    scores = [
        labelled(run.score(rule, gamma), model, name, benchmark)
        for name, rule in rules.items()
        for benchmark, run in runs.items()
        if run.has(rule, gamma)
    ]
    return pd.concat(scores, ignore_index=True) if scores else pd.DataFrame(columns=[*ROW, *CELL, "accuracy"])


def labelled(score: pd.DataFrame, model: str, method: str, benchmark: str) -> pd.DataFrame:
    about = pd.DataFrame({"source": MEASURED, "model": model, "method": method, "benchmark": benchmark}, score.index)
    return about.join(score).reset_index()[[*ROW, *CELL, *score.columns]]


def joined(*scores: pd.DataFrame) -> pd.DataFrame:
    table = pd.concat([part for part in scores if len(part)] or scores, ignore_index=True)
    return table[[*ROW, *CELL, *table.columns.drop([*ROW, *CELL])]]


def accuracy_table(scores: pd.DataFrame, caption: str = "") -> Table:
    """A row for each model and method, as in the paper's Table 1. Overall figures carry their interval."""
    shown = scores[scores["group"] != "pooled"]
    columns, rows = cell_order(shown), []
    for _, of_model in shown.groupby(ROW[:2], sort=False):
        for (source, model, method), of_method in of_model.groupby(ROW, sort=False):
            cells = {(row.benchmark, row.group): _accuracy_cell(row) for row in of_method.itertuples()}
            overall = of_method[of_method["group"] == "overall"]
            lost = f"{overall['failed'].sum():.0f} / {overall['unparsed'].sum():.0f}" if source == MEASURED else ABSENT
            rows.append([source, model, method, *(cells.get(column, ABSENT) for column in columns), lost])
    header = [("", name) for name in ROW] + [(BENCHMARKS[name].title, group) for name, group in columns]
    cells = pd.DataFrame(rows, columns=pd.MultiIndex.from_tuples([*header, ("", "failed / unparsed")]))
    note = "Accuracy in percent, with 95% intervals over clips. Failed and unparsed answers count as wrong."
    paper = " Published rows are from the MAD paper." * bool((scores["source"] == PUBLISHED).any())
    return Table(scores, cells, f"{caption} {note}{paper}".strip(), len(ROW))


def cell_order(scores: pd.DataFrame) -> list[tuple[str, str]]:
    """Benchmarks as they come, each with "overall" last."""
    cells = list(dict.fromkeys(zip(scores["benchmark"], scores["group"], strict=True)))
    benchmarks = list(dict.fromkeys(scores["benchmark"]))
    return sorted(cells, key=lambda cell: (benchmarks.index(cell[0]), cell[1] == "overall"))


def gains(
    model: str, runs: Runs, methods: Sequence[str] | Mapping[str, Any], baseline: str, gamma: float = GAMMA
) -> pd.DataFrame:
    """Each method's overall gain over the baseline, on the same questions. One may be a Selection for each run."""
    rows, rules = [], methods if isinstance(methods, Mapping) else {name: name for name in methods}
    for (benchmark, run), (name, rule) in product(runs.items(), rules.items()):
        has_rule = benchmark in rule if isinstance(rule, Mapping) else run.has(rule, gamma)
        if name != baseline and has_rule and run.has(baseline, gamma):
            texts = rule[benchmark].texts if isinstance(rule, Mapping) else run.scored_texts(rule, gamma)
            gain = run.scorer.compare(texts, run.scored_texts(baseline, gamma)).loc[["overall"]]
            rows.append(labelled(gain, model, name, benchmark).assign(baseline=baseline))
    return pd.concat(rows, ignore_index=True) if rows else pd.DataFrame()


def gains_table(table: pd.DataFrame) -> Table:
    cells = [
        {
            "benchmark": BENCHMARKS[row.benchmark].title,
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
    return Table(table, pd.DataFrame(cells), caption, label_columns=3)


def verdicts(table: pd.DataFrame) -> str:
    """A sentence for each row of `gains`. The tests are not corrected for their number."""
    sentences = []
    for row in table.itertuples():
        size = f"by {fixed(abs(row.difference))} points"
        if row.p >= SIGNIFICANCE:
            outcome = (
                f"cannot be told from {row.baseline} ({fixed(row.difference, signed=True)} points, p = {row.p:.2f})"
            )
        else:
            outcome = f"{'beats' if row.difference > 0 else 'loses to'} {row.baseline} {size}"
        sentences.append(f"On {BENCHMARKS[row.benchmark].title}, {row.method} {outcome}.")
    return "\n".join(sentences)


def against_paper(scores: pd.DataFrame, paper_model: str | None) -> Table | None:
    """Cell by cell, for a model and experiments of the paper's. Otherwise there is nothing to compare."""
    ours = scores[(scores["source"] == MEASURED) & (scores["model"].map(published_name) == paper_model)]
    theirs = published("accuracy").query("model == @paper_model")[["method", *CELL, "accuracy"]]
    if paper_model is None or (both := ours.merge(theirs.rename(columns={"accuracy": PUBLISHED}))).empty:
        return None
    both = both[["model", "method", *CELL, PUBLISHED, "accuracy", "low", "high"]].rename(columns={"accuracy": MEASURED})
    both["difference"] = both[MEASURED] - both[PUBLISHED]
    both["covered"] = both[PUBLISHED].between(both["low"], both["high"]).map({True: "yes", False: "no"})
    count = (both["covered"] == "yes").sum()
    return plain_table(both, f"The 95% interval covers {count} of the {len(both)} published values.", label_columns=4)


def changed_answers(runs: Runs, gamma: float, each: int = 3) -> Table:
    """The first questions that MAD fixed, and the first that it broke, with the weights that it used."""
    parts = []
    for run in runs.values():
        base, mad = (run.predict(method, gamma, scored_only=True) for method in ("base", "mad"))
        table = (
            mad[["id", "prompt", "label"]]
            .assign(base=base["text"], mad=mad["text"])
            .join(run.weights()[["av", "v", "a"]])
        )
        table["prompt"] = table["prompt"].str.replace(r"\s+Answer (only|with) .*", "", regex=True)
        for outcome, rows in (
            ("fixed", mad["correct"] & ~base["correct"]),
            ("broken", base["correct"] & ~mad["correct"]),
        ):
            parts.append(table[rows].head(each).assign(benchmark=run.benchmark.title, outcome=outcome))
    columns = ["benchmark", "outcome", "id", "prompt", "label", "base", "mad", "av", "v", "a"]
    table = (
        pd.concat(parts or [pd.DataFrame()])
        .reindex(columns=columns)
        .rename(columns={branch: f"w_{branch}" for branch in columns[-3:]})
    )
    return plain_table(table, "The first of each kind, in the benchmark's order.", places=2, label_columns=7)


def _accuracy_cell(row: "pd.Series") -> str:
    if row.source == MEASURED and row.group == "overall":
        return _with_interval(row.accuracy, row.low, row.high)
    return fixed(row.accuracy)


def _with_interval(value: float, low: float, high: float, signed: bool = False) -> str:
    return f"{fixed(value, signed=signed)}\N{NO-BREAK SPACE}[{fixed(low)},\N{NO-BREAK SPACE}{fixed(high)}]"
