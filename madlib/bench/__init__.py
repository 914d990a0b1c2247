"""`madlib bench`: wall-clock time from a file to answers, as ratios within one run."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers
from tqdm.auto import trange

from madlib.bench.stock import five_stock_passes
from madlib.media import SAMPLE_RATE
from madlib.media.write import write_video
from madlib.model import load
from madlib.models.qwen_omni import QwenOmniAdapter
from madlib.models.synthetic import SIZES, write_random_checkpoint
from madlib.options import YES_NO_INSTRUCTION

SECONDS, HEIGHT, WIDTH, FRAME_RATE = 6, 360, 640, 30
QUESTIONS = [
    question + YES_NO_INSTRUCTION
    for question in ("Is the dog visible in the video?", "Is the dog barking?", "Do you hear what is in the video?")
]


@dataclass(frozen=True)
class Timing:
    questions: int
    stock_seconds: float
    madlib_seconds: float
    speedup: float


@dataclass(frozen=True)
class BenchResult:
    setting: str
    timings: list[Timing]
    same_answers: bool

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = [
            f"{t.questions:>9}  {t.stock_seconds:>15.2f} s  {t.madlib_seconds:>6.2f} s  {t.speedup:>7.2f}x"
            for t in self.timings
        ]
        verdict = "Both gave the same answers." if self.same_answers else "The answers DIFFER."
        return "\n".join([self.setting, "questions  five stock passes    madlib  speed-up", *rows, verdict])


def run_bench(size: str, repeats: int, device: str | None = None, dtype: str | None = None) -> BenchResult:
    with TemporaryDirectory() as folder:
        write_random_checkpoint(Path(folder), SIZES[size])
        model, path = load(folder, device, dtype), _write_clip(Path(folder) / "clip.mp4")
        adapter = model.adapter
        assert isinstance(adapter, QwenOmniAdapter)
        sides: list[Callable[[str], int]] = [
            lambda question: five_stock_passes(adapter, path, question),
            lambda question: model.ask(path, question, max_new_tokens=1).tokens[0],
        ]
        for answer in sides:  # the first call pays for imports and memory
            answer(QUESTIONS[0])
        runs = []
        for _ in trange(repeats, desc="Timing"):
            model.forget()
            runs.append([_timed(answer, QUESTIONS) for answer in sides])
    timings = []
    for count in (1, len(QUESTIONS)):
        stock, ours = (median(sum(seconds[:count]) for seconds, _ in side) for side in zip(*runs, strict=True))
        timings.append(Timing(count, stock, ours, stock / ours))
    setting = (
        f"Measured on random weights (--size {size}, {adapter.network.dtype}), a {SECONDS} s {WIDTH}x{HEIGHT} clip, "
        f"one-token answers, median of {repeats}.\n{_hardware(adapter.network.device)}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}."
    )
    return BenchResult(setting, timings, all(stock[1] == ours[1] for stock, ours in runs))


def _timed(answer: Callable[[str], int], questions: Sequence[str]) -> tuple[list[float], list[int]]:
    """Seconds and first token for each question. Reading the token waits for a GPU."""
    seconds, tokens = [], []
    for question in questions:
        start = perf_counter()
        tokens.append(answer(question))
        seconds.append(perf_counter() - start)
    return seconds, tokens


def _write_clip(path: Path) -> Path:
    rng = np.random.default_rng(0)
    tiles = rng.integers(256, size=(HEIGHT // 8, WIDTH // 8, 3), dtype=np.uint8).repeat(8, axis=0).repeat(8, axis=1)
    frames = (np.roll(tiles, 3 * index, axis=1) for index in range(SECONDS * FRAME_RATE))
    write_video(path, frames, FRAME_RATE, rng.normal(0, 0.1, SECONDS * SAMPLE_RATE))
    return path


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type.upper()}, {torch.get_num_threads()} threads"
