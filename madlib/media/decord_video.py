"""A video stream as the paper's pipeline reads it, decord's mistakes included."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from madlib.common.errors import InputError


class DecordVideo:
    def __init__(self, path: Path, origin: float) -> None:
        self._path, self.origin = path, origin
        with self._reader() as reader:
            self._count = len(reader)
            self.rate = reader.get_avg_fps()
            self.size = reader[0].shape[:2]
        self.duration = self._count / self.rate

    def frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        indices = [min(int(time * self.rate + 1e-6), self._count - 1) for time in times]
        with self._reader() as reader:
            return iter(reader.get_batch(indices).asnumpy())

    @contextmanager
    def _reader(self) -> Iterator[Any]:
        import torch  # noqa: F401  # decord imported before torch crashes on the first use of a GPU

        try:
            import decord
        except ImportError:
            raise InputError("decord is not installed; it has no build for Arm. Use the default reader.") from None
        try:
            yield decord.VideoReader(str(self._path.resolve()))
        except (decord.DECORDError, RuntimeError):
            raise InputError(f"decord cannot read {self._path}. Use the default reader.") from None
