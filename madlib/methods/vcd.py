"""Visual contrastive decoding, and the paper's extension of it to every stream."""

from madlib.extraction import Weights
from madlib.fusion import VCD_EXTENDED_ALPHA, Coefficients, vcd_extended
from madlib.methods.linear import LinearMethod


class VCD(LinearMethod):
    """Both streams against the branch whose video is noise."""

    name = "vcd"
    title = "VCD"
    colour = "#56B4E9"
    gamma = None
    alpha = 1.0
    distortion = "noise"
    plausibility = 0.1
    uses_weights = False
    is_slow = True

    def rule(self, weights: Weights, gamma: float) -> Coefficients:
        return Coefficients(av=1 + self.alpha, a=-self.alpha)


class VCDExtended(LinearMethod):
    """Both streams against every other branch."""

    name = "vcd-extended"
    title = "VCD-Extended"
    colour = "#0072B2"
    gamma = None
    alpha = VCD_EXTENDED_ALPHA
    uses_weights = False
    takes_arrays = True

    def rule(self, weights: Weights, gamma: float) -> Coefficients:
        return vcd_extended(weights, gamma, self.alpha)
