"""What a run is recorded with, and whether a new recording may join it. Free of torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from madlib.benchmarks import find_benchmark
from madlib.errors import InputError
from madlib.extraction import QUERIES
from madlib.fusion import GAMMA
from madlib.hub import model_source, named_commit
from madlib.media.clip import READERS
from madlib.options import ALPHAS, answer_key, check_dtype, choose_method
from madlib.runs.migration import PROTOCOL
from madlib.runs.store import Store

if TYPE_CHECKING:
    from madlib.model import Model

# A run may gain these. Any other setting must stay as it was.
GROWING = ("queries", "generated", "environments")

Settings = dict[str, Any]


@dataclass(frozen=True)
class RecordOptions:
    """The keywords of `madlib.record`, beside those of `madlib.load`."""

    groups: Sequence[str] | None = None
    limit: int | None = None
    methods: Sequence[str] = ("base", "mad")
    gammas: Sequence[float] = (GAMMA,)
    queries: int | Sequence[str] = 1
    distortion: str = "removal"
    avcd_alpha: float | None = None
    window: float | None = None
    reader: str = READERS[0]
    allow_missing: bool = False
    retry: bool = True
    timeout: float = 120.0

    def __post_init__(self) -> None:
        if isinstance(self.methods, str) or not all(isinstance(method, str) for method in self.methods):
            raise InputError("methods must be a list of names. A rule of your own is given to Run.predict later.")
        if isinstance(self.gammas, Real):
            raise InputError("gammas must be a list of numbers.")
        for method in self.methods:
            for gamma in self.gammas:
                choose_method(method, gamma)
        choose_method("vcd", distortion=self.distortion, alpha=self.avcd_alpha)
        if self.reader not in READERS:
            raise InputError(f"Unknown reader {self.reader!r}. Choose from {', '.join(READERS)}.")
        for name, kind in (("limit", Integral), ("window", Real), ("timeout", Real)):
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, kind) and 0 < float(value) < math.inf
            ):
                raise InputError(f"{name} must be a {'whole ' * (kind is Integral)}number above 0, not {value!r}.")
        if isinstance(self.queries, str) or not self.wordings or not all(isinstance(q, str) for q in self.wordings):
            raise InputError(f"queries must be a number from 1 to {len(QUERIES)}, or a list of wordings.")

    @property
    def wordings(self) -> list[str]:
        if isinstance(self.queries, int):
            return list(QUERIES[: self.queries]) if 0 < self.queries <= len(QUERIES) else []
        return list(self.queries)

    def settings(self, benchmark: str) -> Settings:
        defaults = find_benchmark(benchmark)
        alpha = next(value for value in (self.avcd_alpha, defaults.avcd_alpha, ALPHAS["avcd"]) if value is not None)
        return {
            "benchmark": benchmark,
            "distortion": self.distortion,
            "window": self.window or defaults.window,
            "reader": self.reader,
            "forced_choice": True,
            "alphas": ALPHAS | {"avcd": alpha},
            "queries": self.wordings,
            "generated": [list(answer_key(method, gamma)) for method in self.methods for gamma in self.gammas],
        }


def model_identity(store: Store, name: str, options: dict[str, Any], loaded: "Model | None" = None) -> Settings:
    """As much as is known of which model this is. Before it is loaded, that may be no more than its name."""
    if Path(source := model_source(name)).is_dir():
        revision: str | None = store.digests().of_checkpoint(Path(source))
    else:
        revision = loaded.commit if loaded else named_commit(name, options.get("revision"), options.get("cache_dir"))
    dtype = check_dtype(options.get("dtype"))
    known = {key: value for key, value in (("revision", revision), ("dtype", dtype)) if value}
    return {"model": name, **known, **(loaded.describe() if loaded else {})}


def continued(store: Store, settings: Settings) -> Settings:
    """The run's settings once these join it, or a refusal that names the difference. Nothing is written."""
    before = store.settings() if store.exists else {}
    if before:
        _check_same(store.folder, before, settings)
    merged = settings | before
    for name in GROWING:
        items = [*before.get(name, ()), *settings.get(name, ())]
        merged[name] = [item for index, item in enumerate(items) if item not in items[:index]]
    return merged


def _check_same(folder: Path, before: Settings, now: Settings) -> None:
    remedy = "Use the same settings, or record into another folder (--out, or --runs for `madlib reproduce`)."
    if "revision" in now:  # the same weights under another name, as after a folder is moved, are the same model
        same_model = now["revision"] == before.get("revision")
    else:  # its files are not here, as when a run has been copied from a cluster
        parts = Path(now["model"]).parts
        same_model = Path(before["model"]).parts[-len(parts) :] == parts
    ignored = [*GROWING, *PROTOCOL, "model"] if same_model else [*GROWING, *PROTOCOL]
    for name in now:
        if name not in ignored and before.get(name) != now[name]:
            raise InputError(f"{folder} was recorded with {name} {before.get(name)!r}, not {now[name]!r}. {remedy}")
