"""Recording, replaying and scoring."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from madlib.decoding.evidence import Evidence, evidence_columns
from madlib.demo import THINGS, Scene
from madlib.distortion import BRANCHES
from madlib.extraction import QUERIES, Weights
from madlib.fusion import GAMMA, PAPER_GAMMAS, RULES
from madlib.methods import METHODS
from madlib.options import YES_NO_INSTRUCTION
from madlib.runs.hull import candidate_tokens
from madlib.runs.record import Recording, record
from madlib.runs.run import Run
from madlib.runs.settings import RecordOptions
from madlib.runs.store import Store
from madlib.tools.speed.asking import GREEDY, QUESTIONS
from madlib.tools.speed.baseline import Baseline
from madlib.tools.speed.measure import kernel_seconds, run_python, seconds
from madlib.tools.speed.results import Measurement
from madlib.tools.speed.setup import BenchSetup

ABLATIONS = ("no-audio-weight", "no-video-weight", "no-joint-weight")
RULES_OF_THE_TABLES = ["mad", "base", "vcd-extended", "uniform", "argmax", *ABLATIONS]
STUDY = [(name, GAMMA) for name in RULES_OF_THE_TABLES[1:]]
STUDY += [("mad", gamma) for gamma in PAPER_GAMMAS]
STUDY_CLIPS, QUESTIONS_A_CLIP = 10, 2.7  # AVHBench's ratio
EVALUATED_CLIPS = 4
AVHBENCH_QUESTIONS, REAL_VOCABULARY = 3426, 152_064


def study_section(bench: BenchSetup) -> Iterator[Measurement]:
    """The stock side times each kind of pass, and adds up those that each setting needs for each question."""
    model = bench.model("qwen")
    clips = [bench.clip(number=number) for number in range(STUDY_CLIPS)]
    table = write_table(bench.folder / "study.csv", clips, round(STUDY_CLIPS * QUESTIONS_A_CLIP))
    stock = Baseline(model, clips[0], QUESTIONS[0])
    passes: dict[str, Callable[[], object]] = {
        "read": partial(Baseline, model, clips[0], QUESTIONS[0]),
        "assess": stock.assess,
    }
    passes |= {branch: partial(stock.logits, branch) for branch in BRANCHES}
    stock.mad()
    costs = {name: seconds(work, bench.repeats) for name, work in passes.items()}

    recording = Recording("table", table, model, bench.folder / "study", RecordOptions())
    recorded = seconds(recording.complete)
    replayed = seconds(lambda: [run.score(*setting) for run in [Run(bench.folder / "study")] for setting in STUDY])
    run = Run(bench.folder / "study")
    needed = Counter[str]()
    for (method, gamma), weights in itertools.product(STUDY, run.logits.weights(0).tolist()):
        branches = [
            branch for branch, scale in zip(BRANCHES, RULES[method](Weights(*weights), gamma), strict=True) if scale
        ]
        needed.update(["read", "assess", *branches] if METHODS[method].uses_weights else ["read", *branches])
    same = bool(run.predict()["token"][0] == stock.mad())
    total = sum(count * costs[name] for name, count in needed.items())
    case = f"{len(run.questions)} questions on {STUDY_CLIPS} clips"
    yield Measurement("study", case, "s", recorded + replayed, {"a stock run per setting": total}, same)
    yield Measurement("study", "the model waits for media", "% of recording", 100 * recording.waited / recorded)
    if bench.device.type == "cuda":
        busy = kernel_seconds(partial(record, "table", table, model, bench.folder / "profiled"))
        yield Measurement("study", "the GPU is busy", "% of recording", 100 * busy / recorded)
    yield _against_one_evaluation(bench, clips[:EVALUATED_CLIPS])


def _against_one_evaluation(bench: BenchSetup, clips: list[Path]) -> Measurement:
    """No question is asked twice, since a repeated one would reuse its self-assessment without the clip."""
    model = bench.model("qwen")
    questions = (f"Is the {thing} {what}?{YES_NO_INSTRUCTION}" for thing in THINGS for what in ("visible", "audible"))
    rows = [(clip, next(questions), "yes") for clip in clips for _ in range(2)]
    table = write_rows(bench.folder / "evaluation.csv", rows)
    ours, stock = [], []
    answers: list[int] = []
    for repeat in range(bench.repeats):
        out = bench.folder / f"evaluation-{repeat}"
        ours.append(seconds(partial(record, "table", table, model, out, queries=len(QUERIES))))
        stock.append(seconds(lambda: answers.extend(Baseline(model, *row[:2]).greedy(1)[0] for row in rows)))
    same = Run(out).predict("base")["token"].tolist() * bench.repeats == answers
    case = f"recording {len(rows)} questions on {len(clips)} clips, with five queries"
    return Measurement("study", case, "s", median(ours), {GREEDY: median(stock)}, same)


def replay_section(bench: BenchSetup) -> Iterator[Measurement]:
    from madlib.report.widgets.browser import RunBrowser
    from madlib.report.widgets.controls import Candidates, FusionControls, StoredAnswer
    from madlib.report.widgets.explorer import LONGEST_ANSWER

    folder = _write_random_run(bench.folder / "replay")
    yield Measurement("replay", "opening the run", "s", seconds(lambda: Run(folder), bench.repeats))
    run = Run(folder)
    settings = list(itertools.product(["mad", "uniform", "argmax", *ABLATIONS], np.linspace(0.5, 5, 10)))
    for call in (run.predict, run.score):
        took = seconds(lambda: [call(*setting) for setting in settings], bench.repeats)  # noqa: B023
        yield Measurement("replay", f"{call.__name__} for {len(settings)} settings", "s", took)
    # Each on a run that has just been opened, so that building the evidence counts too.
    with_evidence, built_in = (
        median(seconds(partial(Run(folder).score, rule)) for _ in range(bench.repeats)) for rule in (_surest, "mad")
    )
    yield Measurement("replay", "scoring a rule that sees the evidence", "s", with_evidence, {"mad": built_in})
    # The explorer's worst case: its longest answer, which no gamma diverts.
    controls = FusionControls()
    tokens = candidate_tokens(np.random.default_rng(0).standard_normal((len(BRANCHES), REAL_VOCABULARY), np.float32))
    steps = [Candidates(tokens, dict.fromkeys(BRANCHES, tokens.astype(np.float32)))] * LONGEST_ANSWER
    said = [tokens[-1]] * LONGEST_ANSWER
    controls.load(StoredAnswer(Weights(0.2, 0.5, 0.3), steps, said, str, partial(run.evidence, "0"), lambda _: ""))
    for name, slider in (("browser", RunBrowser(run).gamma), ("explorer", controls.gamma)):
        took = median(seconds(partial(setattr, slider, "value", gamma)) for gamma in np.linspace(0.1, 2, 20).tolist())
        yield Measurement("replay", f"moving the {name}'s gamma slider", "ms", 1000 * took)
    for words in (["--help"], ["score", folder]):
        yield Measurement(
            "replay", f"madlib {words[0]}", "s", seconds(partial(run_python, "-m", "madlib", *words), bench.repeats)
        )
    size = sum(path.stat().st_size for path in folder.rglob("*.parquet"))
    yield Measurement("replay", "the run's size", "KB a question", size / 1000 / AVHBENCH_QUESTIONS)


def scale_section(bench: BenchSetup) -> Iterator[Measurement]:
    counts = (300, 3000)
    peaks = []
    clips = [
        Scene("duck", "dog", seed=seed).write(bench.folder / f"scale-{seed}.mp4")
        for seed in range(round(counts[1] / QUESTIONS_A_CLIP))
    ]
    for count in counts:
        table = write_table(bench.folder / f"scale-{count}.csv", clips[: round(count / QUESTIONS_A_CLIP)], count)
        command = ["-m", "madlib", "record", "table", table, "--model", "demo", "--out", table.with_suffix("")]
        peaks.append(run_python(*command, watch_memory=True)[1])
    yield Measurement("scale", "peak resident memory, 3,000 questions", "MB", peaks[1], {"300 questions": peaks[0]})


def write_table(path: Path, clips: list[Path], count: int) -> Path:
    return write_rows(path, [(clips[each % len(clips)], QUESTIONS[each // len(clips)], "yes") for each in range(count)])


def write_rows(path: Path, rows: list[tuple[Path, str, str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("video", "question", "answer"), *rows])
    return path


def open_questions(count: int) -> list[str]:
    return [f"What is the {thing} doing in the video?" for thing in THINGS][:count]


def _surest(weights: Weights, gamma: float, evidence: Evidence) -> dict[str, float]:
    """A rule that sees the evidence: the surest branch answers, against the question alone."""
    return {min(BRANCHES[:3], key=evidence.entropy.__getitem__): 1 + gamma, "t": -gamma * evidence.text_weights.v}


def _write_random_run(folder: Path) -> Path:
    """AVHBench's size, with the hulls of random logits over a real vocabulary."""
    rng = np.random.default_rng(0)
    store = Store(folder)
    pool = []
    for _ in range(8):
        logits = (3 * rng.normal(size=REAL_VOCABULARY) + rng.normal(size=(4, REAL_VOCABULARY))).astype(np.float32)
        tokens = candidate_tokens(logits)
        evidence = evidence_columns(logits, [[0], [1]])
        evidence |= {"top_texts": [f"word{token}" for token in evidence["top_tokens"]], "streams": ["video", "audio"]}
        pool.append((tokens, logits[:, tokens], evidence))
    questions, records = [], []
    for index in range(AVHBENCH_QUESTIONS):
        key = {"key": str(index), "id": str(index), "clip": str(int(index / QUESTIONS_A_CLIP))}
        asked = {"video": "a.mp4", "group": ["video-driven", "audio-driven"][index % 3 // 2], "prompt": QUESTIONS[0]}
        form = {"form": "yes-no", "choices": ["yes", "no"], "max_tokens": 1, "instruction": ""}
        questions.append(key | asked | form | {"label": "yes", "fields": "{}"})
        tokens, logits, evidence = pool[index % len(pool)]
        texts = [("Yes", "No", f"word{token}")[token % 3] for token in tokens]
        branches = dict(zip(BRANCHES, logits + rng.normal(0, 0.1, logits.shape).astype(np.float32), strict=True))
        weights = {name: [list(rng.normal(size=3))] for name in ("modality_logits", "text_modality_logits")}
        records.append(key | weights | {"tokens": tokens, "texts": texts} | branches | evidence)
    model = {"model": "random logits", "missing_modality": None, "disclaimer": ""}
    store.describe(RecordOptions().settings("avhbench") | model, questions)
    store.append("logits", records)
    return folder
