"""What there is to know about each benchmark: where it comes from, how it is read, and how it is scored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from madlib.benchmarks import formats
from madlib.benchmarks.files import Row
from madlib.benchmarks.question import Question
from madlib.common.errors import InputError

LONG_VIDEO_WINDOW = 900.0  # seconds; Qwen2.5-Omni spends two thirds of its context on this much audio
RETRIEVAL_METRICS = ("precision", "recall", "f1", "yes_share")


@dataclass(frozen=True)
class Benchmark:
    title: str
    annotations: tuple[str, ...] = ()  # patterns, in order of preference
    question: Callable[[int, Row], Question] | None = None
    rows: Callable[[Path], Iterable[Row]] = formats.plain_rows
    paper_groups: tuple[str, ...] = ()  # the default subset, and what "overall" covers; with none, every group
    mean_of_groups: bool = False  # "overall" is the mean of the groups' accuracies, not of the questions'
    metrics: tuple[str, ...] = ()  # beside accuracy
    has_vocabulary: bool = False  # its short answers come from one list, which is that of its labels
    window: float | None = None
    hub: str | None = None
    terms: str = ""
    manual_steps: str = ""


BENCHMARKS = {
    "cmm": Benchmark(
        "CMM",
        ("all_data_final_reorg.json", "cmm*.json"),
        formats.cmm_question,
        paper_groups=("visual", "audio", "language"),
        metrics=("pa", "hr", "yes_share"),
        hub="DAMO-NLP-SG/CMM",
        terms="Its makers forbid redistribution, even in part.",
    ),
    "avhbench": Benchmark(
        "AVHBench",
        ("QA.json", "qa.json"),
        formats.avhbench_question,
        paper_groups=("video-driven", "audio-driven"),
        mean_of_groups=True,
        metrics=RETRIEVAL_METRICS,
        terms="Its makers state no licence.",
        manual_steps="https://github.com/kaist-ami/AVHBench has two Google Drive links, `videos` and `QA`. "
        "Download both and unpack them into {folder}, which should then hold QA.json and videos/<id>.mp4.",
    ),
    "video-mme": Benchmark(
        "Video-MME",
        ("test-*.parquet", "videomme*.json"),
        formats.video_mme_question,
        paper_groups=("short",),
        window=LONG_VIDEO_WINDOW,
        hub="lmms-eval/Video-MME",
        terms="Its makers forbid redistribution, even in part.",
    ),
    "omnibench": Benchmark(
        "OmniBench",
        ("batch-*.jsonl", "train-*.parquet"),
        formats.omnibench_question,
        formats.omnibench_rows,
        hub="m-a-p/OmniBench",
    ),
    "worldsense": Benchmark(
        "WorldSense",
        ("worldsense_qa.json",),
        formats.worldsense_question,
        formats.worldsense_rows,
        window=LONG_VIDEO_WINDOW,
        hub="honglyhly/WorldSense",
    ),
    "music-avqa": Benchmark(
        "MUSIC-AVQA",
        ("json_update/avqa-test.json", "avqa-test.json"),
        formats.music_avqa_question,
        formats.music_avqa_rows,
        has_vocabulary=True,
        terms="Its repository is under the GNU GPL 3.0.",
        manual_steps="From https://github.com/GeWu-Lab/MUSIC-AVQA, save data/json_update/avqa-test.json in {folder}. "
        "Follow that page's Google Drive link to the real and the synthetic videos, and unpack both there too.",
    ),
    "modality": Benchmark("Modality questions", window=LONG_VIDEO_WINDOW),
    "table": Benchmark("your table", metrics=RETRIEVAL_METRICS),
}


def find_benchmark(name: str, in_demo_world: bool = False) -> Benchmark:
    """The benchmark of this name. A set of the demo world is titled "Demo CMM" and so on."""
    if name not in BENCHMARKS:
        raise InputError(f"Unknown benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}.")
    benchmark = BENCHMARKS[name]
    return replace(benchmark, title=f"Demo {benchmark.title}") if in_demo_world else benchmark
