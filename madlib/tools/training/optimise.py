"""The one optimisation loop of the demo's training."""

from collections.abc import Callable, Iterable

import torch
from tqdm.auto import trange


def optimise(
    title: str, parameters: Iterable[torch.nn.Parameter], next_loss: Callable[[], torch.Tensor], steps: int, rate: float
) -> None:
    """AdamW, with a short warm-up and a linear decay over the last two fifths."""
    parameters = list(parameters)
    optimiser = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda i: min((i + 1) / 100, 1, 2.5 * (1 - i / steps)))
    for _ in (progress := trange(steps, desc=title, mininterval=2)):
        loss = next_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
