"""The one decoding loop: assess the question, turn the weights into coefficients, and fuse the branches greedily."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from madlib.answer import Choice, Step
from madlib.errors import InputError
from madlib.extraction import Weights, assessment_prompt, modality_weights
from madlib.fusion import Coefficients, fuse
from madlib.models.adapter import Adapter, PreparedClip
from madlib.models.packed import Feed


def assess(adapter: Adapter, clip: PreparedClip, question: str, query: str) -> Weights:
    """Eq. 6, on the prefix that the av branch goes on to use."""
    prompt = clip.prompts["av"]
    [logits] = adapter.decoder.advance([Feed(prompt.prefix, 0, prompt.suffix(assessment_prompt(question, query)))])
    word_logits = logits[adapter.modality_tokens].tolist()
    _check_finite(word_logits)
    return modality_weights(word_logits)


def decode(
    adapter: Adapter,
    clip: PreparedClip,
    question: str,
    coefficients: Coefficients,
    plausibility: float = 0.0,
    keep_logits: bool = False,
) -> Iterator[Step]:
    """Yield tokens up to and including the end token. Each costs one forward, made only when it is asked for."""
    used = [branch for branch, scale in coefficients._asdict().items() if scale or (branch == "av" and plausibility)]
    prompts = list(dict.fromkeys(clip.prompts[branch] for branch in used))
    rows = {branch: prompts.index(prompt) for branch, prompt in clip.prompts.items() if prompt in prompts}
    feeds = [Feed(prompt.prefix, 0, prompt.suffix(question)) for prompt in prompts]
    while True:
        logits = adapter.decoder.advance(feeds)
        branch_logits = {branch: logits[row] for branch, row in rows.items()}
        fused = fuse(branch_logits, coefficients)
        if plausibility:
            fused = bar_implausible(fused, branch_logits["av"], plausibility)
        *preferred, chosen = _choices(adapter, torch.cat([logits, fused[None]]))
        kept = {**branch_logits, "fused": fused} if keep_logits else {}
        yield Step(
            chosen,
            {branch: preferred[row] for branch, row in rows.items()},
            {name: values.cpu().numpy() for name, values in kept.items()},
        )
        if chosen.token in adapter.end_tokens:
            return
        feeds = [Feed(feed.prefix, feed.offset + len(feed.tokens), [chosen.token]) for feed in feeds]


def bar_implausible(fused: Tensor, plain: Tensor, cutoff: float) -> Tensor:
    """Bar tokens that plain decoding finds less than `cutoff` times as likely as its favourite."""
    return fused.masked_fill(plain < plain.max() + math.log(cutoff), -math.inf)


def _choices(adapter: Adapter, logits: Tensor) -> list[Choice]:
    """Each row's favourite, the lowest id in a tie. The one transfer here is the step's only wait for a GPU."""
    best, tokens = logits.max(dim=-1)
    ids, probabilities = torch.stack([tokens.float(), (best - logits.logsumexp(dim=-1)).exp()]).tolist()
    _check_finite(probabilities)
    return [Choice(int(i), adapter.tokenizer.decode([int(i)]), p) for i, p in zip(ids, probabilities, strict=True)]


def _check_finite(values: list[float]) -> None:
    if not all(map(math.isfinite, values)):
        raise InputError("The model's logits are not finite. Load it as bfloat16 or float32, and check its weights.")
