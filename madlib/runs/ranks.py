"""The processes that torchrun starts."""

import os
from datetime import timedelta
from functools import cache
from typing import Any

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
LONGEST_WAIT = timedelta(days=20)  # if a rank dies, torchrun stops the others


def rank_and_ranks() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def gather_on_rank_0(stage: str) -> None:
    """Rank 0 waits until every rank has reached this stage. The others go straight on."""
    rank, ranks = rank_and_ranks()
    if ranks > 1:
        prefix = f"madlib/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{stage}"
        _shared_store().set(f"{prefix}/{rank}", "reached")
        if rank == 0:
            _shared_store().wait([f"{prefix}/{other}" for other in range(ranks)], LONGEST_WAIT)


@cache
def _shared_store() -> Any:
    from torch.distributed import rendezvous

    store, _, _ = next(rendezvous("env://", timeout=LONGEST_WAIT))
    return store
