"""What `ask` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from madlib.extraction import Weights
from madlib.fusion import Coefficients


@dataclass(frozen=True)
class Given:
    """What the model was given of the clip."""

    frame_times: tuple[float, ...] = ()
    frame_size: tuple[int, int] = (0, 0)  # height, width
    picture_tokens: int = 0
    sound_seconds: float = 0.0
    sound_tokens: int = 0
    notes: tuple[str, ...] = ()  # each way in which this is less than the whole file by the model's own recipe

    def __str__(self) -> str:
        count, (height, width) = len(self.frame_times), self.frame_size
        picture = f"{count} frame{'s' * (count != 1)} at {width}x{height} ({self.picture_tokens:,} tokens)"
        sound = f"{self.sound_seconds:.1f} s of sound ({self.sound_tokens:,} tokens)"
        streams = f"{picture if count else 'no picture'} and {sound if self.sound_tokens else 'no sound'}"
        return "; ".join([streams, *self.notes])


@dataclass(frozen=True)
class Choice:
    """A token, and its probability under the logits that chose it."""

    token: int
    text: str
    probability: float


@dataclass(frozen=True)
class Step:
    """One token of an answer. `branches` has the choice of each branch that was run."""

    chosen: Choice
    branches: dict[str, Choice]
    # With keep_logits=True: [vocab] for each branch that was run, and for "fused".
    logits: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    # With keep_logits=True: the fused logits before any plausibility cutoff.
    uncut_logits: np.ndarray | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Answer:
    text: str
    weights: Weights
    method: str
    gamma: float | None  # None for the methods whose strength is alpha
    alpha: float | None
    finished: bool  # False if max_new_tokens cut it short
    coefficients: Coefficients | None = field(repr=False)  # None for AVCD, which is no sum of the four branches
    given: Given = field(repr=False)
    steps: list[Step] = field(repr=False)

    @property
    def tokens(self) -> list[int]:
        """With the end token, if it was reached."""
        return [step.chosen.token for step in self.steps]

    def __str__(self) -> str:
        return self.text

    def to_dict(self) -> dict[str, Any]:
        """The answer as plain values for JSON, without its steps."""
        return {
            "text": self.text,
            "tokens": self.tokens,
            "weights": self.weights._asdict(),
            "method": self.method,
            "gamma": self.gamma,
            "alpha": self.alpha,
            "finished": self.finished,
            "coefficients": self.coefficients and self.coefficients._asdict(),
            "given": vars(self.given).copy(),
        }
