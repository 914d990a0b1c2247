"""Whose numbers a figure or a table shows, and how they were recorded."""

from collections.abc import Mapping, Sequence
from typing import Any

from madlib.report.parameters import DEMO
from madlib.runs.summary import conditions

Conditions = Sequence[dict[str, Any]]  # `Run.conditions`, for each of one model's runs


def credit(model: str, where: str, own: Conditions, others: Mapping[str, Conditions]) -> str:
    sentences = [f"Measured on the model {model}{where}{conditions(own)}."]
    sentences += [f"And on {name}{conditions(theirs)}." for name, theirs in others.items()]
    if model == DEMO and not others:
        sentences.append("It is no evidence about the paper's models.")
    elif DEMO in (model, *others):
        sentences.append("The demo model is no evidence about the paper's models.")
    return " ".join(sentences)
