"""`ask`, from a file to its answers, beside five stock passes and plain greedy decoding."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from madlib.adapters.qwen_omni import QwenOmniAdapter
from madlib.media import read_clip
from madlib.model import Model
from madlib.options import MAX_NEW_TOKENS, YES_NO_INSTRUCTION
from madlib.tools.speed.baseline import Baseline
from madlib.tools.speed.measure import peak_tensor_megabytes, seconds
from madlib.tools.speed.results import Measurement
from madlib.tools.speed.setup import BenchSetup

QUESTIONS = [
    question + YES_NO_INSTRUCTION
    for question in ("Is the dog visible in the video?", "Is the dog barking?", "Do you hear what is in the video?")
]
DTYPES_COMPARED = ("bfloat16", "float32")
LONG_QUESTION = "Describe what you see in detail."
MAD, FIVE_PASSES, GREEDY, CACHED_GREEDY = "madlib", "five stock passes", "stock greedy", "greedy with prefix reuse"


def ask_section(bench: BenchSetup) -> Iterator[Measurement]:
    return whole_model(bench, "ask", bench.model("qwen"))


def videollama2_section(bench: BenchSetup) -> Iterator[Measurement]:
    return whole_model(bench, "videollama2", bench.model("videollama2"))


def clips_section(bench: BenchSetup) -> Iterator[Measurement]:
    model = bench.model("qwen")
    yield from _questions(bench, "clips", model, bench.clip(2), bench.repeats, about="2 s, ")
    yield from _questions(bench, "clips", model, bench.clip(10, 720, 1280), 1, about="10 s 720p, ")
    yield _memory("clips", model, bench.clip(10, 720, 1280), about="10 s 720p, ")


def long_section(bench: BenchSetup) -> Iterator[Measurement]:
    return _questions(bench, "long", bench.model("qwen"), bench.clip(300), repeats=1, count=1)


def dtypes_section(bench: BenchSetup) -> Iterator[Measurement]:
    path = bench.clip()
    first = defaultdict(list)
    later = defaultdict(list)
    benches = {dtype: BenchSetup(bench.folder, bench.size, 1, str(bench.device), dtype) for dtype in DTYPES_COMPARED}
    for _ in range(bench.repeats):
        for dtype, each in benches.items():
            model = each.model("qwen")
            model.forget()
            first[dtype].append(seconds(partial(model.ask, path, QUESTIONS[0], max_new_tokens=1)))
            later[dtype].append(seconds(partial(model.ask, path, LONG_QUESTION)))
    for case, times in {"1 question": first, f"then an answer of {MAX_NEW_TOKENS} tokens": later}.items():
        yield Measurement("dtypes", case, "s", median(times["bfloat16"]), {"float32": median(times["float32"])})


def whole_model(bench: BenchSetup, section: str, model: Model) -> Iterator[Measurement]:
    yield from _questions(bench, section, model, bench.clip(), bench.repeats)
    yield _memory(section, model, bench.clip())
    yield _later_tokens(bench, section, model, bench.clip())


def _sides(model: Model, path: Path) -> dict[str, Callable[[str], int]]:
    return {
        MAD: lambda question: model.ask(path, question, max_new_tokens=1).tokens[0],
        FIVE_PASSES: lambda question: Baseline(model, path, question).mad(),
        GREEDY: lambda question: Baseline(model, path, question).greedy(1)[0],
        CACHED_GREEDY: lambda question: model.ask(path, question, method="base", max_new_tokens=1).tokens[0],
    }


def _questions(
    bench: BenchSetup, section: str, model: Model, path: Path, repeats: int, count: int = 3, about: str = ""
) -> Iterator[Measurement]:
    for answer in _sides(model, bench.clip(1, 64, 64)).values():  # the first call pays for imports and memory
        answer(QUESTIONS[0])
    elapsed = defaultdict(list)
    tokens = defaultdict[str, list[int]](list)
    at_once = []
    for _ in range(repeats):
        if count > 1:
            model.forget()
            start = perf_counter()
            tokens["at once"] += [each.tokens[0] for each in model.ask_many(path, QUESTIONS[:count], max_new_tokens=1)]
            at_once.append(perf_counter() - start)
        for name, answer in _sides(model, path).items():
            model.forget()
            start = perf_counter()
            times = []
            for question in QUESTIONS[:count]:
                tokens[name].append(answer(question))
                times.append(perf_counter() - start)
            elapsed[name].append(times)
    same = (tokens[MAD], tokens[CACHED_GREEDY]) == (tokens[FIVE_PASSES], tokens[GREEDY])
    media = _media_seconds(model, path, repeats) if isinstance(model.adapter, QwenOmniAdapter) else None
    for asked in sorted({1, count}):
        case = f"{about}{asked} question{'s' if asked > 1 else ''}"
        medians = {name: median(times[asked - 1] for times in runs) for name, runs in elapsed.items()}
        yield Measurement(section, case, "s", ours := medians.pop(MAD), medians, same)
        if media:
            stock = {FIVE_PASSES: medians[FIVE_PASSES] - asked * media[FIVE_PASSES]}
            yield Measurement(section, f"{case}, model time", "s", ours - media[MAD], stock)
    if at_once:
        stock = {name: medians[name] for name in (FIVE_PASSES, GREEDY)}
        yield Measurement(
            section, f"{case}, by ask_many", "s", median(at_once), stock, tokens["at once"] == tokens[MAD]
        )


def _media_seconds(model: Model, path: Path, repeats: int) -> dict[str, float]:
    """Decoding and preprocessing, which weigh far more beside a GPU."""
    budget = model.adapter.budget(QUESTIONS[0], 1)
    return {
        MAD: seconds(lambda: model.adapter.read(read_clip(path), budget), repeats),
        FIVE_PASSES: seconds(lambda: Baseline(model, path, QUESTIONS[0]).preprocess(), repeats),
    }


def _memory(section: str, model: Model, path: Path, about: str = "") -> Measurement:
    peaks = {}
    for name, answer in _sides(model, path).items():
        model.forget()
        peaks[name] = peak_tensor_megabytes(lambda: answer(QUESTIONS[0]), model.adapter.device)  # noqa: B023
    return Measurement(section, f"{about}peak memory above the weights", "MB", peaks.pop(MAD), peaks)


def _later_tokens(bench: BenchSetup, section: str, model: Model, path: Path) -> Measurement:
    """The mean time from one token to the next, clocked at the output head."""
    sides: dict[str, Callable[[], list[int]]] = {
        MAD: lambda: model.ask(path, LONG_QUESTION).tokens,
        GREEDY: lambda: Baseline(model, path, LONG_QUESTION, MAX_NEW_TOKENS).greedy(MAX_NEW_TOKENS),
        CACHED_GREEDY: lambda: model.ask(path, LONG_QUESTION, method="base").tokens,
    }
    gaps = defaultdict(list)
    tokens = {}
    ticks = list[float]()
    with model.adapter.network.get_output_embeddings().register_forward_hook(lambda *_: ticks.append(perf_counter())):
        for _ in range(bench.repeats):
            for name, answer in sides.items():
                tokens[name] = answer()
                gaps[name].append(1000 * float(np.diff(ticks[-len(tokens[name]) :]).mean()))
    medians = {name: median(values) for name, values in gaps.items()}
    case = f"each later token of up to {MAX_NEW_TOKENS}"
    return Measurement(section, case, "ms", medians.pop(MAD), medians, tokens[GREEDY] == tokens[CACHED_GREEDY])
