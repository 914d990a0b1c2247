"""The options of a multiple-choice row in a user's table, and which of them its answer names."""

import re
from collections.abc import Iterable
from string import ascii_uppercase

from madlib.benchmarks.files import Row
from madlib.benchmarks.question import letters_of, split_options
from madlib.benchmarks.sheets import cell, plain
from madlib.benchmarks.words import typed_words
from madlib.common.errors import InputError

_NUMBERED = re.compile(r"(?:option|choice|candidate|opt?|a)(\d{1,3})(?:text)?")
_LETTERED = re.compile(r"(option|choice|candidate|answer|opt?)?([a-z])(?:text)?")


class OptionColumns:
    """The columns that hold one option each, such as A, option_b or Choice 3. `names` are in the options' order."""

    def __init__(self, names: Iterable[str]) -> None:
        numbered, lettered, bare = (list[tuple[int, str]]() for _ in range(3))
        for name in names:
            if found := _NUMBERED.fullmatch(plain(name)):
                numbered.append((int(found[1]), name))
            elif found := _LETTERED.fullmatch(plain(name)):
                is_clear = found[1] and not (name.isalpha() and name.lower().endswith("s"))  # "answers" is no option S
                (lettered if is_clear else bare).append((ord(found[2]) - ord("a"), name))
        for place, name in sorted(bare):  # a column N or X is an option only where the letters lead up to it
            if place == 0 or any(0 <= place - earlier <= 2 for earlier, _ in lettered):
                lettered.append((place, name))
        if numbered and lettered:
            raise InputError(f"the columns {numbered[0][1]!r} and {lettered[0][1]!r} could each hold an option")
        ordered = sorted(numbered or lettered)
        self.names = [name for _, name in ordered]
        self._first_number = min(ordered[0][0], 1) if numbered else None
        for expected, (place, name) in enumerate(ordered, self._first_number or 0):
            if place != expected:
                fault = "leaves a gap in" if place > expected else "repeats one of"
                raise InputError(f"the column {name!r} {fault} the options")

    def options(self, row: Row) -> list[str]:
        """A row's options, from these columns or from one cell named options."""
        texts = [cell(row, name) for name in self.names]
        if "options" in row:
            if any(texts):
                raise InputError("it has options both in one cell and in columns of their own")
            is_list = isinstance(listed := row["options"], list)
            if is_list and not all(isinstance(option, str | int | float) for option in listed):
                raise InputError("each of its options must be one piece of text")
            return split_options(listed if is_list else cell(row, "options"))
        count = sum(map(bool, texts))
        if not all(texts[:count]):
            raise InputError(f"its {self.names[texts.index('')]!r} is empty, which leaves a gap in the options")
        return texts[:count]

    def letter(self, answer: str, options: list[str]) -> str:
        """The letter of the option that an answer names: by letter, by text, or by its column's name or number."""
        meanings = set(letters_of(answer, options))
        typed = typed_words(answer)
        for place, (letter, option) in enumerate(zip(ascii_uppercase, options, strict=False)):
            spellings = [letter, f"{letter} {option}", f"option {letter}", *self.names[place : place + 1]]
            if self._first_number is not None:
                spellings.append(str(self._first_number + place))
            if typed in map(typed_words, spellings):
                meanings.add(letter)
        if len(meanings) != 1:
            fault = f"could be option {' or '.join(sorted(meanings))}" if meanings else "is none of the options"
            raise InputError(f"the answer {answer!r} {fault}")
        return meanings.pop()
