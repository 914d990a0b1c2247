"""Whole commands, and the media reader, each in a fresh process."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

from madlib.demo import Scene
from madlib.media import read_clip
from madlib.tools.speed.measure import run_python, seconds
from madlib.tools.speed.results import Measurement
from madlib.tools.speed.setup import BenchSetup

SAMPLED_FRAMES = 20
SAMPLE = (
    "import sys, madlib; clip = madlib.read_clip(sys.argv[1]); "
    f"clip.frames([clip.duration * (i + 0.5) / {SAMPLED_FRAMES} for i in range({SAMPLED_FRAMES})])"
)


def media_section(bench: BenchSetup) -> Iterator[Measurement]:
    long, short = bench.clip(300), bench.clip(30)
    shares = (np.arange(SAMPLED_FRAMES) + 0.5) / SAMPLED_FRAMES

    def ours() -> np.ndarray:
        clip = read_clip(long)
        return clip.frames(list(shares * clip.duration))

    def theirs() -> np.ndarray:
        import decord

        reader = decord.VideoReader(str(long))
        return reader.get_batch((shares * len(reader)).round().astype(int)).asnumpy()

    baselines = {"decord": seconds(theirs, bench.repeats)} if find_spec("decord") else {}
    yield Measurement("media", "5 minutes", "s", seconds(ours, bench.repeats), baselines)
    peaks = [run_python("-c", SAMPLE, path, watch_memory=True)[1] for path in (long, short)]
    yield Measurement("media", "peak resident memory, 5 minutes", "MB", peaks[0], {"30 s": peaks[1]})


def commands_section(bench: BenchSetup) -> Iterator[Measurement]:
    clip = Scene("duck", "dog").write(bench.folder / "duck.mp4")
    ask = partial(run_python, "-m", "madlib", "ask", clip, "What do you see?", "--model", "demo")
    imports = partial(
        run_python, "-c", "from transformers import AutoProcessor, Qwen2_5OmniThinkerForConditionalGeneration"
    )
    floor = {"importing transformers' classes": seconds(imports, bench.repeats)}
    yield Measurement("commands", "madlib ask", "s", seconds(ask, bench.repeats), floor)
    (out := bench.folder / "reproduce").mkdir()
    for case in ("from nothing", "with its runs recorded"):
        yield Measurement(
            "commands", f"madlib reproduce, {case}", "s", run_python("-m", "madlib", "reproduce", folder=out)[0]
        )
