"""Whose numbers a figure or a table shows: the model, how it was run, gamma and n."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from madlib.fusion import GAMMA
from madlib.report.names import GAMMA_SIGN
from madlib.report.parameters import DEMO
from madlib.runs.summary import conditions

CAVEAT = "The demo model is no evidence about the paper's models."
PUBLISHED_CREDIT = f"Published rows are the MAD paper's, at {GAMMA_SIGN} = {GAMMA} and with its own n."

Conditions = Sequence[dict[str, Any]]  # `Run.conditions`, for each of one model's runs


def credit(model: str, own: Conditions, others: Mapping[str, Conditions], gamma: str, n: str) -> str:
    sentences = [f"Measured on the model {model}{conditions(own)}."]
    sentences += [f"And on {name}{conditions(theirs)}." for name, theirs in others.items()]
    sentences.append(f"{GAMMA_SIGN} = {gamma}; n = {n}." if n else f"{GAMMA_SIGN} = {gamma}.")
    if DEMO in (model, *others):
        sentences.append(CAVEAT)
    return " ".join(sentences)


def with_origin(numbers: pd.DataFrame, model: str, gamma: float) -> pd.DataFrame:
    """With the columns model, gamma and n. Measured rows that lack the first two get these; all else stays blank."""
    table = numbers.reindex(columns=list(dict.fromkeys([*numbers.columns, "model", "gamma", "n"])))
    is_measured = table.get("source", "measured") == "measured"
    for name, value in {"model": model, "gamma": gamma}.items():
        if (is_lacking := table[name].isna() & is_measured).any():
            table[name] = table[name].astype(object).mask(is_lacking, value)
    return table.assign(n=table["n"].convert_dtypes())  # whole numbers, also beside blanks
