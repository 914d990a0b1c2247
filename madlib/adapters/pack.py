"""Which tokens one forward runs for some branches, and what each of them may attend to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from madlib.adapters.branch import Branch
from madlib.adapters.kv_cache import KVCache

ROOT = -1  # the parent of the first row after the prefill


@dataclass(eq=False)
class Block:
    """New tokens that attend to one KV cache in one call. A branch with a hook into attention has its own."""

    cache: KVCache
    hooked: Branch | None = None
    tokens: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # in the cache
    depths: list[int] = field(default_factory=list)  # from the end of the prefill
    paths: list[list[int]] = field(default_factory=list)  # each token's continuation, which it sees up to its depth

    def visible(self, window: int | None) -> tuple[int, int, np.ndarray | None]:
        """The rows to read, as a start and an end, and which of them each token may attend to: None for all."""
        length = self.cache.length
        end = 1 + max(max(path[: depth + 1]) for path, depth in zip(self.paths, self.depths, strict=True))
        is_past_the_window = bool(window) and length + max(self.depths) >= (window or 0)
        if len(self.rows) == 1 and end == length + self.depths[0] + 1 and not is_past_the_window:
            return 0, end, None
        reach = window or end
        start = min(max(length + min(self.depths) + 1 - reach, 0), length)
        allowed = np.zeros((len(self.rows), end), bool)
        for seen, path, depth in zip(allowed, self.paths, self.depths, strict=True):
            seen[max(length + depth + 1 - reach, 0) : length] = True
            seen[path[max(depth + 1 - reach, 0) : depth + 1]] = True
        return start, end, allowed[:, start:]


class Pack:
    """The new tokens of some branches, end to end. What two plain branches have in common is run once."""

    def __init__(self) -> None:
        self._plain: dict[KVCache, Block] = {}
        self._hooked: list[Block] = []
        self._in_use: dict[KVCache, set[int]] = {}
        self._free: dict[KVCache, Iterator[int]] = {}
        self._places: dict[tuple[KVCache, int], tuple[Block, int]] = {}  # of each new row
        self._added: list[tuple[Branch, list[int], list[int], int]] = []  # with its tokens, rows and count of its own

    def __len__(self) -> int:
        return len(self._places)

    @property
    def blocks(self) -> list[Block]:
        """The plain ones first, since a hooked branch may begin with their tokens."""
        return [block for block in self._plain.values() if block.tokens] + self._hooked

    @property
    def branches(self) -> list[Branch]:
        return [branch for branch, *_ in self._added]

    def add(self, branch: Branch, answer: Sequence[int]) -> None:
        cache, tokens = branch.prompt.kv_cache, [*branch.question, *answer]
        cache.continuations.add(branch.continuation)
        branch.continuation.rewind_to(tokens)
        if cache not in self._plain:
            self._plain[cache] = Block(cache)
            self._in_use[cache] = cache.rows_in_use()
            self._free[cache] = cache.free_rows(self._in_use[cache])
        rows = list(branch.continuation.rows)
        own_from = max(branch.hooked_from(len(tokens)), len(rows))  # a hook may change these, so none are shared
        own_block = self._plain[cache]
        if branch.on_mask or branch.on_attention:
            self._hooked.append(own_block := Block(cache, branch))

        for depth in range(len(rows), len(tokens)):
            parent, token = rows[-1] if rows else ROOT, tokens[depth]
            is_shared = depth < own_from
            row = cache.shared_row(parent, token) if is_shared else None
            # The last token must run in this forward, even if its keys and values are there.
            is_kept = row in self._in_use[cache] and depth < len(tokens) - 1
            if row is None or not (is_kept or (cache, row) in self._places):
                row = next(self._free[cache])
                cache.claim(row, parent, token, is_shared)
                block = self._plain[cache] if is_shared else own_block
                self._places[cache, row] = block, len(block.tokens)
                block.tokens.append(token)
                block.rows.append(row)
                block.depths.append(depth)
                block.paths.append(rows)
            rows.append(row)
        branch.start = branch.text_start + own_from
        self._added.append((branch, tokens, rows, len(tokens) - own_from))

    def spans(self) -> list[slice]:
        """For each branch, where in the pack its own tokens are: they end with its last, which gives its logits."""
        starts, total = {}, 0
        for block in self.blocks:
            starts[block] = total
            total += len(block.tokens)
        spans = []
        for branch, _, rows, own in self._added:
            block, place = self._places[branch.prompt.kv_cache, rows[-1]]
            end = starts[block] + place + 1
            spans.append(slice(end - own, end))
        return spans

    def commit(self) -> None:
        """Call it once the forward has written the rows. After a failure, they are still free."""
        for branch, tokens, rows, _ in self._added:
            branch.continuation.tokens = tokens
            branch.continuation.rows = rows
