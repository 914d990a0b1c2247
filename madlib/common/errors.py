"""The exception that a user's input raises, and the kinds of it that madlib itself acts on."""

import math
from numbers import Integral, Real

from madlib.common.text import printable


class InputError(ValueError):
    """A file, option or piece of data was refused. The message is one line that names it and the cause."""

    def __init__(self, message: object) -> None:
        super().__init__(printable(str(message)))


class AbsentModel(InputError):
    """The model is neither on this machine nor to be had from the hub."""


class OutOfMemory(InputError):
    """This clip did not fit. Its KV caches have been freed, and the model can go on."""


def first_line(error: object) -> str:
    """A library's error, short enough to quote in an InputError."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def check_unicode(text: str, subject: str) -> None:
    """Refuse text that no tokenizer or run can take, such as half of an emoji from a JSON file."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        around = text[max(error.start - 20, 0) : error.end + 20]
        raise InputError(f"{subject} is not valid Unicode: there is a lone surrogate in '{around}'.") from None


def check_positive(**options: object) -> None:
    """Refuse an option that is neither None nor a number above 0."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"{name} must be a number above 0, not {value!r}.")


def check_whole(least: int = 1, **options: object) -> None:
    """Refuse an option that is neither None nor a whole number."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= least):
            raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
