"""A training aid, thrown away afterwards, without which yes/no answers stay at chance for thousands of steps."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, rms_norm

from madlib.adapters.adapter import Adapter
from madlib.demo.world import COLOURS, THINGS, Scene

FACTS = {"seen": list(THINGS), "heard": list(THINGS), "colour": list(COLOURS)}


class WordProbe(torch.nn.Module):
    """At each word for a thing or a colour, reads off what is truly there and whether the word names it."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        width = adapter.network.config.text_config.hidden_size
        self._heads = torch.nn.ModuleList(torch.nn.Linear(width, 1 + len(names)) for names in FACTS.values())
        self._words = [
            torch.tensor([adapter.tokenizer.encode(f" {name}")[0] for name in names]) for names in FACTS.values()
        ]

    def loss(self, hidden: Tensor, tokens: Tensor, scenes: Sequence[Scene]) -> Tensor:
        total = hidden.new_zeros(())
        for (fact, names), head, words in zip(FACTS.items(), self._heads, self._words, strict=True):
            truth = torch.tensor([names.index(value) if (value := getattr(scene, fact)) else -1 for scene in scenes])
            rows, columns = (torch.isin(tokens, words) & (truth[:, None] >= 0)).nonzero(as_tuple=True)
            if len(rows):
                logits = head(rms_norm(hidden[rows, columns], hidden.shape[-1:]))
                named = (tokens[rows, columns] == words[truth[rows]]).float()
                total = total + binary_cross_entropy_with_logits(logits[:, 0], named)
                total = total + 0.3 * cross_entropy(logits[:, 1:], truth[rows])
        return total
