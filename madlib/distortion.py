"""How a branch lacks a modality. The paper allows removal, noise or masking. Its code removes, as we do by default."""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

BRANCHES = ("av", "v", "a", "t")  # both streams, video only, audio only, the question alone
DISTORTIONS = ("removal", "noise", "masking")
# The share of the variance that is still signal at step 500 of VCD's diffusion schedule.
SIGNAL = math.prod(1 - 1e-5 - (5e-3 - 1e-5) / (1 + math.exp(6 - 12 * step / 999)) for step in range(501))


class Streams(NamedTuple):
    """What a prompt holds of each stream: "clean", "noise", "masking", or None if it is left out."""

    video: str | None
    audio: str | None


def uses_video(branch: str) -> bool:
    return branch in ("av", "v")


def uses_audio(branch: str) -> bool:
    return branch in ("av", "a")


def branch_streams(branch: str, distortion: str, has_video: bool, has_audio: bool) -> Streams:
    """Without audio, av is v and a is t. Without video, av is a and v is t."""
    distorted = None if distortion == "removal" else distortion
    video = "clean" if uses_video(branch) else distorted
    audio = "clean" if uses_audio(branch) else distorted
    return Streams(video if has_video else None, audio if has_audio else None)


def distorter(state: str, content: Iterable[Any]) -> Callable[[Any], Any]:
    """A function to apply to a stream's preprocessed tensor, whole or piece by piece in order.

    The noise is seeded by `content`, the stream's arrays, so a clip gets the same noise in any order, on any rank.
    """
    if state == "clean":
        return lambda values: values
    if state == "masking":
        return lambda values: values * 0

    import numpy as np  # here, so that `madlib --help` does not wait for it

    rng = np.random.default_rng([zlib.crc32(np.ascontiguousarray(part).data) for part in content])

    def add_noise(values: Any) -> Any:
        noise = values.new_tensor(rng.standard_normal(values.shape, np.float32))
        return math.sqrt(SIGNAL) * values + math.sqrt(1 - SIGNAL) * noise

    return add_noise
