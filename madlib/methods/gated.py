"""Methods that decode plainly unless the first token's evidence opens their gate."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from madlib.decoding.logits import Logits
from madlib.decoding.method import Method
from madlib.distortion import BRANCHES

if TYPE_CHECKING:
    from torch import Tensor

    from madlib.decoding.evidence import Evidence
    from madlib.decoding.request import Request


class GatedMethod(Method):
    """A method that leaves most questions alone. Define `gate` and `gated_logits` in place of `logits`.

    A run replays its one-token answers where the gate is shut, so adding it to a run loads only the other clips.
    It has the option `distortion`, as a `LinearMethod` does.
    """

    distortion: str | None = None

    @abstractmethod
    def gate(self, evidence: "Evidence") -> bool:
        """Whether to depart from plain decoding on this question."""

    @abstractmethod
    def gated_logits(self, request: "Request", tokens: list[int], evidence: "Evidence") -> "Iterator[Tensor | Logits]":
        """As `Method.logits`, for a question that opened the gate."""

    def gate_branches(self, request: "Request") -> Collection[str]:
        """The branches whose evidence the gate reads. The default is all four; any other is not prefilled for it."""
        return BRANCHES

    def logits(self, request: "Request", tokens: list[int]) -> "Iterator[Tensor | Logits]":
        evidence = request.evidence(self.distortion or "removal", self.gate_branches(request))
        if self.gate(evidence):
            return self.gated_logits(request, tokens, evidence)
        return request.plain_logits(tokens)
