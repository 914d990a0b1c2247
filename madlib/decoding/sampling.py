"""Sampling and the repetition penalty, through transformers' logits processors."""

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from madlib.decoding.request import Request
from madlib.options import Sampling


class Sampler:
    """For one answer. The processors run in the order of transformers' `generate`."""

    def __init__(self, sampling: Sampling, request: Request) -> None:
        self._processors = LogitsProcessorList()
        if sampling.repetition_penalty:
            self._processors.append(RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
        self._processors += sampling.processors
        if sampling.temperature:
            self._processors.append(TemperatureLogitsWarper(float(sampling.temperature)))
        if sampling.top_k:
            self._processors.append(TopKLogitsWarper(int(sampling.top_k)))
        if sampling.top_p:
            self._processors.append(TopPLogitsWarper(sampling.top_p))
        self._prompt = torch.tensor([request.branch("av").all_tokens()]) if self._processors else None
        self._generator = None if sampling.seed is None else torch.Generator().manual_seed(int(sampling.seed))

    def process(self, logits: Tensor, tokens: list[int]) -> Tensor:
        if self._prompt is None:
            return logits
        input_ids = torch.cat([self._prompt, self._prompt.new_tensor([tokens])], dim=1)
        return self._processors(input_ids.to(logits.device), logits[None].clone())[0]

    def draw(self, logits: Tensor) -> tuple[int, float]:
        """A token and its probability. It is drawn on the CPU, so that a seed means the same on any device."""
        probabilities = logits.float().softmax(dim=-1).cpu()
        token = int(torch.multinomial(probabilities, 1, generator=self._generator))
        return token, float(probabilities[token])
