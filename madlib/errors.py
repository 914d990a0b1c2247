"""The exception that a user's input raises, and the kinds of it that madlib itself acts on."""


class InputError(ValueError):
    """A file, option or piece of data was refused. The message is one line that names it and the cause."""


class AbsentModel(InputError):
    """The model is neither on this machine nor to be had from the hub."""


class OutOfMemory(InputError):
    """This clip did not fit. Its KV caches have been freed, and the model can go on."""


def first_line(error: object) -> str:
    """A library's error, short enough to quote in an InputError."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
