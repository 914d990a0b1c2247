"""`madlib check`: whether the fast path is right for a checkpoint, by comparison with plain uncached forwards."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch

from madlib.adapters.kernels import chosen_kernels
from madlib.decoding.answer import Answer
from madlib.demo import Scene
from madlib.distortion import BRANCHES, uses_audio, uses_video
from madlib.media import read_clip
from madlib.model import Model

QUESTION = "Describe what you see and hear."
TOKENS = 4
# Of the largest logit. In half precision the packed and plain paths round differently.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Finding(NamedTuple):
    claim: str
    holds: bool
    difference: float  # the largest, as a share of the largest logit

    def __str__(self) -> str:
        return f"{'ok    ' if self.holds else 'FAILED'} {self.claim} (difference {self.difference:.1e})"


def check_model(model: Model) -> list[Finding]:
    with TemporaryDirectory() as folder:
        videos = [Scene(seen, None).write(Path(folder, f"{seen}.mp4")) for seen in ("duck", "car")]
        audios = [Scene(None, heard).write(Path(folder, f"{heard}.m4a")) for heard in ("dog", "bell")]
        return list(_findings(model, videos, audios))


def _findings(model: Model, videos: list[Path], audios: list[Path]) -> Iterator[Finding]:
    adapter = model.adapter
    tolerance = TOLERANCES[model.adapter.network.dtype]

    def ask(video: Path, audio: Path, method: str = "mad", tokens: int = 1) -> Answer:
        return model.ask(video, QUESTION, audio, method, max_new_tokens=tokens, keep_logits=True)

    prepared = adapter.arrange(adapter.read(read_clip(videos[0], audios[0]), adapter.budget(QUESTION, TOKENS)))
    for method, branches in (("base", ["av"]), ("mad", BRANCHES)):
        answer = ask(videos[0], audios[0], method, TOKENS)
        for branch in branches:
            prompt = prepared.prompt(branch)
            tokens = prompt.whole(QUESTION) + answer.tokens[:-1]
            with torch.inference_mode(), chosen_kernels(adapter.device, adapter.network.dtype):
                plain = adapter.network(**prompt.inputs(tokens), use_cache=False).logits[0, -len(answer.steps) :]
            difference = relative_difference(
                plain.float().cpu().numpy(), np.stack([s.logits[branch] for s in answer.steps])
            )
            claim = f"{method}: cached {branch} equals an uncached forward over {len(answer.steps)} tokens"
            yield Finding(claim, difference <= tolerance, difference)

    first = answer.steps[0].logits
    for stream, taken, holds_it, other in (
        ("video", adapter.takes_video, uses_video, (videos[1], audios[0])),
        ("audio", adapter.takes_audio, uses_audio, (videos[0], audios[1])),
    ):
        second = ask(*other).steps[0].logits
        for branch in BRANCHES:
            difference = relative_difference(first[branch], second[branch])
            moves = taken and holds_it(branch)
            claim = f"other {stream} {'changes' if moves else 'leaves untouched'} {branch}"
            yield Finding(claim, difference > 0 if moves else difference == 0, difference)


def relative_difference(expected: np.ndarray, found: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / np.abs(expected).max())
