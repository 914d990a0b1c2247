"""The defaults and limits of a question's options. Free of torch, so that a mistake is refused before a model loads."""

import math
from numbers import Integral, Real

from madlib.errors import InputError

DEFAULT_MODEL = "Qwen/Qwen2.5-Omni-7B"
MAX_NEW_TOKENS = 128
YES_NO_INSTRUCTION = " Answer only 'Yes' or 'No'. Do not include any explanation."  # the paper's; `ask` never adds it


def check_options(question: object, gamma: object, max_new_tokens: object, plausibility: object) -> None:
    if not isinstance(question, str) or not question.strip():
        raise InputError(f"The question must be some text, not {question!r}.")
    if not isinstance(gamma, Real) or not math.isfinite(gamma):
        raise InputError(f"gamma must be a finite number, not {gamma!r}.")
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be a whole number, 1 or more, not {max_new_tokens!r}.")
    if not isinstance(plausibility, Real) or not 0 <= float(plausibility) <= 1:
        raise InputError(f"plausibility must be between 0 and 1, not {plausibility!r}.")
