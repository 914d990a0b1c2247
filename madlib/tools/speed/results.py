"""What the benchmark measured, as text and as JSON. Free of torch, so that a notebook can draw a stored result."""

from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

# By name: what each section measures. The first four are the default.
SECTIONS = {
    "ask": "Qwen2.5-Omni, a 6 s 640x360 clip: one and three questions, memory, and 128 tokens",
    "study": "recording and replaying the paper's 13 settings, and recording against one plain evaluation",
    "replay": "a stored run of 3,426 questions, from Python, a widget and the command line",
    "flops": "operations at the real 7B size, counted and not run",
    "sharing": "eight rules and eight questions in the same forwards, AVCD, and the operators in a step",
    "methods": "each method against plain decoding, and recording the successors beside MAD",
    "videollama2": "VideoLLaMA2, at its real token counts",
    "clips": "Qwen2.5-Omni, a 2 s clip and a 10 s 720p clip",
    "long": "Qwen2.5-Omni, a 5 minute clip",
    "dtypes": "Qwen2.5-Omni in bfloat16, against itself in float32",
    "media": "20 frames of a video, against decord",
    "scale": "the memory of recording 300 and 3,000 questions, with the demo model",
    "commands": "`madlib ask` and `madlib reproduce`, with the demo model",
}
DEFAULT_SECTIONS = tuple(SECTIONS)[:4]


@dataclass(frozen=True)
class Measurement:
    section: str
    case: str
    unit: str
    value: float  # madlib's
    baselines: dict[str, float] = field(default_factory=dict)
    same_answers: bool | None = None  # None where no baseline answers the same question by the same method

    def __str__(self) -> str:
        against = [f"{name} {_shown(other)} ({_ratio(other, self.value)})" for name, other in self.baselines.items()]
        warning = ["answers differ"] if self.same_answers is False else []
        return f"  {self.case}: " + "; ".join([f"{_shown(self.value)} {self.unit}", *against, *warning])


@dataclass
class BenchResult:
    setting: dict[str, Any]
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def same_answers(self) -> bool:
        return all(each.same_answers is not False for each in self.measurements)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"same_answers": self.same_answers}

    def __str__(self) -> str:
        lines = [", ".join(f"{name}: {value}" for name, value in self.setting.items())]
        for section, measurements in groupby(self.measurements, key=lambda measurement: measurement.section):
            lines += [f"{section}: {SECTIONS.get(section, 'a 6 s 640x360 clip')}", *map(str, measurements)]
        verdict = "madlib and its baselines gave the same answers." if self.same_answers else "Some answers DIFFER."
        return "\n".join([*lines, verdict])


def _shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(other: float, ours: float) -> str:
    return f"{other / ours:.2f}x madlib's" if ours else "madlib's is nil"
