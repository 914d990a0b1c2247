"""Answering several things at once, so that their forwards are packed into one and read the weights once.

Each piece of work is ordinary code that runs in a greenlet. Where it needs a forward it waits, until all are waiting.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet
from torch import Tensor

from madlib.adapters.branch import Branch
from madlib.adapters.packed import PackedDecoder

QUESTIONS_AT_ONCE = 8  # more would gain little, and each holds its logits and its rows of the KV cache
ANSWER_TOKENS = 1024  # that the answers in hand may reach between them, which bounds the KV cache's growth

Result = TypeVar("Result")


class _Worker(greenlet):
    pass


def batches(items: Sequence[Result], max_tokens: int, most: int = ANSWER_TOKENS) -> list[Sequence[Result]]:
    """As many at a time as may be answered together."""
    size = max(min(ANSWER_TOKENS // max_tokens, most), 1)
    return [items[first : first + size] for first in range(0, len(items), size)]


def forward(decoder: PackedDecoder, branches: Sequence[Branch], answer: Sequence[int]) -> Tensor:
    """The branches' logits: at once, or inside `together` when the other pieces of work are ready too."""
    if isinstance(worker := getcurrent(), _Worker) and worker.parent is not None:
        return worker.parent.switch((branches, answer))
    return decoder.forward([(branches, answer)])[0]


def together(decoder: PackedDecoder, works: Sequence[Callable[[], Result]]) -> list[Result]:
    """What each piece of work returns. An error in any ends them all."""
    workers = [_Worker(work) for work in works]
    try:
        latest: list[Any] = [worker.switch() for worker in workers]  # the forward that each wants, or its result
        while waiting := [place for place, worker in enumerate(workers) if not worker.dead]:
            for place, logits in zip(waiting, decoder.forward([latest[place] for place in waiting]), strict=True):
                latest[place] = workers[place].switch(logits)
        return latest
    finally:
        for worker in workers:
            worker.throw()  # the garbage collector cannot free what a waiting greenlet holds
