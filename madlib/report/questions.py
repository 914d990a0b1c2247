"""Runs as one DataFrame with a row for each question, to query with pandas."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from madlib.fusion import GAMMA
from madlib.methods import MethodLike, named_methods
from madlib.runs.run import Run

COLUMNS = ["benchmark", "dataset", "n", "id", "group", "question", "label", "w_av", "w_v", "w_a", "entropy"]


def by_question(
    runs: Mapping[str, Run], methods: Sequence[MethodLike] | Mapping[str, MethodLike], gamma: float = GAMMA
) -> pd.DataFrame:
    """Each scored question with its `label`, its weights and a column of predictions for each method.

    A prediction is right if it equals the label, and is missing where a run lacks the method. `entropy` is that of
    plain decoding's first token, in nats.
    """
    named = named_methods(methods)
    parts = []
    for benchmark, run in runs.items():
        questions = run.questions[run.scored]
        predictions = {
            name: run.predict(method, gamma, scored_only=True)["prediction"]
            for name, method in named.items()
            if run.has(method, gamma)
        }
        asked = list(map(str.removesuffix, questions["prompt"], questions["instruction"]))
        part = questions[["id", "group", "label"]].join(run.weights()[["av", "v", "a"]].add_prefix("w_"))
        part = part.assign(benchmark=benchmark, dataset=run.benchmark.title, n=len(part), question=asked)
        if run.has_evidence:
            evidence = part.dropna(subset="w_av")["id"].map(run.evidence)
            part["entropy"] = evidence.map(lambda each: each.entropy["av"])
        parts.append(pd.concat([part, pd.DataFrame(predictions, part.index)], axis="columns"))
    return pd.concat(parts or [pd.DataFrame()], ignore_index=True).reindex(columns=[*COLUMNS, *named])


def outcomes(questions: pd.DataFrame, method: str, baseline: str = "base") -> pd.Series:
    """For each row of `by_question`: whether the method "fixed" the baseline's answer, or it is "broken"."""
    is_right, was_right = (questions[name] == questions["label"] for name in (method, baseline))
    has_both = questions[[method, baseline]].notna().all(axis="columns")
    kinds = np.select(
        [has_both & is_right & ~was_right, has_both & was_right & ~is_right], ["fixed", "broken"], "unchanged"
    )
    return pd.Series(kinds, questions.index, name="outcome")
