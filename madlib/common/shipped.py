"""The notebooks and data that come with madlib."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def shipped_folder(name: str) -> Path:
    """A wheel carries the repository's folder inside the package; a checkout has it beside."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name
