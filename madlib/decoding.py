"""The one decoding loop: assess the question, turn the weights into coefficients, and fuse the branches greedily."""

import math
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor

from madlib.answer import Choice, Step
from madlib.errors import InputError
from madlib.extraction import assessment_prompt
from madlib.fusion import Coefficients, fuse
from madlib.models.adapter import Adapter, PreparedClip
from madlib.models.packed import Feed
from madlib.models.prompt import Prompt

# Yields the next token's logits, [vocab] for each branch that was run and for "fused", and is sent the chosen token.
LogitSource = Generator[dict[str, Tensor], int, None]


def assess(adapter: Adapter, clip: PreparedClip, question: str, queries: Sequence[str]) -> list[list[float]]:
    """The logits that Eq. 6 takes, for each wording of the query, on the prefix that the av branch goes on to use."""
    prompt = clip.prompts["av"]
    feeds = [Feed(prompt.prefix, 0, prompt.suffix(assessment_prompt(question, query))) for query in queries]
    word_logits = adapter.decoder.advance(feeds)[:, adapter.modality_tokens].tolist()
    check_finite(all(math.isfinite(logit) for logits in word_logits for logit in logits))
    return word_logits


def fused_branches(
    adapter: Adapter, prompts: dict[str, Prompt], question: str, coefficients: Coefficients, also: Sequence[str] = ()
) -> LogitSource:
    """Each token costs one forward for all the branches that have a coefficient, and those in `also`."""
    used = [branch for branch, scale in coefficients._asdict().items() if scale or branch in also]
    distinct = list(dict.fromkeys(prompts[branch] for branch in used))
    rows = {branch: distinct.index(prompt) for branch, prompt in prompts.items() if prompt in distinct}
    feeds = [Feed(prompt.prefix, 0, prompt.suffix(question)) for prompt in distinct]
    while True:
        logits = adapter.decoder.advance(feeds)
        branch_logits = {branch: logits[row] for branch, row in rows.items()}
        weighted = {branch: values for branch, values in branch_logits.items() if getattr(coefficients, branch)}
        token = yield {**branch_logits, "fused": fuse(weighted, coefficients)}
        feeds = [feed.then(token) for feed in feeds]


def decode(adapter: Adapter, source: LogitSource, plausibility: float, keep_logits: bool) -> Iterator[Step]:
    """Yield tokens up to and including the end token. Each is computed only when it is asked for."""
    logits = next(source)
    while True:
        uncut = logits["fused"]
        if plausibility:
            logits["fused"] = bar_implausible(uncut, logits["av"], plausibility)
        choices = dict(zip(logits, _choices(adapter, torch.stack(list(logits.values()))), strict=True))
        chosen = choices.pop("fused")
        kept = {name: values.cpu().numpy() for name, values in logits.items() if keep_logits}
        yield Step(chosen, choices, kept, uncut.cpu().numpy() if kept and plausibility else kept.get("fused"))
        if chosen.token in adapter.end_tokens:
            return
        logits = source.send(chosen.token)


def bar_implausible(fused: Tensor, plain: Tensor, cutoff: float) -> Tensor:
    """Bar tokens that plain decoding finds less than `cutoff` times as likely as its favourite."""
    return fused.masked_fill(plain < plain.max() + math.log(cutoff), -math.inf)


def check_finite(finite: bool) -> None:
    if not finite:
        raise InputError("The model's logits are not finite. Load it as bfloat16 or float32, and check its weights.")


def _choices(adapter: Adapter, logits: Tensor) -> list[Choice]:
    """Each row's favourite, the lowest id in a tie. The one transfer here is the step's only wait for a GPU."""
    best, tokens = logits.max(dim=-1)
    ids, probabilities = torch.stack([tokens.float(), (best - logits.logsumexp(dim=-1)).exp()]).tolist()
    check_finite(all(map(math.isfinite, probabilities)))
    return [Choice(int(i), adapter.tokenizer.decode([int(i)]), p) for i, p in zip(ids, probabilities, strict=True)]
