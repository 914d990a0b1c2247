"""What every reader yields, and the forms that a question can take."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from string import ascii_uppercase
from typing import Any
from warnings import catch_warnings

from madlib.benchmarks.parsing import parse_reply
from madlib.benchmarks.words import typed_words, words
from madlib.common.errors import InputError
from madlib.options import (
    LETTER_INSTRUCTION,
    MAX_NEW_TOKENS,
    PHRASE_INSTRUCTION,
    YES_NO_INSTRUCTION,
    spaced_instruction,
)

YES_NO = ("yes", "no")
PHRASE_TOKENS = 16


class Form(StrEnum):
    """What a question is asked for. The first two take one token, and are replayed; the others are generated."""

    YES_NO = "yes-no"
    LETTER = "letter"
    SHORT_ANSWER = "short"
    FREE_TEXT = "free"  # not scored


CLOSED_FORMS = (Form.YES_NO, Form.LETTER)  # whose choices have stored logits
INSTRUCTIONS = {
    Form.YES_NO: YES_NO_INSTRUCTION,
    Form.LETTER: LETTER_INSTRUCTION,
    Form.SHORT_ANSWER: PHRASE_INSTRUCTION,
    Form.FREE_TEXT: "",
}
# MUSIC-AVQA spells it anser.
ANSWER_COLUMN = re.compile("answer|anser|label|truth|correct|gold|solution|expected|^target$", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    id: str
    video: str  # the media file's path, as the benchmark gives it
    group: str
    prompt: str
    label: str | None = None
    audio: str | None = None
    start: float | None = None
    end: float | None = None
    form: Form = Form.FREE_TEXT
    choices: tuple[str, ...] = ()  # every answer that it can have, if those are known
    max_tokens: int = 1
    instruction: str = ""  # what was added to the end of the prompt
    fields: dict[str, Any] = field(default_factory=dict)  # the rest of its row, for breakdowns and export


def yes_no(question: Question) -> Question:
    label = None if question.label is None else parse_reply(question.label, YES_NO)
    if label is None and question.label is not None:
        raise InputError(f"the answer {question.label!r} is neither yes nor no")
    return _in_form(question, Form.YES_NO, label=label, choices=YES_NO)


def multiple_choice(question: Question, options: Sequence[str]) -> Question:
    """Add lettered options to a question. Its label must be a letter, and the options must have none."""
    if not 2 <= len(options) <= len(ascii_uppercase):
        raise InputError(f"a multiple-choice question needs 2 to 26 options, not {len(options)}")
    letters = tuple(ascii_uppercase[: len(options)])
    label = None if question.label is None else parse_reply(question.label, letters)
    if label is None and question.label is not None:
        raise InputError(f"the answer {question.label!r} is not a letter from A to {letters[-1]}")
    lines = "".join(f"\n{letter}. {option}" for letter, option in zip(letters, options, strict=True))
    return _in_form(replace(question, prompt=question.prompt + lines), Form.LETTER, label=label, choices=letters)


def options_in(prompt: str, letters: Sequence[str]) -> tuple[str, ...]:
    """The options that `multiple_choice` wrote into a prompt, which is given without its instruction."""
    rest = prompt
    options = []
    for letter in reversed(letters):
        rest, _, option = rest.rpartition(f"\n{letter}. ")
        options.append(option)
    return tuple(reversed(options))


def short_answer(question: Question) -> Question:
    return _in_form(question, Form.SHORT_ANSWER, max_tokens=PHRASE_TOKENS)


def free_text(question: Question) -> Question:
    return replace(question, max_tokens=MAX_NEW_TOKENS)


def reinstructed(question: Question, instruction: str | Mapping[str, str] | None) -> Question:
    """With the user's instruction in place of ours. A mapping has one for each of some forms."""
    if isinstance(instruction, Mapping):
        instruction = instruction.get(question.form)
    if instruction is None:
        return question
    bare = question.prompt.removesuffix(question.instruction)
    spaced = spaced_instruction(bare, instruction)
    return replace(question, prompt=bare + spaced, instruction=spaced)


def evidence_choices(stored: Mapping[str, Any]) -> tuple[str, ...]:
    """The choices that a rule is told of, for a run's question."""
    return tuple(stored["choices"]) if stored["form"] in CLOSED_FORMS else ()


def evidence_row(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What a rule may know of a run's question: its row, without any column that may hold the answer."""
    row = {name: value for name, value in json.loads(stored["fields"]).items() if not ANSWER_COLUMN.search(name)}
    return row | {name: stored[name] for name in ("id", "group", "prompt")}


def with_vocabulary(questions: list[Question]) -> list[Question]:
    """For a benchmark whose answers come from one list: each label, under its first spelling, becomes a choice."""
    meanings = {label: words(label) for label in dict.fromkeys(question.label or "" for question in questions)}
    spellings = {meaning: label for label, meaning in reversed(meanings.items())}
    choices = tuple(sorted(spellings.values()))
    return [replace(each, choices=choices, label=spellings[meanings[each.label or ""]]) for each in questions]


def split_options(options: str | Sequence[Any]) -> list[str]:
    """Options without their letters, from a list, or from one string: a printed list, lines, bars or letters."""
    if isinstance(options, str):
        options = _split(options.strip())
    texts = [str(option).strip() for option in options]
    marks = [re.match(rf"\(?{letter}[.):]\s*", text) for letter, text in zip(ascii_uppercase, texts, strict=False)]
    return [text[mark.end() :] for text, mark in zip(texts, marks, strict=False) if mark] if all(marks) else texts


def letters_of(text: str, options: Sequence[str]) -> list[str]:
    """The letters of the options that say this most exactly."""
    for spelling in str.strip, typed_words, words:
        wanted = spelling(text)
        found = [letter for letter, each in zip(ascii_uppercase, options, strict=False) if spelling(each) == wanted]
        if wanted and found:
            return found
    return []


def _split(text: str) -> Sequence[Any]:
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), catch_warnings(action="ignore"):
        if isinstance(printed := ast.literal_eval(text), list):
            return printed
    parts = [part for part in re.split(r"\n" if "\n" in text else r"\|", text) if part.strip()]
    if len(parts) == 1 and re.match(r"\(?A[.):]", text):
        for letter in ascii_uppercase[1:]:
            head, *rest = re.split(rf"[\s,;]+(?=\(?{letter}[.):])", parts[-1], maxsplit=1)
            if not rest:
                break
            parts[-1:] = [head, *rest]
    return parts


def _in_form(question: Question, form: Form, **changes: Any) -> Question:
    instruction = "" if question.prompt.endswith(INSTRUCTIONS[form].strip()) else INSTRUCTIONS[form]
    return replace(question, prompt=question.prompt + instruction, instruction=instruction, form=form, **changes)
