"""SECRET (Zhang et al., arXiv 2609.37568): steer the question's states towards the stream that it needs."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from madlib.common.errors import InputError
from madlib.decoding.logits import Logits
from madlib.decoding.method import Method

if TYPE_CHECKING:
    from torch import Tensor

    from madlib.adapters.adapter import Adapter
    from madlib.decoding.request import Request

# By model type and number of layers. Qwen2.5-Omni-7B's is 25 of 28, and any other model gets that share.
PUBLISHED_DEPTHS = {("videollama2_qwen2", 28): 21, ("qwen3_omni_moe", 48): 32}
ROUNDING = 1e-5
QUESTION = slice(None, -1)  # of the first forward's rows, which start after the media


class SECRET(Method):
    """Runs the question three ways on the `av` KV cache, in one packed forward.

    - `depth`: the paper's L, the number of layers before the steering. None is the model's own.
    """

    name = "secret"
    title = "SECRET"
    colour = "#661100"
    depth: int | None = None
    needs_positions = True

    def logits(self, request: "Request", tokens: list[int]) -> "Iterator[Tensor | Logits]":
        if len(request.given.streams) < 2:
            yield from request.plain_logits(tokens)
        depth = self.depth_for(request.model_type, request.kv_layer_count)
        kept: dict[str, Tensor] = {}

        def keep(way: str, layer: int, states: "Tensor") -> None:
            if layer == depth - 1:
                kept[way] = states[QUESTION].float()

        def steer(layer: int, states: "Tensor") -> "Tensor | None":
            if tokens or layer != depth - 1:
                return None
            steered = states.float().clone()
            d = kept["towards"] - kept["away"]
            size, own_size = d.norm(dim=-1, keepdim=True), steered[QUESTION].norm(dim=-1, keepdim=True)
            # A row that the masks do not reach keeps its state. Its d is only rounding, which this would magnify.
            steered[QUESTION] += d * (own_size / size).where(size > ROUNDING * own_size, 0)
            return steered

        plain = request.branch("av", on_layer=steer)
        needs_video = request.text_weights.v >= request.text_weights.a
        required, other = (plain.video, plain.audio) if needs_video else (plain.audio, plain.video)
        towards = request.branch("av", on_mask=partial(bar_question, other), on_layer=partial(keep, "towards"))
        away = request.branch("av", on_mask=partial(bar_question, required), on_layer=partial(keep, "away"))
        yield request.forward([towards, away, plain])[2]
        while True:
            yield request.forward([plain], tokens)[0]

    def check_model(self, adapter: "Adapter") -> None:
        self.depth_for(adapter.model_type, adapter.decoder.kv_layer_count)
        super().check_model(adapter)

    def depth_for(self, model_type: str, layers: int) -> int:
        if self.depth is None:
            return PUBLISHED_DEPTHS.get((model_type, layers), min(round(25 * layers / 28), layers - 1))
        if self.depth not in range(1, layers):
            raise InputError(f"depth must be a whole number from 1 to {layers - 1}, not {self.depth!r}.")
        return self.depth


def bar_question(positions: list[int], layer: int, allowed: "Tensor") -> "Tensor":
    """An `on_mask` hook: the question may not attend to these positions."""
    allowed[QUESTION, positions] = False
    return allowed
