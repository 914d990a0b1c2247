"""What `ask` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from madlib.adapters.given import Given
from madlib.extraction import Weights
from madlib.fusion import Coefficients


@dataclass(frozen=True)
class Choice:
    """A token, and its probability under the logits that chose it."""

    token: int
    text: str
    probability: float


@dataclass(frozen=True)
class Step:
    """One token of an answer.

    - `chosen`: its `token`, `text` and `probability`.
    - `branches`: the same for the favourite of each branch that was run.
    - `logits`: with `keep_logits`, a NumPy array [vocab] for each of those branches and for `"fused"`.
    - `uncut_logits`: with `keep_logits`, the fused logits before any cutoff, penalty or temperature.
    """

    chosen: Choice
    branches: dict[str, Choice]
    logits: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    uncut_logits: np.ndarray | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Answer:
    """What `ask` returns.

    - `text`, and `finished`, which is False if `max_new_tokens` cut it short.
    - `weights`: `av`, `v` and `a`, from self-assessment. They are computed for every method.
    - `method`, `gamma`, `alpha`: the method's name, and its strength. One that it does not take is None.
    - `coefficients`: of `av`, `v`, `a` and `t`. None if the method is no sum of the four branches.
    - `given`: the `frame_times`, `frame_size`, `video_tokens`, `audio_seconds` and `audio_tokens` that the model was
      given, with `notes` on anything reduced or left out.
    - `steps`: a `Step` for each token.
    """

    text: str
    weights: Weights
    method: str
    gamma: float | None
    alpha: float | None
    finished: bool
    coefficients: Coefficients | None = field(repr=False)
    given: Given = field(repr=False)
    steps: list[Step] = field(repr=False)

    @property
    def tokens(self) -> list[int]:
        """The answer's tokens, with the end token if it was reached."""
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
