"""What a run is recorded with, and whether a new recording may join it. Free of torch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from madlib.benchmarks import find_benchmark
from madlib.benchmarks.question import Form
from madlib.common.errors import InputError, check_positive, check_whole
from madlib.common.hub import check_dtype, model_source, named_commit
from madlib.extraction import QUERIES
from madlib.media.files import READERS, check_reader
from madlib.methods import ALPHA_OPTIONS, METHODS, MethodLike, as_method
from madlib.options import Frames, Prompt, Sampling, check_groups
from madlib.runs.methods import RunMethod
from madlib.runs.migration import PROTOCOL
from madlib.runs.store import Store
from madlib.runs.versions import version

if TYPE_CHECKING:
    from madlib.model import Model

# A run may gain these. Any other setting must stay as it was.
GROWING = ("queries", "generated", "own_methods", "environments")

Settings = dict[str, Any]


@dataclass(frozen=True)
class RecordOptions:
    """The keywords of `madlib.record`, beside those of `madlib.load`."""

    groups: Sequence[str] | None = None
    limit: int | None = None
    methods: Sequence[MethodLike] = ("base", "mad")
    gammas: Sequence[float | None] = (None,)  # None is each method's own
    queries: int | Sequence[str] = 1
    distortion: str = "removal"
    alphas: Mapping[str, float] = field(default_factory=dict)
    plausibility: float | None = None
    prompt: Prompt = field(default_factory=Prompt)
    frames: Frames = field(default_factory=Frames)
    sampling: Sampling = field(default_factory=Sampling)
    window: float | None = None
    reader: str = READERS[0]
    allow_missing: bool = False
    retry: bool = True
    timeout: float = 120.0

    def __post_init__(self) -> None:
        for name in ("methods", "gammas"):
            if isinstance(values := getattr(self, name), str) or not hasattr(values, "__len__"):
                raise InputError(f"{name} must be a list, not {values!r}.")
        for method in self.methods:
            for gamma in self.gammas:
                as_method(method, gamma=gamma)
        as_method("mad", distortion=self.distortion, plausibility=self.plausibility)
        for name, alpha in self.alphas.items():
            as_method(name, alpha=alpha)

        check_groups(self.prompt, self.frames, self.sampling)
        if isinstance(self.prompt.instruction, Mapping) and (unknown := set(self.prompt.instruction) - set(Form)):
            raise InputError(f"There is no form {min(unknown)!r} to instruct. Choose from {', '.join(Form)}.")
        check_reader(self.reader)
        check_whole(limit=self.limit)
        check_positive(window=self.window, timeout=self.timeout)
        if isinstance(self.queries, str) or not self.wordings or not all(isinstance(q, str) for q in self.wordings):
            raise InputError(f"queries must be a number from 1 to {len(QUERIES)}, or a list of wordings.")

    @classmethod
    def taken_from(cls, keywords: dict[str, Any]) -> "RecordOptions":
        """Remove our options from the keywords, which leaves those of `madlib.load`."""
        ours = {name: keywords.pop(name) for name in OPTIONS if name in keywords}
        alphas = {method: ours.pop(name, None) for name, method in ALPHA_OPTIONS.items()}
        return cls(**ours, alphas={method: alpha for method, alpha in alphas.items() if alpha is not None})

    @property
    def wordings(self) -> list[str]:
        if isinstance(self.queries, int):
            return list(QUERIES[: self.queries]) if 0 < self.queries <= len(QUERIES) else []
        return list(self.queries)

    def run_methods(self, settings: Settings) -> list[RunMethod]:
        return [RunMethod(method, gamma, settings) for method in self.methods for gamma in self.gammas]

    def settings(self, benchmark: str) -> Settings:
        alphas = {}
        for name in ALPHA_OPTIONS.values():
            method: Any = METHODS[name]
            alphas[name] = method.benchmark_alphas.get(benchmark, method.alpha)
        processors = tuple(f"{type(each).__name__} {version(each)}" for each in self.sampling.processors)
        settings: Settings = {
            "benchmark": benchmark,
            "distortion": self.distortion,
            "window": self.window or find_benchmark(benchmark).window,
            "reader": self.reader,
            "forced_choice": self.sampling.is_greedy,  # or sampling would not reach a letter question's score
            "alphas": alphas | dict(self.alphas),
            "plausibility": self.plausibility,
            "prompt": _given(vars(self.prompt)),
            "frames": _given(vars(self.frames)),
            "sampling": {} if self.sampling.is_greedy else _given(vars(self.sampling) | {"processors": processors}),
            "queries": self.wordings,
        }
        methods = self.run_methods(settings)
        settings["generated"] = [[each.name, each.gamma] for each in methods if each.is_built_in]
        settings["own_methods"] = [[repr(each.method), each.version] for each in methods if each.version]
        return json.loads(json.dumps(settings, default=lambda number: number.item()))  # as run.json will give it back


OPTIONS = (*(each.name for each in fields(RecordOptions) if each.name != "alphas"), *ALPHA_OPTIONS)


def model_identity(store: Store, name: str, options: dict[str, Any], loaded: "Model | None" = None) -> Settings:
    """As much as is known of which model this is. Before it is loaded, that may be no more than its name."""
    described = loaded.describe() if loaded else {}
    if "revision" in described:  # a wrapped network's weights may not be those of any file
        revision = described["revision"]
    elif Path(source := model_source(name)).is_dir():
        revision = store.digests().of_checkpoint(Path(source))
    else:
        revision = loaded.commit if loaded else named_commit(name, options.get("revision"), options.get("cache_dir"))
    return {"model": name} | _given({"revision": revision, "dtype": check_dtype(options.get("dtype"))}) | described


def continued(store: Store, settings: Settings) -> Settings:
    """The run's settings once these join it, or a refusal that names the difference. Nothing is written."""
    before = store.settings() if store.exists else {}
    if before:
        before["alphas"] = settings.get("alphas", {}) | before["alphas"]  # a later release may have more methods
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
            setting = "other weights: revision" if name == "revision" else name
            raise InputError(f"{folder} was recorded with {setting} {before.get(name)!r}, not {now[name]!r}. {remedy}")


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are None or an empty tuple."""
    filled = {name: (value or None) if isinstance(value, tuple) else value for name, value in options.items()}
    return {name: value for name, value in filled.items() if value is not None}
