"""The defaults and limits of a question's options. Free of torch, so that a mistake is refused before a model loads."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

from madlib.distortion import DISTORTIONS
from madlib.errors import InputError, check_unicode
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
WITHOUT_WEIGHTS = ("base", "uniform", *ALPHAS)  # so the wording of the modality query is nothing to them

AnswerKey = tuple[str, float | None]  # a method, and its gamma if it takes one

logger = logging.getLogger("madlib")


@dataclass(frozen=True)
class Method:
    """A way to decode, with its options checked and its defaults filled in."""

    name: str
    rule: Rule | None  # None for AVCD, which is more than a rule
    gamma: float
    distortion: str
    plausibility: float
    alpha: float | None  # of the methods that take it in place of gamma


def choose_method(
    method: str | Rule,
    gamma: float = GAMMA,
    distortion: str | None = None,
    plausibility: float | None = None,
    alpha: float | None = None,
) -> Method:
    check_method(method)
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
    if known == "avcd" and distortion not in (None, "removal"):
        raise InputError("avcd takes no distortion: it silences attention, and has no branches that lack a stream.")
    strength = ALPHAS.get(known, 0.0) if alpha is None else alpha
    rules: dict[str, Rule] = {
        **RULES,
        "vcd-extended": partial(vcd_extended, alpha=strength),
        "vcd": partial(vcd, alpha=strength),
    }
    return Method(
        name=method_name(method),
        rule=rules.get(method) if isinstance(method, str) else method,
        gamma=float(gamma),
        distortion=distortion or ("noise" if known == "vcd" else "removal"),
        plausibility=PLAUSIBILITY.get(known, 0.0) if plausibility is None else plausibility,
        alpha=strength if known in ALPHAS else None,
    )


def check_method(method: object) -> None:
    if not callable(method) and not (isinstance(method, str) and method in METHODS):
        raise InputError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")


def check_all_used(method: Method, gamma: float, every_branch: bool = False) -> None:
    """For one question. A table of several methods gives the same gamma to them all."""
    if every_branch and not method.rule:
        raise InputError(f"{method.name} has none of the four branches, so it takes no every_branch.")
    if method.alpha is not None and gamma != GAMMA:
        logger.warning("%s takes no gamma. Its strength is alpha, which is %g here.", method.name, method.alpha)


def method_name(method: str | Rule) -> str:
    """A partial function goes by its arguments too, as in vcd_extended(alpha=1)."""
    if isinstance(method, partial) and not hasattr(method, "__name__"):
        arguments = [*map(repr, method.args), *(f"{name}={value!r}" for name, value in method.keywords.items())]
        return f"{method_name(method.func)}({', '.join(arguments)})"
    return method if isinstance(method, str) else getattr(method, "__name__", type(method).__name__)


def named_methods(methods: Any) -> dict[str, Any]:
    """A mapping as it is, or some methods each under its own name. A number tells namesakes apart."""
    if isinstance(methods, Mapping):
        return dict(methods)
    listed = [methods] if isinstance(methods, str) or callable(methods) else list(methods)
    # A function of the user's must not pass for the built-in method whose name it has.
    named, uses = {}, Counter(METHODS)
    for method in listed:
        check_method(method)
        name = method_name(method)
        if not isinstance(method, str) and RULES.get(name) is not method:
            uses[name] += 1
            name += f" ({uses[name]})" * (uses[name] > 1)
        named[name] = method
    return named


def answer_key(method: str, gamma: float) -> AnswerKey:
    return method, None if method in WITHOUT_GAMMA else float(gamma)


def check_question(question: object, max_new_tokens: object) -> None:
    if not isinstance(question, str) or not question.strip():
        raise InputError(f"The question must be some text, not {question!r}.")
    if len(question) > LONGEST_QUESTION:
        raise InputError(f"The question has {len(question):,} characters; the limit is {LONGEST_QUESTION:,}.")
    check_unicode(question, "The question")
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be a whole number, 1 or more, not {max_new_tokens!r}.")


def check_dtype(dtype: object) -> str | None:
    """The name of a dtype that is given by name or as torch's own. None if the choice is left to madlib."""
    if dtype in (None, "auto"):
        return None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise InputError(f"Unknown dtype {dtype!r}. Choose from {', '.join(DTYPES)}.")
    return name
