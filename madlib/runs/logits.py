"""The stored logits of a run, laid end to end so that a rule is replayed for every question at once."""

import numpy as np
import pyarrow as pa

from madlib.distortion import BRANCHES
from madlib.errors import InputError
from madlib.extraction import Weights, modality_weights
from madlib.fusion import RULES, Coefficients, Rule, branch_coefficients, fuse


class StoredLogits:
    """Row i is question i of the table that it is made from, which holds successful records only."""

    def __init__(self, table: pa.Table) -> None:
        lists = {name: table[name].combine_chunks() for name in ("tokens", "texts", *BRANCHES)}
        self.counts = lists["tokens"].value_lengths().to_numpy()
        self.starts = np.cumsum(self.counts) - self.counts
        self.tokens, self._texts = lists["tokens"].flatten().to_numpy(), lists["texts"].flatten()
        self.branches = {branch: lists[branch].flatten().to_numpy() for branch in BRANCHES}
        self._word_logits, self._weights = table["modality_logits"].to_pylist(), dict[int, np.ndarray]()

    @property
    def queries(self) -> int:
        """How many wordings of the modality query every question has."""
        return min(map(len, self._word_logits), default=1)

    def weights(self, query: int) -> np.ndarray:
        """[question, 3], from the same function as in live decoding."""
        if query not in self._weights:
            if any(len(logits) <= query for logits in self._word_logits):
                raise InputError(f"Query {query} is recorded for only some questions. Finish recording the run.")
            rows = [modality_weights(logits[query]) for logits in self._word_logits]
            self._weights[query] = np.array(rows).reshape(-1, len(Weights._fields))
        return self._weights[query]

    def coefficients(self, rule: Rule, gamma: float, query: int) -> np.ndarray:
        """[question, branch]. A user's rule may hold an `if` or a `max`, so it is called once for each question."""
        weights = self.weights(query)
        if rule in RULES.values():
            scales = rule(Weights(*weights.T), gamma)
            return np.stack([np.broadcast_to(scale, len(weights)) for scale in scales], axis=1, dtype=float)
        rows = [branch_coefficients(rule, Weights(*row), gamma) for row in weights.tolist()]
        return np.array(rows).reshape(-1, len(BRANCHES))

    def fused(self, coefficients: np.ndarray) -> np.ndarray:
        """Every candidate's logit, in float32 and in live decoding's order, so that even the rounding is the same."""
        with np.errstate(over="ignore", invalid="ignore"):
            scales = Coefficients(*(column.repeat(self.counts) for column in coefficients.T.astype(np.float32)))
            return fuse(self.branches, scales)

    def winners(self, coefficients: np.ndarray) -> np.ndarray:
        """Where each question's chosen token stands among all candidates. The lowest id wins a tie."""
        fused = self.fused(coefficients)
        best = np.maximum.reduceat(fused, self.starts)
        if not np.isfinite(best).all():
            raise InputError("These coefficients are too large: the fused logits are not finite.")
        places = np.flatnonzero(fused == best.repeat(self.counts))
        return places[np.searchsorted(places, self.starts)]

    def texts(self, places: np.ndarray) -> np.ndarray:
        return self._texts.take(places).to_numpy(zero_copy_only=False)
