"""The stored logits of a run, laid end to end so that a rule is replayed for every question at once."""

import numpy as np
import pyarrow as pa

from madlib.distortion import BRANCHES
from madlib.errors import InputError
from madlib.extraction import Weights, modality_weights
from madlib.fusion import RULES, Coefficients, Rule, branch_coefficients, fuse


class Candidates:
    """What each question's answer is chosen from: `counts[i]` candidates for question i, with a logit per branch."""

    def __init__(self, counts: np.ndarray, branches: dict[str, np.ndarray]) -> None:
        self.counts, self.branches = counts, branches
        self.starts = np.cumsum(counts) - counts

    def span(self, question: int) -> np.ndarray:
        return self.starts[question] + np.arange(self.counts[question])

    def of_question(self, question: int) -> dict[str, np.ndarray]:
        """Its candidates' logits, by branch."""
        span = self.span(question)
        return {branch: logits[span] for branch, logits in self.branches.items()}

    def winners(self, coefficients: np.ndarray) -> np.ndarray:
        """Where each question's chosen candidate stands among all. The first wins a tie."""
        # In float32 and in live decoding's order, so that even the rounding is the same.
        with np.errstate(over="ignore", invalid="ignore"):
            scales = Coefficients(*(column.repeat(self.counts) for column in coefficients.T.astype(np.float32)))
            fused = fuse(self.branches, scales)
        best = np.maximum.reduceat(fused, self.starts)
        if not np.isfinite(best).all():
            raise InputError("These coefficients are too large: the fused logits are not finite.")
        places = np.flatnonzero(fused == best.repeat(self.counts))
        return places[np.searchsorted(places, self.starts)]


class StoredLogits(Candidates):
    """The first token's candidates, by ascending id. Row i is record i of the table, which holds successes only.

    `forced` are the rows that are scored as a forced choice, and `choices` has the logits of their letters.
    """

    def __init__(self, table: pa.Table, forced: np.ndarray, missing_modality: str | None) -> None:
        lists = {name: table[name].combine_chunks() for name in ("tokens", "texts", *BRANCHES)}
        branches = {branch: lists[branch].flatten().to_numpy() for branch in BRANCHES}
        super().__init__(lists["tokens"].value_lengths().to_numpy(), branches)
        self.tokens, self._texts = lists["tokens"].flatten().to_numpy(), lists["texts"].flatten()

        choices = table["choice_logits"].take(forced).combine_chunks()
        by_branch = choices.flatten().flatten().to_numpy().reshape(-1, len(BRANCHES)).T
        self.forced = forced
        self.choices = Candidates(choices.value_lengths().to_numpy(), dict(zip(BRANCHES, by_branch, strict=True)))

        self._word_logits, self._missing_modality = table["modality_logits"].to_pylist(), missing_modality
        self._weights: dict[int, np.ndarray] = {}

    @property
    def queries(self) -> int:
        """How many wordings of the modality query every question has."""
        return min(map(len, self._word_logits), default=1)

    def weights(self, query: int) -> np.ndarray:
        """[question, 3], from the same function as in live decoding."""
        if query not in self._weights:
            if any(len(logits) <= query for logits in self._word_logits):
                raise InputError(f"Query {query} is recorded for only some questions. Finish recording the run.")
            rows = [modality_weights(logits[query], self._missing_modality) for logits in self._word_logits]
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

    def forced_choices(self, coefficients: np.ndarray) -> np.ndarray:
        """For each of `forced`, which option wins, from 0."""
        return self.choices.winners(coefficients[self.forced]) - self.choices.starts

    def texts(self, places: np.ndarray) -> np.ndarray:
        return self._texts.take(places).to_numpy(zero_copy_only=False)
