"""Users' and models' text, made safe to show in a terminal or a figure."""

import logging
import re

# Control characters but for tab and newline, those that reorder a line, and those that XML cannot hold.
UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    r"""With each character that would act, and not show, as its escape, such as \x1b."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(re.sub(r"[\t\r\n]", " ", text))


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


logging.getLogger("madlib").addFilter(_make_printable)
