"""Paths as users type them."""

import os
from pathlib import Path


def user_path(name: str | os.PathLike[str]) -> Path:
    """With a leading ~ expanded. `Path.expanduser` would raise on a name such as ~x, where there is no such user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111
