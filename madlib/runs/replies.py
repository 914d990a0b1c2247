"""What one method said to each question, and what the judge makes of it."""

import logging
from collections.abc import Collection, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from madlib.benchmarks.parsing import FAILED, UNPARSED, Rubric, judge, parse_reply
from madlib.benchmarks.question import Form, options_in
from madlib.errors import InputError, check_unicode

ERROR_MARK = "ERROR:"  # how the paper's code begins the reply to a question that failed
NO_REPLY = "No reply was given."

logger = logging.getLogger("madlib")


class Replies(NamedTuple):
    """One of each for every question. A failure has an error and no text."""

    texts: np.ndarray
    errors: np.ndarray
    tokens: np.ndarray  # the first of each text, or -1
    letters: np.ndarray  # where a question is scored as a forced choice; otherwise None

    @classmethod
    def blank(cls, errors: np.ndarray) -> "Replies":
        count = len(errors)
        return cls(np.full(count, None), errors.copy(), np.full(count, -1), np.full(count, None))

    @property
    def judged(self) -> np.ndarray:
        """What the judge is given of each."""
        return np.where(self.letters.astype(bool), self.letters, self.texts)


class Verdicts(NamedTuple):
    answers: np.ndarray  # None where there is no reply, or it gives no answer
    correct: np.ndarray
    failed: np.ndarray
    unparsed: np.ndarray

    @property
    def predictions(self) -> np.ndarray:
        return np.where(self.failed, FAILED, np.where(self.unparsed, UNPARSED, self.answers))


class Judge:
    """For a table of questions with the columns form, prompt, choices and label."""

    def __init__(self, questions: pd.DataFrame) -> None:
        self.labels = questions["label"].to_numpy(object)
        self._is_judged = (questions["form"] != Form.FREE_TEXT).to_numpy()
        self.is_letter = (questions["form"] == Form.LETTER).to_numpy()
        columns = self.labels, questions["choices"].tolist(), questions["prompt"].tolist(), self.is_letter
        self.rubrics = [
            Rubric(label if isinstance(label, str) else None, choices, options_in(prompt, choices) if is_letter else ())
            for label, choices, prompt, is_letter in zip(*columns, strict=True)
        ]

    def __call__(self, texts: Sequence[str | None]) -> Verdicts:
        """A text of None is a failure."""
        rows = zip(texts, self.rubrics, self._is_judged.tolist(), strict=True)
        answers = np.array([judge(text, rubric) if text and judged else None for text, rubric, judged in rows], object)
        failed, answered = np.array([text is None for text in texts]), answers.astype(bool)
        return Verdicts(answers, answered & (answers == self.labels), failed, self._is_judged & ~failed & ~answered)

    def no_letter(self, texts: Sequence[str | None]) -> np.ndarray:
        """Which letter questions got a reply that is none of their letters."""
        found = np.zeros(len(texts), bool)
        for row in np.flatnonzero(self.is_letter).tolist():
            found[row] = (text := texts[row]) is not None and parse_reply(text, self.rubrics[row].choices) is None
        return found


def is_scored(questions: pd.DataFrame) -> np.ndarray:
    return (questions["label"].notna() & (questions["form"] != Form.FREE_TEXT)).to_numpy(bool)


def given_replies(series: pd.Series, ids: Sequence[str], scored: np.ndarray, known_ids: Collection[str]) -> Replies:
    """Replies that were made elsewhere, in the order of `ids`. Those to other `known_ids` are passed over."""
    index = series.index.map(str)
    if unknown := [each for each in index if each not in known_ids]:
        raise InputError(
            f"No question has the id {unknown[0]!r} ({len(unknown):,} of the replies have such an id). "
            f"Index them by id, such as {ids[0]!r}; read the ids with dtype=str to keep leading zeros."
        )
    if index.has_duplicates:
        raise InputError(f"The question {index[index.duplicated()][0]!r} has several replies.")
    by_id, replies = dict(zip(index, series.tolist(), strict=True)), Replies.blank(np.full(len(ids), None))
    for row, each in enumerate(ids):
        reply = by_id.get(each)
        if pd.isna(reply) is True:
            reply = None
        elif isinstance(reply, Real) and not isinstance(reply, bool):  # pandas reads a column of counts as numbers
            reply = str(reply)
        replies.texts[row], replies.errors[row] = text_and_error(reply, f"The reply to {each!r}")
    if missing := (scored & (replies.errors == NO_REPLY)).sum():
        logger.warning(
            "%s of the %s questions with an answer have no reply, and count as failed.", missing, scored.sum()
        )
    return replies


def text_and_error(reply: object, subject: str) -> tuple[str | None, str | None]:
    if reply is None:
        return None, NO_REPLY
    if not isinstance(reply, str):
        raise InputError(f"{subject} must be text, not {reply!r}.")
    check_unicode(reply, subject)
    if reply.lstrip().startswith(ERROR_MARK):
        return None, reply.lstrip().removeprefix(ERROR_MARK).strip()
    return reply, None
