"""Decoding rules. Each is linear in the four branches' logits, so a rule maps weights and gamma to four numbers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from madlib.extraction import Weights

GAMMA = 2.5
PAPER_GAMMAS = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)  # the grid that the paper chose it from
VCD_EXTENDED_ALPHA = 0.5


class Coefficients(NamedTuple):
    """What each branch's logits are multiplied by. A branch at zero is not run."""

    av: float = 0.0
    v: float = 0.0
    a: float = 0.0
    t: float = 0.0


# Takes the weights and gamma. A rule with a third parameter that has no default is also given the Evidence.
Rule = Callable[..., Sequence[float] | Mapping[str, float]]


def mad(w: Weights, gamma: float) -> Coefficients:
    """Eq. 9, collected. Its contrasts are av against a, av against v, v against t, and a against t."""
    return Coefficients(
        av=2 + 2 * gamma * w.av,
        v=1 + gamma * (w.v - w.av),
        a=1 + gamma * (w.a - w.av),
        t=-gamma * (w.v + w.a),
    )


def argmax(w: Weights, gamma: float) -> Coefficients:
    """Only the winning modality's contrasts. The paper gives no strength; we use gamma."""
    wins = w.one_hot
    return Coefficients(
        av=(2 + 2 * gamma) * wins.av,
        v=(1 + gamma) * wins.v - gamma * wins.av,
        a=(1 + gamma) * wins.a - gamma * wins.av,
        t=-gamma * (wins.v + wins.a),
    )


def vcd_extended(w: Weights, gamma: float, alpha: float = VCD_EXTENDED_ALPHA) -> Coefficients:
    """Both streams against every other branch, at the fixed strength that the paper's code uses."""
    return Coefficients(av=1 + 3 * alpha, v=-alpha, a=-alpha, t=-alpha)


RULES: dict[str, Rule] = {
    "base": lambda w, gamma: Coefficients(av=1),
    "mad": mad,
    "uniform": lambda w, gamma: mad(Weights(1 / 3, 1 / 3, 1 / 3), gamma),
    "argmax": argmax,
    # The weight ablations do not renormalise.
    "no-audio-weight": lambda w, gamma: mad(w._replace(a=0), gamma),
    "no-video-weight": lambda w, gamma: mad(w._replace(v=0), gamma),
    "no-joint-weight": lambda w, gamma: mad(w._replace(av=0), gamma),
    "vcd-extended": vcd_extended,
    # Not in the paper: the winning branch answers alone, with no contrast.
    "single-stream": lambda w, gamma: Coefficients(*w.one_hot),
}


def fuse(branch_logits: Mapping[str, Any], coefficients: Coefficients) -> Any:
    """Eq. 9: the branches' logits, [vocab] each as tensors or arrays, give [vocab]. One at zero may be left out."""
    return sum(getattr(coefficients, branch) * logits for branch, logits in branch_logits.items())
