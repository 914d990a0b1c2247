"""The parameters that every notebook has, and what they need recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from madlib.common.errors import InputError
from madlib.common.hub import check_dtype
from madlib.extraction import QUERIES
from madlib.fusion import GAMMA
from madlib.methods import METHODS, as_method
from madlib.runs.settings import RecordOptions

DEMO = "demo"
# These take passes of their own, so each is recorded only if a notebook's parameter of its name is true.
BASELINES = tuple(name for name, method in METHODS.items() if method.is_slow)


@dataclass(frozen=True)
class StudyOptions:
    """The parameters that every notebook has. One left as None is taken from the earlier runs, if any."""

    model_name: str = DEMO
    data_folder: str = ""
    runs_folder: str = "runs"
    limit: int | None = None
    device: str | None = None
    dtype: str | None = None
    device_map: str | None = None
    revision: str | None = None
    window: float | None = None
    distortion: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            # Papermill's -p turns 01162 into a number; its -r does not.
            if name not in ("limit", "window") and not isinstance(value, str | None):
                raise InputError(f"{name} must be text, not {value!r}.")
        RecordOptions(limit=self.limit, window=self.window, distortion=self.distortion or "removal")
        check_dtype(self.dtype)

    @classmethod
    def among(cls, parameters: Mapping[str, Any]) -> "StudyOptions":
        return cls(**{field.name: parameters[field.name] for field in fields(cls) if field.name in parameters})


class Need(NamedTuple):
    """What is wanted of one run."""

    benchmark: str
    queries: int = 1
    gammas: tuple[float, ...] = (GAMMA,)  # for answers of several tokens
    methods: tuple[str, ...] = ("base", "mad")
    table: str = ""  # the user's own, if the benchmark is "table"


def asked_baselines(parameters: Mapping[str, Any]) -> list[str]:
    return [name for name in BASELINES if parameters.get(name)]


def asked_methods(parameters: Mapping[str, Any]) -> list[str]:
    """What a notebook has recorded beside `base` and `mad`."""
    return [as_method(name).name for name in parameters.get("successors", "").split()] + asked_baselines(parameters)


def benchmark_needs(benchmarks: Sequence[str], gamma: float, methods: Sequence[str]) -> list[Need]:
    """What a notebook needs of each benchmark. One that has `modality` compares all the query's wordings."""
    queries = len(QUERIES) if "modality" in benchmarks else 1
    return [Need(name, queries, (gamma,), ("base", "mad", *methods)) for name in benchmarks]
