"""What an error during recording costs: one question, or the rest of the run."""

import traceback
from pathlib import Path

import torch

from madlib.adapters.devices import is_device_fault
from madlib.benchmarks.files import Row
from madlib.common.errors import InputError, first_line
from madlib.model import Model

READ_BYTES = 2**24


class BadInput(InputError):
    """The question or its media was refused before the network ran, and would be again."""


def failure(model: Model, question: Row, error: Exception) -> Row:
    """The record of a failed question. A fault of the device or machine is not the question's, so it is raised."""
    if isinstance(error, OSError):
        raise error
    # Whatever the error, since a decoder reports a lost file in several ways.
    if question["has_media"] and not question["arrays"]:
        _check_readable(question)
    if is_device_fault(error) or not (isinstance(error, InputError) or _still_works(model)):
        raise InputError(
            f"Recording stopped at {question['video']}: the device {model.adapter.device} failed "
            f"({first_line(error)}). Nothing of that clip was stored, and the same command resumes the run."
        ) from error
    reason = first_line(error)
    if not isinstance(error, InputError):  # perhaps a bug in the user's method
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{type(error).__name__}: {reason} (in {frame.name}, line {frame.lineno})"
    return {"error": f"{reason}.", "bad_input": isinstance(error, BadInput)}


def _check_readable(question: Row) -> None:
    """Raise OSError if the question's files can no longer be read, which means that the disk has failed."""
    for name in filter(None, (question["video_file"], question["audio_file"])):
        with Path(name).open("rb") as file:
            while file.read(READ_BYTES):
                pass


def _still_works(model: Model) -> bool:
    """Whether one token with no clip still goes through the network."""
    adapter = model.adapter

    def works() -> bool:
        token = torch.zeros(1, 1, dtype=torch.long, device=adapter.device)
        return bool(adapter.network(input_ids=token, position_ids=token, use_cache=False).logits.isfinite().all())

    try:
        return model.compute(works)
    except Exception:
        return False
