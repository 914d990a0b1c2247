"""Text as words that are equal when they mean the same: "The Drums" is "drum", and "twelve" is "12"."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

import regex  # unlike re, it knows the vowel marks of Hindi and Thai

Words = tuple[str, ...]

_TOKEN = regex.compile(
    r"""
    (?(DEFINE) (?<letter> [\p{L}\p{M}\p{N}] ))
    (?<word>
        # A number, with its sign: -5, $5, 2/3, 1-2, .5, 2nd, 5+
        (?: (?<!(?&letter)) [-<>≤≥\p{Sc}] )? (?: \d+ | (?<!(?&letter)|\.) \.\d+ ) (?: [.,:/-]\d+ )* (?&letter)* \+?
        # A word, with the sign of a note or a grade: isn't, F#m, C++, AB-
      | (?&letter)+ (?: ['#♭] (?&letter)+ )* (?: [#♭+]+ | (?<=\b\w\w?) (?<!no) - (?![\w-]) )?
      | [/&]
    )
    | [\p{Terminal_Punctuation}\n()\[\]|—] | -\s | --
    """,
    regex.VERBOSE,
)
_INVISIBLE = regex.compile(r"\p{Cf}")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_SAME_MARKS = str.maketrans(
    {"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{FRACTION SLASH}": "/", "\N{MUSIC SHARP SIGN}": "#"}
    | dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}", "-")
)
_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_SCALES = {"hundred": 100, "thousand": 1000, "million": 1_000_000}
_SYNONYMS = {
    **{word: str(number) for number, word in enumerate(_UNITS)},
    **{word: str(10 * number) for number, word in enumerate(_TENS, 2)},
    **{"none": "0", "1st": "first", "2nd": "second", "3rd": "third", "4th": "fourth", "5th": "fifth"},
    **{"center": "middle", "centre": "middle", "inside": "indoor", "outside": "outdoor", "gray": "grey"},
    **{"men": "man", "women": "woman", "children": "child", "people": "person", "mice": "mouse", "geese": "goose"},
    **{"knives": "knife", "wolves": "wolf", "simultaneous": "simultaneously", "/": "or", "&": "and"},
}
# Applied in order to a clause whose words are joined by spaces.
_PHRASES = [
    (re.compile(rf"(?<!\S)(?:{pattern})(?!\S)"), replacement)
    for pattern, replacement in {
        r"the 1 (on|in|at|to)": r"\1",  # "the one on the left" counts nothing
        r"(?:an?|the) (?!(?:is|or|and|because)\b)(\S+)": r"\1",  # but "A is right" and "A or B" name the letter
        r"no (1|idea|clue|way|doubt|comment|answer|information)": r"no-\1",  # these do not say no
        r"(?:at )?same time": "simultaneously",
        r"([2-9])0 ([1-9])": r"\1\2",
        r"(?:minus|negative) (\d+)": r"-\1",
        r"(-?\d+) point (\d+)": r"\1.\2",
        r"(-?)(\.\d+)": r"\g<1>0\2",
        r"(-?\d+)\.0+|(-?\d+\.\d*[1-9])0+": r"\1\2",
    }.items()
]
_LARGE_NUMBERS = {
    scale: re.compile(rf"(?<!\S)(?:(\d{{1,3}}) )?{word}(?:(?: and)? (\d{{1,{len(str(scale)) - 1}}}))?(?!\S)")
    for word, scale in _SCALES.items()
}


def clauses(text: str) -> list[Words]:
    """The words between one punctuation mark and the next, with synonyms and numbers in one spelling. No articles."""
    return [_respelt(run) for is_word, run in groupby(_tokens(text), key=bool) if is_word]


def words(text: str) -> Words:
    """A text's words in a normal form, which is equal for two texts that give the same answer."""
    return stems(clauses(text))


def typed_words(text: str) -> Words:
    """A text's words as they were typed, without case, punctuation or Markdown."""
    return tuple(filter(None, _tokens(text)))


def stems(some_clauses: Iterable[Words]) -> Words:
    """Their words in one row, with no difference between singular and plural."""
    return tuple(_stem(word) for clause in some_clauses for word in clause)


def _tokens(text: str) -> list[str]:
    """Words, and an empty string for a mark that ends a clause."""
    visible = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
    return [token["word"] or "" for token in _TOKEN.finditer(visible.casefold().translate(_SAME_MARKS))]


def _respelt(clause: Iterable[str]) -> Words:
    def in_digits(number: re.Match[str]) -> str:
        return str(int(number[1] or 1) * scale + int(number[2] or 0))

    text = _THOUSANDS_COMMA.sub("", " ".join(_SYNONYMS.get(word, word) for word in clause))
    for pattern, replacement in _PHRASES:
        text = pattern.sub(replacement, text)
    for scale in _LARGE_NUMBERS:
        text = _LARGE_NUMBERS[scale].sub(in_digits, text)
    return tuple(text.split())


@lru_cache(maxsize=2**14)
def _stem(word: str) -> str:
    """The same for a noun and its regular plural. It need not be a word: "horse" and "horses" give "hors"."""
    word = re.sub(r"(?<=[a-z]{2}[a-rt-z])s$", "", word)
    word = re.sub(r"(?<=..[sxzho])e$", "", word)
    return re.sub(r"(?<=..)ie$", "y", word)
