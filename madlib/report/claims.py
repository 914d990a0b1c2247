"""Whether a claim of the paper held here."""

import pandas as pd

from madlib.common.text import printable
from madlib.report.results import SIGNIFICANCE


def beats(gains: pd.DataFrame) -> pd.Series:
    """For each dataset of `results.gains`: whether every method there is significantly ahead of the baseline."""
    return _is_ahead(gains).groupby(gains["dataset"], sort=False).all()


def loses(gains: pd.DataFrame) -> pd.Series:
    """Likewise, whether every method is significantly behind."""
    return beats(gains.assign(difference=-gains["difference"]))


def none_beats(gains: pd.DataFrame) -> pd.Series:
    """Likewise, whether no method is significantly ahead."""
    return ~_is_ahead(gains).groupby(gains["dataset"], sort=False).any()


def conclude(claim: str, held: pd.Series) -> None:
    """Print the claim, with the datasets on which it held and those on which it did not."""
    sentences = [f"Claim: {claim}."]
    if held.any():
        sentences.append(f"It held on {' and '.join(held.index[held])}.")
    if not held.all():
        sentences.append(f"It was not borne out on {' or '.join(held.index[~held])}.")
    if held.empty:
        sentences.append("There was nothing to test it on.")
    print(printable(" ".join(sentences)))


def _is_ahead(gains: pd.DataFrame) -> pd.Series:
    return (gains["difference"] > 0) & (gains["p"] < SIGNIFICANCE)
