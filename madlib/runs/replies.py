"""What one method said to each question, and what the judge makes of it."""

import logging
from collections.abc import Collection, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from madlib.benchmarks.parsing import FAILED, UNPARSED, Rubric, judge, parse_reply
from madlib.benchmarks.question import Form, options_in
from madlib.common.errors import InputError, check_unicode

ERROR_MARK = "ERROR:"  # how the paper's code begins the reply to a question that failed
NO_REPLY = "No reply was given."

logger = logging.getLogger("madlib")


class Replies(NamedTuple):
    """One method's reply to every question. A failure has an error and no text."""

    texts: np.ndarray
    errors: np.ndarray
    tokens: np.ndarray  # the first of each text, or -1
    letters: np.ndarray  # where a question is scored as a forced choice; otherwise None

    @classmethod
    def blank(cls, errors: np.ndarray) -> "Replies":
        count = len(errors)
        return cls(np.full(count, None), errors.copy(), np.full(count, -1), np.full(count, None))


class Verdicts(NamedTuple):
    answers: np.ndarray  # None where there is no reply, or it gives no answer
    correct: np.ndarray
    failed: np.ndarray
    unparsed: np.ndarray
    no_letter: np.ndarray  # a letter question whose text is none of its letters

    @property
    def predictions(self) -> np.ndarray:
        return np.where(self.failed, FAILED, np.where(self.unparsed, UNPARSED, self.answers))

    def take(self, mask: np.ndarray) -> "Verdicts":
        return Verdicts(*(values[mask] for values in self))


class Judge:
    """Judges replies to a table of questions with the columns form, prompt, instruction, choices and label."""

    def __init__(self, questions: pd.DataFrame) -> None:
        self._labels = questions["label"].to_numpy(object)
        self._is_judged = (questions["form"] != Form.FREE_TEXT).to_numpy()
        self._letter_rows = np.flatnonzero(questions["form"] == Form.LETTER).tolist()
        self.rubrics = []
        for row in questions[["form", "prompt", "instruction", "choices", "label"]].to_numpy(object).tolist():
            form, prompt, instruction, choices, label = row
            options = options_in(prompt.removesuffix(instruction), choices) if form == Form.LETTER else ()
            self.rubrics.append(Rubric(label if isinstance(label, str) else None, choices, options))

    def __call__(self, replies: Replies) -> Verdicts:
        texts = np.where(replies.letters.astype(bool), replies.letters, replies.texts)
        rows = zip(texts.tolist(), self.rubrics, self._is_judged.tolist(), strict=True)
        answers = np.array([judge(text, rubric) if text and judged else None for text, rubric, judged in rows], object)
        answered = answers.astype(bool)
        failed = pd.isna(texts)
        no_letter = np.zeros_like(failed)
        for row in self._letter_rows:
            no_letter[row] = not failed[row] and parse_reply(replies.texts[row], self.rubrics[row].choices) is None
        correct = answered & (answers == self._labels)
        return Verdicts(answers, correct, failed, self._is_judged & ~failed & ~answered, no_letter)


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
    by_id = dict(zip(index, series.tolist(), strict=True))
    replies = Replies.blank(np.full(len(ids), None))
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
