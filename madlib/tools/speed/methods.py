"""What each method costs beside plain decoding, and what MAD's successors add to a recording."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import median

from madlib.benchmarks.question import YES_NO
from madlib.decoding.evidence import Evidence
from madlib.extraction import Weights
from madlib.methods import METHODS, CaRe, MethodLike
from madlib.runs.record import record
from madlib.tools.speed.asking import QUESTIONS
from madlib.tools.speed.measure import seconds
from madlib.tools.speed.recording import QUESTIONS_A_CLIP, write_table
from madlib.tools.speed.results import Measurement
from madlib.tools.speed.setup import BenchSetup

CLIPS = 3


class DearestCaRe(CaRe):
    """Random weights would leave its cost to chance. Here the gate always opens, and the reference is the video."""

    def reference(self, text_weights: Weights) -> str:
        return "v"

    def gate(self, evidence: Evidence) -> bool:
        return True


SUCCESSORS: dict[str, MethodLike] = {name: name for name in ("cad", "cf-select", "care", "secret", "dola", "mad-dola")}
SUCCESSORS["care"] = DearestCaRe()


def methods_section(bench: BenchSetup) -> Iterator[Measurement]:
    model, path = bench.model("qwen"), bench.clip()
    clips = [bench.clip(number=number) for number in range(CLIPS)]
    table = write_table(bench.folder / "methods.csv", clips, round(CLIPS * QUESTIONS_A_CLIP))
    asked = {name: name for name in METHODS} | SUCCESSORS
    recorded = {"base and mad": ["base", "mad"], "secret": ["secret"], "all": ["base", "mad", *SUCCESSORS.values()]}

    model.ask(bench.clip(1, 64, 64), QUESTIONS[0], max_new_tokens=1)  # the first call pays for imports and memory
    asking, recording = defaultdict(list), defaultdict(list)
    for repeat in range(bench.repeats):
        for name, method in asked.items():
            model.forget()
            ask = partial(model.ask, path, QUESTIONS[0], method=method, choices=YES_NO, max_new_tokens=1)
            asking[name].append(seconds(ask))
        for name, methods in recorded.items():
            out = bench.folder / f"methods-{name}-{repeat}"
            recording[name].append(seconds(partial(record, "table", table, model, out, methods=methods)))

    for name, times in asking.items():
        yield Measurement("methods", f"asking by {name}", "s", median(times), {"base": median(asking["base"])})
    alone = median(recording["base and mad"])  # both are replayed, so either alone is the same work
    yield Measurement("methods", "recording secret", "s", median(recording["secret"]), {"base": alone})
    yield Measurement("methods", "recording all six beside mad", "s", median(recording["all"]), {"mad": alone})
