"""One step's logits, with what else a method wants to show of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from madlib.fusion import Coefficients

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Logits:
    """What a method may yield in place of a tensor, so that the answer shows more.

    - `fused`: the logits that choose the token, [vocab].
    - `branches`: others, for `answer.steps`. `av`, if it is here, must be plain decoding's.
    - `barred`: bool [vocab], for a cutoff of the method's own. A forced choice and `probabilities` ignore it.
    - `coefficients`: for `answer.coefficients`, if `fused` is a sum of the four branches.
    """

    fused: "Tensor"
    branches: Mapping[str, "Tensor"] = field(default_factory=dict)
    coefficients: Coefficients | None = None
    barred: "Tensor | None" = None
