"""AVCD: contrast the model with itself when the two modalities that it attends to least are silenced."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from madlib.decoding.logits import Logits
from madlib.decoding.method import Method

if TYPE_CHECKING:
    from torch import Tensor

    from madlib.adapters.branch import Branch
    from madlib.decoding.request import Request


class AVCD(Method):
    """A confident token costs one cached step. Any other also costs three passes, since masks reach the media."""

    name = "avcd"
    title = "AVCD"
    colour = "#009E73"
    alpha = 0.5
    plausibility = 0.2
    confident_entropy = 0.6  # nats; under this, the plain logits stand
    benchmark_alphas = {"avhbench": 2.5}  # noqa: RUF012
    model_types = ("qwen2_5_omni", "videollama2_qwen2")
    uses_weights = False
    is_slow = True

    def logits(self, request: "Request", tokens: list[int]) -> Iterator[Logits]:
        import torch

        last_layer = request.layer_count - 1  # which is left aside throughout
        attention: dict[int, Tensor] = {}
        branch = request.last_position(
            "av", on_attention=lambda layer, weights, output: attention.update({layer: weights})
        )

        def silence(span: "Tensor", threshold: "Tensor", layer: int, weights: "Tensor", output: "Tensor") -> "Tensor":
            """In each head, a position of the span that the last token attends to now attends to nothing."""
            if layer == last_layer:
                return output
            silenced = (weights > threshold.to(weights.device)) & span.to(weights.device)
            return output.masked_fill(silenced[:, -output.shape[1] :, None], 0)

        def without(span: "Tensor", threshold: "Tensor") -> "Tensor":
            """Nothing before the span changes, so the pass begins there."""
            if not span.any():
                return plain
            masked = request.branch("av", on_attention=partial(silence, span, threshold))
            if (start := int(span.nonzero()[0])) >= masked.text_start:
                return request.forward([masked], tokens)[0]
            return request.uncached_forward(masked, tokens, start)

        while True:
            [plain] = request.forward([branch], tokens)
            fused = plain
            if torch.special.entr(plain.softmax(dim=-1)).sum() >= self.confident_entropy:
                mean = torch.stack([attention[layer].to(plain.device) for layer in range(last_layer)]).mean(dim=0)
                p, q = _weaker_modalities(mean, branch)
                threshold = mean.quantile(0.5, dim=-1).mean()
                without_p, without_q, without_both = (without(span, threshold) for span in (p, q, p | q))
                fused = (2 + 2 * self.alpha) * plain + without_p + without_q - 2 * self.alpha * without_both
            yield Logits(fused, {"av": plain})


def _weaker_modalities(attention: "Tensor", branch: "Branch") -> "Tensor":
    """Of video, audio and text, the two with the least attention per token, as bool [2, positions].

    An absent stream has none, and silencing it does nothing.
    """
    spans = attention.new_zeros(3, attention.shape[1]).bool()
    spans[0, branch.video] = True
    spans[1, branch.audio] = True
    spans[2, branch.text_start :] = True
    dominance = (spans * attention.mean(dim=0)).sum(dim=1) / spans.sum(dim=1).clamp(min=1)
    return spans[dominance.argsort(stable=True)[:2]]
