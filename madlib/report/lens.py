"""The logit lens: what each layer would answer, in each of the passes that the methods compare."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from madlib.decoding.evidence import choice_logits
from madlib.decoding.method import Method
from madlib.distortion import BRANCHES
from madlib.media import Clip, PathLike
from madlib.methods.secret import bar_question
from madlib.report.style import BRANCH_LABELS
from madlib.runs.calibration import softmax

if TYPE_CHECKING:
    from torch import Tensor

    from madlib.decoding.request import Request
    from madlib.model import Model


def logit_lens(
    model: "Model", clip: PathLike | Clip, question: str, choices: Sequence[str], **options: Any
) -> pd.DataFrame:
    """Each choice's share after each number of `layers`, with the final norm, for each `pass`. Options are `ask`'s.

    The passes are the four branches and, as in SECRET, `av` with the question's rows barred from each stream.
    """
    shares = {}

    class Lens(Method):
        def logits(self, request: "Request", tokens: list[int]) -> "Iterator[Tensor]":
            import torch

            states = defaultdict(list)

            def keep(label: str, layer: int, rows: "Tensor") -> None:
                states[label].append(rows[-1].cpu())

            branches = [request.branch(name, on_layer=partial(keep, BRANCH_LABELS[name])) for name in BRANCHES]
            if len(request.given.streams) == 2:
                for stream in request.given.streams:
                    mask = partial(bar_question, getattr(branches[0], stream))
                    label = f"question barred from {stream}"
                    branches.append(request.branch("av", on_mask=mask, on_layer=partial(keep, label)))
            plain = request.forward(branches)[0]
            for label, layers in states.items():
                logits = request.output_head(torch.stack(layers).to(plain.device), norm=True).cpu().numpy()
                by_layer = softmax(np.transpose(choice_logits(logits, request.choice_tokens)))
                shares[label] = pd.DataFrame(by_layer, range(1, len(layers) + 1), list(choices))
            yield plain

    model.ask(clip, question, method=Lens(), choices=tuple(choices), max_new_tokens=1, **options)
    return pd.concat(shares, names=["pass", "layers"]).reset_index()
