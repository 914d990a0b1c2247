"""The defaults and limits of a question's options. Free of torch, so that a mistake is refused before a model loads."""

import math
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real

from madlib.distortion import DISTORTIONS
from madlib.errors import InputError
from madlib.fusion import GAMMA, RULES, VCD_EXTENDED_ALPHA, Rule, vcd, vcd_extended

DEFAULT_MODEL = "Qwen/Qwen2.5-Omni-7B"
DTYPES = ("float32", "bfloat16", "float16")
MAX_NEW_TOKENS = 128
LONGEST_QUESTION = 1_000_000  # characters: more than any context holds, and few enough to tokenise at once
# The benchmark readers add these, the same for every method; `ask` never does. The first is the paper's.
YES_NO_INSTRUCTION = " Answer only 'Yes' or 'No'. Do not include any explanation."
LETTER_INSTRUCTION = "\nAnswer with the option's letter only."
PHRASE_INSTRUCTION = " Answer with one word or a short phrase only."

# These two bar implausible tokens and run passes of their own, so four stored branches cannot replay them.
PLAUSIBILITY = {"vcd": 0.1, "avcd": 0.2}
ALPHAS = {"vcd-extended": VCD_EXTENDED_ALPHA, "vcd": 1.0, "avcd": 0.5}
METHODS = (*RULES, *PLAUSIBILITY)
WITHOUT_GAMMA = ("base", "single-stream", *ALPHAS)

AnswerKey = tuple[str, float | None]  # a method, and its gamma if it takes one


@dataclass(frozen=True)
class Method:
    """A way to decode, with its options checked and its defaults filled in."""

    name: str
    rule: Rule
    gamma: float
    distortion: str
    plausibility: float
    avcd_alpha: float | None  # set for AVCD, which is more than a rule


def choose_method(
    method: str | Rule,
    gamma: float = GAMMA,
    distortion: str | None = None,
    plausibility: float | None = None,
    alpha: float | None = None,
) -> Method:
    if not callable(method) and method not in METHODS:
        raise InputError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")
    if distortion not in (None, *DISTORTIONS):
        raise InputError(f"Unknown distortion {distortion!r}. Choose from {', '.join(DISTORTIONS)}.")
    for option, value in (("gamma", gamma), ("alpha", alpha or 0)):
        if not isinstance(value, Real) or not math.isfinite(value):
            raise InputError(f"{option} must be a finite number, not {value!r}.")
    if plausibility is not None and not (isinstance(plausibility, Real) and 0 <= float(plausibility) <= 1):
        raise InputError(f"plausibility must be between 0 and 1, not {plausibility!r}.")
    known = method if isinstance(method, str) else ""
    if alpha is not None and known not in ALPHAS:
        raise InputError(f"alpha is the strength of {', '.join(ALPHAS)}; other methods take gamma.")
    strength = ALPHAS.get(known, 0.0) if alpha is None else alpha
    rules: dict[str, Rule] = {
        **RULES,
        "vcd-extended": partial(vcd_extended, alpha=strength),
        "vcd": partial(vcd, alpha=strength),
        "avcd": RULES["base"],
    }
    return Method(
        name=known or getattr(method, "__name__", "custom"),
        rule=rules[method] if isinstance(method, str) else method,
        gamma=float(gamma),
        distortion=distortion or ("noise" if known == "vcd" else "removal"),
        plausibility=PLAUSIBILITY.get(known, 0.0) if plausibility is None else plausibility,
        avcd_alpha=strength if known == "avcd" else None,
    )


def answer_key(method: str, gamma: float) -> AnswerKey:
    return method, None if method in WITHOUT_GAMMA else float(gamma)


def check_question(question: object, max_new_tokens: object) -> None:
    if not isinstance(question, str) or not question.strip():
        raise InputError(f"The question must be some text, not {question!r}.")
    if len(question) > LONGEST_QUESTION:
        raise InputError(f"The question has {len(question):,} characters; the limit is {LONGEST_QUESTION:,}.")
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be a whole number, 1 or more, not {max_new_tokens!r}.")


def check_dtype(dtype: object) -> str | None:
    """The name of a dtype that is given by name or as torch's own. None if the choice is left to madlib."""
    if dtype in (None, "auto"):
        return None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise InputError(f"Unknown dtype {dtype!r}. Choose from {', '.join(DTYPES)}.")
    return name
