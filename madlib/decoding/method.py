"""What a decoding method is. Free of torch, so that replay and `--help` can list the methods."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from inspect import getattr_static, signature
from numbers import Real
from types import FunctionType
from typing import TYPE_CHECKING, Any, Self

from madlib.common.errors import InputError
from madlib.options import Sampling, check_distortion

if TYPE_CHECKING:
    from torch import Tensor

    from madlib.adapters.adapter import Adapter
    from madlib.decoding.logits import Logits
    from madlib.decoding.request import Request

# The attributes of a method that are not options.
DESCRIPTION = (
    *("name", "model_types", "needs_positions", "uses_weights"),
    *("title", "colour", "is_slow", "benchmark_alphas", "takes_arrays"),
)
BEHAVIOUR = FunctionType | classmethod | staticmethod | property
SHOWN = Real | str | list | tuple  # the kinds of option in a repr


class Method(ABC):
    """A way to decode. Subclass it, define `logits`, and give an instance wherever a method's name goes.

    Its options are class attributes with defaults, and an instance takes them as keywords. These have a meaning:

    - `name`: in answers, runs and tables. The default is the class's.
    - `gamma`: its strength, if it takes the `gamma` of `ask`, `record` and `score`.
    - `plausibility`: bars tokens that plain decoding finds less than this times as likely as its favourite.
    - `distortion`: if it has this option and leaves it as None, a run gives it the run's own.
    - `model_types`: the families that it works on, by the `model_type` of their config. None is any.
    - `needs_positions`: True if it reads `branch.video` or `branch.audio`. A model that hides them is refused.
    - `uses_weights`: False if the wording of the modality query cannot change its answers.
    - `benchmark_alphas`: of a built-in method, its `alpha` on the benchmarks where that is not the default.
    - `is_slow`: True if a built-in method has prefills or passes of its own, so that `reproduce` records it last.
    - `title`, `colour`: of a built-in method in tables and figures.
    """

    name: str
    gamma: float | None = None
    plausibility: float = 0.0
    model_types: Sequence[str] | None = None
    needs_positions = False
    uses_weights = True
    is_slow = False
    benchmark_alphas: Mapping[str, float] = {}
    title = ""
    colour = "black"

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(self, **options: Any) -> None:
        self._set_options(options)

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in vars(self).items() if isinstance(value, SHOWN))
        return f"{type(self).__name__}({', '.join(options)})"

    @abstractmethod
    def logits(self, request: "Request", tokens: list[int]) -> "Iterator[Tensor | Logits]":
        """Yield the next token's logits, [vocab], without end. By each resumption, `tokens` has gained that token.

        Keep any state in local variables: one instance answers many questions.
        """

    @property
    def replayable(self) -> bool:
        """Whether a run can work out a one-token answer from its stored logits. If not, every answer is generated."""
        return False

    def with_options(self, **options: Any) -> Self:
        """A copy with other options. One given as None stays as it is, and so does a `gamma` that it does not take."""
        options = {name: value for name, value in options.items() if value is not None}
        if self.gamma is None:
            _check_finite("gamma", options.pop("gamma", 0))
        changed = copy(self)
        arguments = {name: getattr(self, name) for name in signature(type(self)).parameters if hasattr(self, name)}
        if any(options.get(name, value) is not value for name, value in arguments.items()):
            # A subclass's own __init__ may derive other attributes from this one.
            type(self).__init__(changed, **{name: options.get(name, value) for name, value in arguments.items()})
        changed._set_options(options)
        return changed

    def check_model(self, adapter: "Adapter") -> None:
        """Refuse a model that it does not work on."""
        if self.needs_positions and adapter.hides_positions:
            raise InputError(f"{self.name} needs the positions of the media, and this model's config hides them.")
        if self.model_types is not None and adapter.model_type not in self.model_types:
            raise InputError(f"{self.name} is available only for models of the type {' or '.join(self.model_types)}.")

    def _option_names(self) -> list[str]:
        names = (name for name in dir(self) if not name.startswith("_") and name not in DESCRIPTION)
        return [name for name in names if not isinstance(getattr_static(self, name), BEHAVIOUR)]

    def _set_options(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            if not hasattr(self, name):
                raise InputError(f"{self.name} takes no {name}. Its options are {', '.join(self._option_names())}.")
            if isinstance(getattr(self, name), float):
                value = _check_finite(name, value)
            object.__setattr__(self, name, value)  # also on a frozen dataclass
        if not 0 <= self.plausibility <= 1:
            raise InputError(f"plausibility must be between 0 and 1, not {self.plausibility!r}.")
        if (distortion := getattr(self, "distortion", None)) is not None:
            check_distortion(distortion)


def can_share(method: Method, sampling: Sampling) -> bool:
    """Rules and built-in methods can share forwards. A user's class or processor may hold state, so it runs alone."""
    return type(method).__module__.startswith("madlib.") and not sampling.processors


def _check_finite(name: str, value: object) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    return float(value)
