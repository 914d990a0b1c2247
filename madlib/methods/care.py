"""CaRe (Mi et al., arXiv 2610.18141): where the needed stream disagrees with both, pull the states towards its own."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from madlib.extraction import Weights
from madlib.fusion import Coefficients
from madlib.methods.gated import GatedMethod
from madlib.methods.linear import LinearMethod

if TYPE_CHECKING:
    from torch import Tensor

    from madlib.decoding.evidence import Evidence
    from madlib.decoding.request import Request

CORRECTED_LAYERS = 3
UNSURE = 0.2  # a reference under this confidence gets the weak range
WEAK, STRONG = (0.2, 0.5), (0.5, 0.8)


class CaRe(GatedMethod):
    """Corrects the last prompt position in the last three layers. Later tokens read the cache that this leaves."""

    name = "care"
    title = "CaRe"
    colour = "#6699CC"

    def reference(self, text_weights: Weights) -> str:
        """The stream that the question alone puts strictly on top, or else av, which keeps the gate shut."""
        av, v, a = text_weights
        if v > max(av, a):
            return "v"
        return "a" if a > max(av, v) else "av"

    def gate_branches(self, request: "Request") -> set[str]:
        return {"av", self.reference(request.text_weights)}

    def gate(self, evidence: "Evidence") -> bool:
        """The reference and av each have one best answer, and they differ."""
        branches = self.reference(evidence.text_weights), "av"
        if len(evidence.streams) < 2 or not all(_margin(evidence, branch) > 0 for branch in branches):
            return False
        return len({evidence.answer_logits(branch).argmax() for branch in branches}) > 1

    def gated_logits(self, request: "Request", tokens: list[int], evidence: "Evidence") -> Iterator["Tensor"]:
        name = self.reference(evidence.text_weights)
        confidence = math.tanh(_margin(evidence, name) / 2)  # 2 sigmoid(margin) - 1
        low, high = WEAK if confidence < UNSURE else STRONG
        reference_states: dict[int, Tensor] = {}

        def keep(layer: int, states: "Tensor") -> None:
            reference_states[layer] = states[-1]

        def correct(layer: int, states: "Tensor") -> "Tensor | None":
            layers_left = request.layer_count - 1 - layer
            if tokens or layers_left >= CORRECTED_LAYERS:
                return None
            alpha = low + (high - low) * math.sqrt(layers_left / (CORRECTED_LAYERS - 1))
            corrected = states.clone()
            corrected[-1] += alpha * (reference_states[layer] - states[-1])
            return corrected

        reference = request.last_position(name, self.distortion or "removal", on_layer=keep)
        joint = request.last_position("av", on_layer=correct)
        yield request.forward([reference, joint])[1]  # the reference first, so that its states are there to read
        while True:
            yield request.forward([joint], tokens)[0]


class CFSelect(LinearMethod):
    """CaRe's ablation: where its gate opens, the reference branch answers alone."""

    name = "cf-select"
    title = "CF-Select"
    colour = "#88CCEE"
    gamma = None

    def rule(self, weights: Weights, gamma: float, evidence: "Evidence") -> Coefficients:
        care = CaRe()
        branch = care.reference(evidence.text_weights) if care.gate(evidence) else "av"
        return Coefficients(**{branch: 1})


def _margin(evidence: "Evidence", branch: str) -> float:
    *_, second, best = sorted(evidence.answer_logits(branch).tolist())
    return best - second
