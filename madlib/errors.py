"""The one exception that a user's input raises."""


class InputError(ValueError):
    """A file, option or piece of data was refused. The message is one line that names it and the cause."""


def first_line(error: object) -> str:
    """A library's error, short enough to quote in an InputError."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
