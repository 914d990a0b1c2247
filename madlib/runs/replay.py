"""What a method says to each question of a run: worked out from the stored logits, or looked up where it generated."""

import shlex
from string import ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd

from madlib.benchmarks.files import Row
from madlib.benchmarks.question import Form
from madlib.common.errors import InputError
from madlib.fusion import Coefficients
from madlib.runs.logits import LACKS, NOT_RECORDED, StoredLogits
from madlib.runs.methods import RunMethod
from madlib.runs.plan import answer_key
from madlib.runs.replies import Replies
from madlib.runs.store import Store

LETTERS = np.array(list(ascii_uppercase), object)
BARRED = np.float64(-1e30)  # finite, because -inf stands for a choice that a question does not offer


class NotGenerated(InputError):
    """These answers cannot be replayed, and were not generated when the run was recorded."""


class Replay:
    """`wanted`, below, is a mask of the questions whose answers are needed."""

    def __init__(self, store: Store, settings: dict[str, Any], questions: pd.DataFrame) -> None:
        self._folder = store.folder
        self._settings = settings
        self.logits = StoredLogits(store.records("logits"), questions, settings["missing_modality"])
        self.answers = {answer_key(answer): answer for answer in store.records("answers").to_pylist()}
        self.forced = (questions["form"] == Form.LETTER).to_numpy() & settings["forced_choice"]
        self._max_tokens = questions["max_tokens"].to_numpy()

    def replies(self, method: RunMethod, query: int, wanted: np.ndarray) -> Replies:
        logits = self.logits
        replies = Replies.blank(logits.errors)
        if (coefficients := self._coefficients(method, query, wanted)) is not None:
            winners = logits.hull.winners(coefficients)
            replies.tokens[logits.recorded] = logits.tokens[winners]
            replies.texts[logits.recorded] = logits.texts(winners)
            if len(logits.with_choices) and self.forced.any():
                choices = logits.choices.winners(coefficients[logits.with_choices]) - logits.choices.starts
                replies.letters[logits.recorded[logits.with_choices]] = LETTERS[choices]
                replies.letters[~self.forced] = None
        for row, answer in self.generated(method, query, wanted).items():
            replies.tokens[row] = answer["tokens"][0] if answer.get("tokens") else -1
            replies.texts[row] = answer.get("text")
            replies.errors[row] = answer["error"]
            replies.letters[row] = None
            if self.forced[row] and not answer["error"] and np.isfinite(answer["choice_logits"]).any():
                replies.letters[row] = LETTERS[np.argmax(answer["choice_logits"])]
        return replies

    def choice_logits(self, method: RunMethod, query: int, wanted: np.ndarray) -> dict[int, np.ndarray]:
        """The fused logit of each choice, by row, for the wanted questions that did not fail."""
        logits = self.logits
        found: dict[int, Any] = {}
        if (coefficients := self._coefficients(method, query, wanted)) is not None:
            fused = np.split(logits.choices.fused(coefficients[logits.with_choices]), logits.choices.starts[1:])
            stored = dict(zip(logits.recorded[logits.with_choices].tolist(), fused, strict=False))
            found = {row: stored.get(row) for row in logits.recorded[wanted[logits.recorded]].tolist()}
        for row, answer in self.generated(method, query, wanted).items():
            found[row] = [] if answer["error"] else answer["choice_logits"]
        if any(values is None for values in found.values()):
            raise InputError(LACKS.format("logits for their choices"))
        # A method may have barred a choice. If it barred them all, the question has no probabilities.
        return {row: np.maximum(values, BARRED) for row, values in found.items() if np.isfinite(values).any()}

    def generated(self, method: RunMethod, query: int, wanted: np.ndarray) -> dict[int, Row]:
        """The stored answers, by row, of the wanted questions that cannot be replayed."""
        rows = np.flatnonzero(method.generates(self._max_tokens) & wanted).tolist()
        if not rows:
            return {}
        if query and method.method.uses_weights:
            raise NotGenerated(
                "These answers were generated token by token, so another query cannot be replayed on them. "
                "Use model.ask, or run.one_token() for the other questions."
            )
        if method.gated and not (rows := np.array(rows)[~self.logits.shut(method)[rows]].tolist()):
            return {}
        keys = self.logits.answer_keys(method, self.answers)
        errors = self.logits.errors
        if method.is_built_in:  # its unfinished questions count as failed
            is_recorded = [method.name, method.gamma] in self._settings["generated"]
        else:  # it may have been edited since
            is_recorded = all(keys[row] in self.answers or errors[row] for row in rows)
        if not is_recorded:
            raise NotGenerated(self._why_not_generated(method))
        return {row: self.answers.get(keys[row]) or {"error": errors[row] or NOT_RECORDED} for row in rows}

    def checked(self, query: int) -> int:
        if query not in range(count := len(self._settings["queries"])):
            recorded = f"This run has {count} wording{'s' if count > 1 else ''} of the modality query, numbered from 0"
            raise InputError(f"{recorded}, so no query {query!r}. {self._remedy('--queries 5')}")
        return query

    def _coefficients(self, method: RunMethod, query: int, wanted: np.ndarray) -> np.ndarray | None:
        """None if there is nothing to replay."""
        self.checked(query)
        if not len(self.logits.recorded) or not (wanted & (self._max_tokens == 1)).any():
            return None
        if method.gated:  # generated answers then replace those where its gate opened
            return np.tile(Coefficients(av=1.0), (len(self.logits.recorded), 1))
        return self.logits.coefficients(method.replayed, query) if method.replayed else None

    def _why_not_generated(self, method: RunMethod) -> str:
        if method.replayed:
            cause = "Answers of several tokens cannot be replayed"
        elif self._settings["sampling"] or self._settings["plausibility"]:
            cause = "With a cutoff, sampling or a penalty, answers cannot be replayed"
        else:
            cause = f"The answers of {method.name} cannot be replayed"
        if method.is_built_in:
            gamma = "" if method.gamma is None else f" --gammas {method.gamma:g}"
            return f"{cause}, and these were not recorded. {self._remedy(f'--methods {method.name}{gamma}')}"
        at_gamma = "" if method.gamma is None else f" and at gamma {method.gamma:g}"
        other_way = ", or use run.one_token() for the other questions" if method.replayed else ""
        return (
            f"{cause}, and those of your own {method.name}, as it is now{at_gamma}, were not recorded. "
            f"Give it in `methods` and `gammas` to the madlib.record call that made {self._folder}{other_way}."
        )

    def _remedy(self, options: str) -> str:
        folder = shlex.quote(str(self._folder))
        return f"Add {options} to the `madlib record` command that made {folder}, and run it again."
