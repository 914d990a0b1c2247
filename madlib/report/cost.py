"""A stored `madlib bench --json` result as a table."""

import json
from pathlib import Path

import pandas as pd

from madlib.common.errors import InputError
from madlib.common.shipped import shipped_folder
from madlib.fusion import GAMMA
from madlib.report.names import GAMMA_SIGN

ASKING = "asking by "  # how a method's case begins


def read_bench(path: Path | None = None) -> tuple[pd.DataFrame, str]:
    """A row for each side of each measurement, and where it was measured. The default is the result in our docs."""
    path = path or shipped_folder("data") / "bench.json"
    try:
        result = json.loads(path.read_bytes())
        setting = result["setting"]
        model = f"random weights ({setting['random weights']})"
        rows = [
            {
                **{"source": "measured", "model": model, "gamma": GAMMA, "n": setting["median of"]},
                **{key: each[key] for key in ("section", "case", "unit")},
                "side": side,
                "value": value,
            }
            for each in result["measurements"]
            for side, value in {"madlib": each["value"], **each["baselines"]}.items()
        ]
        timing = f"{GAMMA_SIGN} = {GAMMA}; each time is the median of n = {setting['median of']}"
        return pd.DataFrame(rows), f"Measured on {model}, {setting['hardware']}. {timing}."
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is not what `madlib bench --json` prints.") from None


def ratios(costs: pd.DataFrame) -> pd.DataFrame:
    """Each baseline's cost as a multiple of madlib's, for the measurements that have one."""
    wide = costs.pivot_table("value", ["source", "section", "case", "unit"], "side", sort=False)
    multiples = wide.drop(columns="madlib").div(wide["madlib"], axis=0).dropna(how="all")
    table = wide[["madlib"]].join(multiples, how="inner").rename_axis(columns=None).reset_index()
    return table.merge(costs[["model", "gamma", "n"]].head(1), "cross")


def method_costs(costs: pd.DataFrame) -> pd.Series:
    """Each method's time for a first question about a clip, as a multiple of plain decoding's."""
    asked = costs[(costs["side"] == "madlib") & costs["case"].str.startswith(ASKING)]
    if asked.empty:
        raise InputError("This benchmark result has no methods. Make one with `madlib bench methods --json`.")
    times = asked.set_index(asked["case"].str.removeprefix(ASKING).rename("method"))["value"]
    return (times / times["base"]).rename("cost")
