"""The one judge of replies. It reads how a reply begins: anything looser credits accidents, as the no in "Piano"."""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from madlib.benchmarks.words import Words, clauses, stems, words

UNPARSED, FAILED = "unparsed", "failed"
LONGEST_READ = 2000  # characters of a reply, or twice its longest choice's

# These match words as `clauses` gives them, without articles. "There is no sound" may mean yes.
_LEAD_IN = re.compile(
    r"((correct|right|best|final|my) )?(answer|option|choice)( is)?( option| choice)?( |$)"
    r"|((it|that|this|there|they) (is|are|was|were)|(it|that|there)'s|they're|i (can )?(see|hear)) (?!no\b)"
)
_PREPOSITION = re.compile(r"(on|in|at|to|from) (?!no\b)")
_NUMBER = re.compile(r"-?\d.*|half|thirds?|quarters?|dozen|billion")


class Rubric(NamedTuple):
    """All that judging a reply needs of its question."""

    label: str | None
    choices: tuple[str, ...] = ()  # with none, any phrase is an answer
    options: tuple[str, ...] = ()  # what the choices stand for, if they are letters


@lru_cache(maxsize=2**16)
def judge(text: str, rubric: Rubric) -> str | None:
    """The answer that a reply gives: a choice, the label, or its own text. None if it gives none, or several."""
    if rubric.choices:
        return parse_reply(text, rubric.choices, rubric.options)
    choices = (rubric.label,) if rubric.label else ()
    choice, is_hedged = _read(text, choices, ())
    if choice:
        return None if is_hedged else choice
    [first, *_] = clauses(text[:LONGEST_READ]) or [()]
    return text.strip() if first and not {"or", "and"} & set(first) else None


def parse_reply(text: str, choices: tuple[str, ...], options: tuple[str, ...] = ()) -> str | None:
    """The choice that the reply begins with, the longest if there are several, unless it goes on to offer another."""
    choice, is_hedged = _read(text, choices, options)
    return None if is_hedged else choice


@lru_cache(maxsize=2**16)
def _read(text: str, choices: tuple[str, ...], options: tuple[str, ...]) -> tuple[str | None, bool]:
    """The choice that the reply begins with, and whether it hedges."""
    if text in choices:
        return text, False
    meanings, loosely = _meanings(choices, options)
    said = _said(text[: max([LONGEST_READ, *(2 * len(each) for each in choices + options)])])
    # Either side may lack its preposition: "left" answers "on the left", but "in the box" not "on the box".
    for reply, known in (said, loosely), (_without(_PREPOSITION, said), meanings):
        flat = stems(reply)
        for spelling in sorted((each for each in known if flat[: len(each)] == each), key=len, reverse=True):
            rest, following = _after(reply, len(spelling))
            if not _is_letter(spelling) or not rest or rest[0] in ("is", "because", "or", "and"):  # not "C sharp"
                return known[spelling], _hedges(spelling, rest, following, known)
    return None, False


@lru_cache(maxsize=2**12)
def _meanings(choices: tuple[str, ...], options: tuple[str, ...]) -> tuple[dict[Words, str], dict[Words, str]]:
    """Each way to say a choice, and those with the ways that leave out its preposition.

    An option is said by its letter, by its letter and text, or by its text.
    """
    texts = [stems(_said(option)) for option in options]
    meanings = _unambiguous(list(zip(texts, choices, strict=False)))
    meanings |= {words(f"{letter}. {option}"): letter for letter, option in zip(choices, options, strict=False)}
    meanings |= {stems(_said(choice)): choice for choice in choices}
    meanings.pop((), None)
    shortened = [(_without(_PREPOSITION, [spelling])[0], choice) for spelling, choice in meanings.items()]
    return meanings, _unambiguous(shortened) | meanings


def _unambiguous(meanings: list[tuple[Words, str]]) -> dict[Words, str]:
    uses = Counter(spelling for spelling, _ in meanings)
    return {spelling: choice for spelling, choice in meanings if uses[spelling] == 1}


def _hedges(answer: Words, rest: Words, following: Words, meanings: dict[Words, str]) -> bool:
    """Whether the rest of the answer's clause, or else the following one, offers a second answer."""
    other = rest or following
    if "or" in rest[:2] or other[:1] == ("or",) or rest[:1] == ("and",):
        return True
    while other[:1] in (("and",), ("to",), ("maybe",), ("perhaps",), ("possibly",)):
        other = other[1:]
    if _NUMBER.fullmatch(answer[-1]):  # "two to three dogs" hedges, and "two: one dog and one cat" does not
        return bool(other and _NUMBER.fullmatch(other[0]) and other[0] != answer[-1] and (rest or len(other) == 1))
    is_another = meanings.get(stems([other])) not in (None, meanings[answer])
    # "The left one" and "Yes, piano" go on with another kind of answer.
    return is_another and not _NUMBER.fullmatch(other[0]) and _is_yes_or_no(other) == _is_yes_or_no(answer)


def _said(text: str) -> list[Words]:
    """Its clauses, less an opening such as "The right answer is", unless that is all there is."""
    return _without(_LEAD_IN, every := clauses(text)) or every


def _after(reply: list[Words], count: int) -> tuple[Words, Words]:
    """What is left of the clause in which the first `count` words end, and the following clause."""
    while count > len(reply[0]):
        count = count - len(reply[0])
        reply = reply[1:]
    return reply[0][count:], reply[1] if len(reply) > 1 else ()


def _without(opening: re.Pattern[str], reply: list[Words]) -> list[Words]:
    while reply and (found := opening.match(text := " ".join(reply[0]))):
        rest = tuple(text[found.end() :].split())
        reply = [rest, *reply[1:]] if rest else reply[1:]
    return reply


def _is_letter(spelling: Words) -> bool:
    return len(spelling) == 1 and re.fullmatch("[a-z]", spelling[0]) is not None


def _is_yes_or_no(spelling: Words) -> bool:
    return spelling in (("yes",), ("no",))
