"""What a notebook says when its results are incomplete. `madlib reproduce` repeats these lines at its end."""

from madlib.common.text import printable

SKIPPED = ", so it is skipped."
COUNTED_WRONG = ", and count as wrong."


def say_skipped(reason: str) -> None:
    print(printable(reason + SKIPPED))
