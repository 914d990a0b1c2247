"""What questions, rules and AVCD's passes gain by sharing their work."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode

from madlib.methods import AVCD
from madlib.runs.record import record
from madlib.tools.speed.asking import GREEDY, LONG_QUESTION, QUESTIONS
from madlib.tools.speed.baseline import Baseline
from madlib.tools.speed.measure import seconds
from madlib.tools.speed.recording import RULES_OF_THE_TABLES, open_questions, write_rows
from madlib.tools.speed.results import Measurement
from madlib.tools.speed.setup import BenchSetup


def sharing_section(bench: BenchSetup) -> Iterator[Measurement]:
    bench.model("qwen").ask(bench.clip(1, 64, 64), QUESTIONS[0], max_new_tokens=1)  # pays for imports and memory
    yield _rules(bench)
    yield _questions(bench)
    yield _avcd(bench)
    yield _operators(bench)


def _rules(bench: BenchSetup) -> Measurement:
    model = bench.model("qwen")
    table = write_rows(bench.folder / "rules.csv", [(bench.clip(), each, "a dog") for each in open_questions(4)])
    times = defaultdict(list)
    texts = {}
    for repeat in range(bench.repeats):
        for name, methods in {"all": RULES_OF_THE_TABLES, "mad": ["mad"]}.items():
            recording = partial(record, "table", table, model, bench.folder / f"{name}-{repeat}", methods=methods)
            times[name].append(seconds(recording))
            texts[name] = recording().predict("mad")["text"].tolist()
    same = texts["all"] == texts["mad"]
    case = "recording 8 rules, 4 questions of 16 tokens"
    return Measurement("sharing", case, "s", median(times["all"]), {"mad": median(times["mad"])}, same)


def _questions(bench: BenchSetup) -> Measurement:
    model, path, questions = bench.model("qwen"), bench.clip(), open_questions(8)
    model.ask(path, LONG_QUESTION, max_new_tokens=1)
    sides = {
        "together": lambda: model.ask_many(path, questions, max_new_tokens=32),
        "one by one": lambda: [model.ask(path, each, max_new_tokens=32) for each in questions],
    }
    times, answers = _timed(sides, bench.repeats)
    together, one_by_one = ([answer.tokens for answer in side] for side in answers.values())
    case = "8 questions of 32 tokens, after the prefill"
    return Measurement("sharing", case, "s", times.pop("together"), times, together == one_by_one)


def _avcd(bench: BenchSetup) -> Measurement:
    """The stock passes have no masks, which only helps them, and so no answer to compare."""
    model, path = bench.model("qwen"), bench.clip()

    def ours() -> None:
        model.forget()
        model.ask(path, QUESTIONS[0], method=AVCD(confident_entropy=0), max_new_tokens=1)

    def stock() -> None:
        baseline = Baseline(model, path, QUESTIONS[0])
        for _ in range(4):
            baseline.logits("av")

    times, _ = _timed({"ours": ours, "four stock passes": stock}, bench.repeats)
    return Measurement("sharing", "AVCD, when it fires", "s", times.pop("ours"), times)


def _operators(bench: BenchSetup) -> Measurement:
    """On a GPU each costs a launch, or at least a dispatch. A step is what a fourth token adds."""
    model, path = bench.model("qwen"), bench.clip(1, 64, 64)

    def step(answer: Callable[[int], object]) -> int:
        answer(1)
        with _Counting() as shorter:
            answer(3)
        with _Counting() as longer:
            answer(4)
        return longer.calls - shorter.calls

    with patch.object(model.adapter, "faster_linears", {}):  # these are for CPUs, and the count stands for a GPU
        ours = step(lambda count: model.ask(path, LONG_QUESTION, max_new_tokens=count))
    stock = step(lambda count: Baseline(model, path, LONG_QUESTION, count).greedy(count))
    return Measurement("sharing", "operators in a MAD step", "calls", ours, {GREEDY: stock})


class _Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return func(*args, **kwargs or {})


def _timed(sides: dict[str, Callable[[], Any]], repeats: int) -> tuple[dict[str, float], dict[str, Any]]:
    """Each side's median time and its last result. The sides take turns."""
    times = defaultdict(list)
    results: dict[str, Any] = {}
    for _ in range(repeats):
        for name, work in sides.items():
            times[name].append(seconds(lambda: results.update({name: work()})))  # noqa: B023
    return {name: median(each) for name, each in times.items()}, results
