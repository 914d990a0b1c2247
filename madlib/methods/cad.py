"""CAD (Deng et al., arXiv 2609.04247): where the streams conflict, move weight from the joint branch to theirs."""

import math
from typing import TYPE_CHECKING

from madlib.extraction import Weights
from madlib.fusion import Coefficients, mad
from madlib.methods.linear import LinearMethod

if TYPE_CHECKING:
    import numpy as np

    from madlib.decoding.evidence import Evidence


class CAD(LinearMethod):
    """MAD's coefficients, adjusted once from the first token's evidence.

    - `lambda_`: the strength of the adjustment. The paper's is not known to us.
    - `threshold`: the conflict above which it adjusts.
    """

    name = "cad"
    title = "CAD"
    colour = "#AA4499"
    lambda_ = 10.0
    threshold = 0.05

    def rule(self, weights: Weights, gamma: float, evidence: "Evidence") -> Coefficients:
        c = mad(weights, gamma)
        if len(evidence.streams) < 2 or (conflict := self.conflict(weights, evidence)) <= self.threshold:
            return c
        moved = self.lambda_ * conflict * self.actionability(weights, evidence) * max(c.av, 0)
        positive = max(c.v, 0) + max(c.a, 0)
        to_video = max(c.v, 0) / positive if positive else 0.5
        return c._replace(av=c.av - moved, v=c.v + moved * to_video, a=c.a + moved * (1 - to_video))

    @staticmethod
    def conflict(weights: Weights, evidence: "Evidence") -> float:
        """C, from 0 to 1: how far the branches' distributions part, on a question that needs both streams alike."""
        p = evidence.probabilities
        r_v, r_a = _relevance(weights)
        if not r_v or not r_a:
            return 0.0
        balance = 2 * math.sqrt(r_v * r_a) / (r_v + r_a)
        mixture = (r_v * p["v"] + r_a * p["a"]) / (r_v + r_a)
        return balance * (_jensen_shannon(p["v"], p["a"]) + _jensen_shannon(p["av"], mixture)) / 2

    @staticmethod
    def actionability(weights: Weights, evidence: "Evidence") -> float:
        """B, from 0 to 1: how reliable the single-stream answer is that the joint branch passes over."""
        y_av, y_v, y_a = (evidence.answer_logits(branch).argmax() for branch in ("av", "v", "a"))
        r_v, r_a = _relevance(weights)
        q_v = r_v * _margin(evidence.answer_logits("v"))
        q_a = r_a * _margin(evidence.answer_logits("a"))
        if y_v == y_a:
            return 0.0 if y_av == y_v else min(q_v, q_a)
        if y_av == y_v:
            return max(0.0, q_a - q_v)
        if y_av == y_a:
            return max(0.0, q_v - q_a)
        return max(q_v, q_a)


def _relevance(weights: Weights) -> tuple[float, float]:
    return weights.v + weights.av, weights.a + weights.av


def _margin(logits: "np.ndarray") -> float:
    """The top probability less the second."""
    best, *others = sorted(logits.tolist(), reverse=True)
    odds = [math.exp(logit - best) for logit in others]
    return (1 - odds[0]) / (1 + sum(odds))


def _jensen_shannon(p: "np.ndarray", q: "np.ndarray") -> float:
    """In bits, so from 0 to 1."""
    return _entropy((p + q) / 2) - (_entropy(p) + _entropy(q)) / 2


def _entropy(p: "np.ndarray") -> float:
    return -sum(each * math.log2(each) for each in p.tolist() if each)
