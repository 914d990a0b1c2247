"""Modality-Adaptive Decoding (MAD) for audio-visual language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from madlib.errors import InputError

if TYPE_CHECKING:
    from madlib.answer import Answer
    from madlib.extraction import Weights
    from madlib.fusion import Coefficients
    from madlib.media import Clip, read_clip
    from madlib.model import Model, load
    from madlib.runs.record import record
    from madlib.runs.run import Run

__version__ = "0.3.0"
__all__ = ["Answer", "Clip", "Coefficients", "InputError", "Model", "Run", "Weights", "load", "read_clip", "record"]

# Imported on first use: torch and transformers take seconds, and `madlib --help` needs neither.
_HOMES = {
    "Answer": "answer",
    "Clip": "media",
    "Coefficients": "fusion",
    "Model": "model",
    "Run": "runs.run",
    "Weights": "extraction",
    "load": "model",
    "read_clip": "media",
    "record": "runs.record",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'madlib' has no attribute {name!r}")
    return getattr(import_module(f"madlib.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
