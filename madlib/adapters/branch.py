"""One sequence that the decoder runs: a prompt, a question, and optional hooks into its layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from madlib.adapters.kv_cache import Continuation
from madlib.adapters.prompt import BranchPrompt


@dataclass(eq=False)
class Branch:
    """What `Request.branch` returns. Any number of them can share a prompt, and so its KV cache.

    In `forward`, a hook sees the tokens that are new in that call: first the question's, then one at a time. In
    `uncached_forward` it sees every position. Meanwhile, `start` is the position of the first of those tokens.
    Layers count from 0. A hook returns a replacement, or None.

    - `on_layer(layer, states)`: the layer's output, [new tokens, width], before any final norm.
    - `on_mask(layer, allowed)`: which positions each token may attend to, bool [new tokens, positions].
    - `on_attention(layer, weights, output)`: the last token's attention weights, [heads, positions], and the attention
      output, [heads, new tokens, head size], which is what it may replace.
    """

    prompt: BranchPrompt
    question: list[int]  # the tokens from the end of the prefill to the start of the answer
    on_layer: Callable[[int, Tensor], Tensor | None] | None = None
    on_mask: Callable[[int, Tensor], Tensor | None] | None = None
    on_attention: Callable[[int, Tensor, Tensor], Tensor | None] | None = None
    only_last: bool = field(default=False, init=False)  # whether the hooks get only the last of the new tokens
    start: int = field(default=0, init=False)
    continuation: Continuation = field(default_factory=Continuation, init=False, repr=False)

    @cached_property
    def video(self) -> list[int]:
        """The positions of the video's tokens."""
        return self.prompt.positions("video")

    @cached_property
    def audio(self) -> list[int]:
        """The positions of the audio's tokens."""
        return self.prompt.positions("audio")

    @property
    def text_start(self) -> int:
        """The first position after the media and the special tokens that close it."""
        return self.prompt.prefill_length

    def all_tokens(self, answer: Sequence[int] = ()) -> list[int]:
        """Every token of the prompt, then those of `answer`."""
        return [*self.prompt.tokens[: self.text_start], *self.question, *answer]

    def hooked_from(self, count: int) -> int:
        """Of so many tokens after the prefill, how many no hook gets."""
        if not (self.on_layer or self.on_mask or self.on_attention):
            return count
        return count - 1 if self.only_last else 0
