"""DoLa (Chuang et al., ICLR 2024): contrast the final layer with the earlier one that differs from it most."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from madlib.common.errors import InputError
from madlib.decoding.logits import Logits
from madlib.decoding.method import Method
from madlib.distortion import BRANCHES
from madlib.fusion import GAMMA, Coefficients, fuse, mad

if TYPE_CHECKING:
    from torch import Tensor

    from madlib.adapters.adapter import Adapter
    from madlib.decoding.request import Request

CUTOFF = 0.1  # of the final layer's top probability


class DoLa(Method):
    """`depths` are the candidates: after how many layers each is read. None is every second one of the later half."""

    name = "dola"
    title = "DoLa"
    colour = "#225555"
    depths: Sequence[int] | None = None
    uses_weights = False

    def coefficients(self, request: "Request") -> Coefficients:
        """Of the branches, at every layer. They sum to 1."""
        return Coefficients(av=1)

    def logits(self, request: "Request", tokens: list[int]) -> Iterator[Logits]:
        import torch

        depths = self.depths_for(request.layer_count)
        coefficients = self.coefficients(request)
        names = [name for name in BRANCHES if getattr(coefficients, name)]
        last_states: dict[tuple[str, int], Tensor] = {}

        def keep(name: str, layer: int, states: "Tensor") -> None:
            last_states[name, layer + 1] = states[-1]

        distortion = getattr(self, "distortion", None) or "removal"
        branches = [request.last_position(name, distortion, on_layer=partial(keep, name)) for name in names]
        while True:
            logits = dict(zip(names, request.forward(branches, tokens), strict=True))
            final = fuse(logits, coefficients).log_softmax(dim=-1)
            states = torch.stack([last_states[name, depth].to(final.device) for name in names for depth in depths])
            early = dict(zip(names, request.output_head(states).split(len(depths)), strict=True))
            candidates = fuse(early, coefficients).log_softmax(dim=-1)
            premature = candidates[_jensen_shannon(candidates.exp(), final.exp()).argmax()]
            barred = final < final.max() + math.log(CUTOFF)
            # A forced choice also ranks barred tokens. Their contrast is noise, so they get none, and come last.
            yield Logits(final - premature.masked_fill(barred, 0), logits, barred=barred)

    def check_model(self, adapter: "Adapter") -> None:
        self.depths_for(adapter.layer_count)
        super().check_model(adapter)

    def depths_for(self, layers: int) -> list[int]:
        depths = range(layers // 2, layers, 2) if self.depths is None else self.depths
        if not isinstance(depths, Sequence) or not depths or not set(depths) <= set(range(1, layers)):
            raise InputError(f"depths must be a list of whole numbers from 1 to {layers - 1}, not {depths!r}.")
        return sorted(depths)  # so that the shallowest wins a tie


class MADDoLa(DoLa):
    """Ours: DoLa on MAD's fusion of the four branches. MAD's paper names this combination and does not try it."""

    name = "mad-dola"
    title = "MAD + DoLa"
    colour = "#DDAA33"
    gamma: float = GAMMA
    distortion: str | None = None
    uses_weights = True

    def coefficients(self, request: "Request") -> Coefficients:
        coefficients = mad(request.weights, self.gamma)
        return Coefficients(*(each / sum(coefficients) for each in coefficients))


def _jensen_shannon(p: "Tensor", q: "Tensor") -> "Tensor":
    """[candidate, vocab] and [vocab] give [candidate]."""
    from torch.special import entr

    return (entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum(dim=-1)
