"""The one decoding loop. `ask` and `record` both answer through it."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from madlib.common.errors import InputError
from madlib.decoding.answer import Answer, Choice, Step
from madlib.decoding.logits import Logits
from madlib.decoding.method import Method
from madlib.decoding.request import Request
from madlib.decoding.sampling import Sampler
from madlib.options import Sampling


def generate(
    request: Request,
    method: Method,
    max_new_tokens: int,
    sampling: Sampling = Sampling(),
    keep_logits: bool = False,
    stream: Callable[[str], object] | None = None,
) -> Answer:
    """Choose tokens from the method's logits until the end token."""
    adapter, weights = request.adapter, request.weights
    sampler = Sampler(sampling, request)
    tokens: list[int] = []
    steps: list[Step] = []
    streamed = 0

    for yielded in islice(method.logits(request, tokens), max_new_tokens):
        logits = _checked(yielded, method)
        fused = logits.fused if logits.barred is None else logits.fused.masked_fill(logits.barred, -math.inf)
        branches = dict(logits.branches)
        if method.plausibility:
            if "av" not in branches:
                branches |= request.branch_logits(tokens, ["av"])
            fused = bar_implausible(fused, branches["av"], method.plausibility)
        fused = sampler.process(fused, tokens)

        *favourites, chosen = _favourites(request, method, [*branches.values(), fused])
        if sampling.samples:
            chosen = _choice(request, *sampler.draw(fused))
        kept = {name: values.cpu().numpy() for name, values in (branches | {"fused": fused}).items() if keep_logits}
        uncut = logits.fused.cpu().numpy() if keep_logits else None
        steps.append(Step(chosen, dict(zip(branches, favourites, strict=True)), kept, uncut))
        tokens.append(chosen.token)

        # A character may take several tokens, and is held back until it is whole.
        if stream and (piece := adapter.text(tokens).rstrip("\ufffd")[streamed:]):
            stream(piece)
            streamed += len(piece)
        if chosen.token in adapter.end_tokens:
            break

    if not steps:
        raise InputError(f"The method {method.name} yielded no logits.")
    text = adapter.text(tokens)
    if stream and text[streamed:]:
        stream(text[streamed:])
    return Answer(
        text=text,
        weights=weights,
        method=method.name,
        gamma=method.gamma,
        alpha=getattr(method, "alpha", None),
        finished=tokens[-1] in adapter.end_tokens,
        coefficients=logits.coefficients,
        given=request.given,
        steps=steps,
    )


def bar_implausible(fused: Tensor, plain: Tensor, cutoff: float) -> Tensor:
    """Bar tokens that plain decoding finds less than `cutoff` times as likely as its favourite."""
    return fused.masked_fill(plain < plain.max() + math.log(cutoff), -math.inf)


def _checked(yielded: Tensor | Logits, method: Method) -> Logits:
    logits = yielded if isinstance(yielded, Logits) else Logits(yielded)
    if not isinstance(logits.fused, Tensor) or logits.fused.ndim != 1:
        found = list(logits.fused.shape) if isinstance(logits.fused, Tensor) else type(logits.fused).__name__
        raise InputError(f"The method {method.name} must yield a tensor of logits, [vocab], not {found}.")
    return replace(logits, fused=logits.fused.float())


def _favourites(request: Request, method: Method, rows: list[Tensor]) -> list[Choice]:
    """Each row's likeliest token, the lowest id in a tie. The one transfer here is a step's only wait for a GPU."""
    logits = torch.stack(rows).float()
    best, tokens = logits.max(dim=-1)
    ids, probabilities = torch.stack([tokens.float(), (best - logits.logsumexp(dim=-1)).exp()]).tolist()
    if not all(map(math.isfinite, probabilities)):
        raise InputError(f"The logits of {method.name} are not finite. Check the method, and the model's dtype.")
    return [_choice(request, int(token), p) for token, p in zip(ids, probabilities, strict=True)]


def _choice(request: Request, token: int, probability: float) -> Choice:
    return Choice(token, request.tokenizer.decode([token]), probability)
