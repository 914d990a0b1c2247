"""The `madlib` program."""

from collections.abc import Sequence

from madlib.cli.arguments import make_parser
from madlib.cli.commands import note
from madlib.common.errors import InputError, first_line


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        args = make_parser().parse_args(arguments)
        args.run(args)
    except (InputError, OSError) as error:
        note(f"madlib: {first_line(error)}.")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
