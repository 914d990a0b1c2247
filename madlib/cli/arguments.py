"""Every command's options."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from madlib import __version__
from madlib.benchmarks import BENCHMARKS
from madlib.cli import commands
from madlib.common.errors import InputError
from madlib.fusion import GAMMA
from madlib.methods import ALPHA_OPTIONS, METHODS
from madlib.options import DEFAULT_MODEL, MAX_NEW_TOKENS

SIZES = ("tiny", "bench", "full")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.get_default("run") is not commands.lab:
            return super().parse_known_args(args, namespace)
        parsed, others = super().parse_known_args(_with_values_joined(args), namespace)
        parsed.jupyter_options = others
        return parsed, []


def _with_values_joined(words: Sequence[str]) -> list[str]:
    """Write JupyterLab's `--port 8000` as `--port=8000`, so that the value is not taken for the folder."""
    from jupyterlab.labapp import LabApp

    flags = {f"--{name}" for name in (*LabApp.flags, "copy-only", "help")}
    joined: list[str] = []
    for word in words:
        takes_it = joined and joined[-1].startswith("--") and "=" not in joined[-1] and joined[-1] not in flags
        joined.append(f"{joined.pop()}={word}" if takes_it and not word.startswith("-") else word)
    return joined


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    def command(
        group: "argparse._SubParsersAction[_Parser]", name: str, run: Callable[[argparse.Namespace], None], purpose: str
    ) -> Callable[..., argparse.Action]:
        sub = group.add_parser(name, help=purpose, description=purpose)
        sub.set_defaults(run=run)
        return sub.add_argument

    def hardware_options(add: Callable[..., argparse.Action]) -> None:
        add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
        add("--dtype", help="float32, bfloat16 or float16 (default: the checkpoint's own)")

    def model_options(add: Callable[..., argparse.Action]) -> None:
        add("--model", default=DEFAULT_MODEL, help=model_help)
        loading_options(add)

    def loading_options(add: Callable[..., argparse.Action]) -> None:
        add("--revision", help="a branch, tag or commit of a model on the hub")
        hardware_options(add)
        add("--device-map", metavar="MAP", help="such as auto, to spread the model over several devices")

    def clip_options(add: Callable[..., argparse.Action]) -> None:
        add("--reader", help="pyav (default), or decord as in the paper's code")
        add("--distortion", help=distortion_help)
        add("--fps", type=float, help="frames a second (default: the model's own)")
        add("--max-frames", type=_count, metavar="N", help="the most frames of a clip")
        add("--max-pixels", type=_count, metavar="N", help="the most pixels in a frame")

    def decoding_options(add: Callable[..., argparse.Action]) -> None:
        add("--system", metavar="TEXT", help="the system prompt (default: the model's own)")
        add("--turn", nargs=2, action="append", dest="history", metavar=("QUESTION", "ANSWER"), help="an earlier turn")
        add("--instruction", metavar="TEXT", help="follows the question; when recording, in place of ours")
        add("--plausibility", type=float, metavar="BETA", help="bar tokens under BETA times the top probability")
        add("--temperature", type=float, metavar="T", help="sample at this temperature (default: greedy)")
        add("--top-k", type=_count, metavar="K", help="sample from the K likeliest tokens")
        add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
        add("--repetition-penalty", type=float, metavar="X", help="as in transformers")
        add("--seed", type=int, metavar="N", help="for sampling")

    def sample_options(add: Callable[..., argparse.Action]) -> None:
        add("--limit", type=_count, metavar="CLIPS", help="use only this many clips of a benchmark, drawn at random")
        add("--window", type=float, metavar="SECONDS", help="use at most this much of each clip, from its start")

    parser = _Parser(prog="madlib", description="Modality-Adaptive Decoding for audio-visual language models.")
    parser.add_argument("--version", action="version", version=f"madlib {__version__}")
    top = parser.add_subparsers(required=True, metavar="COMMAND")
    model_help = "a hub id, a folder, or demo (default: %(default)s)"
    distortion_help = "how a branch lacks a stream: removal (default), noise or masking"

    add = command(top, "ask", commands.ask, "answer a question about a clip")
    add("clip", help="a video, an audio file or a still image")
    add("question")
    add("--audio", metavar="FILE", help="an audio file to use in place of the clip's own audio")
    add("--method", default="mad", help=f"{', '.join(METHODS)} (default: %(default)s)")
    add("--gamma", type=float, help=f"the strength of the contrast (default: {GAMMA})")
    add("--max-new-tokens", type=_count, default=MAX_NEW_TOKENS, metavar="N", help="(default: %(default)s)")
    add("--alpha", type=float, help=f"the strength of {', '.join(ALPHA_OPTIONS.values())}")
    add("--start", type=float, metavar="SECONDS", help="use the clip from here")
    add("--end", type=float, metavar="SECONDS", help="use the clip up to here")
    decoding_options(add)
    clip_options(add)
    model_options(add)
    add("--json", action="store_true", help="print text, tokens, weights and more as JSON")

    add = command(top, "check", commands.check, "check the fast path on a model against plain uncached forwards")
    model_options(add)

    add = command(top, "download", commands.download, "fetch and unpack a benchmark, or say how to")
    add("benchmark", metavar="BENCHMARK", help=", ".join(name for name in BENCHMARKS if BENCHMARKS[name].annotations))
    add("folder", type=Path, metavar="FOLDER")
    add("--yes", action="store_true", help="do not ask before downloading")

    add = command(top, "record", commands.record, "run a model over a benchmark once, for any method to be replayed")
    add("benchmark", metavar="BENCHMARK", help=", ".join(BENCHMARKS))
    add("data", metavar="DATA", help="the benchmark's folder or annotation file, or your table")
    add("--out", required=True, metavar="RUN", help="the run's folder; the same command resumes it")
    add("--groups", nargs="+", metavar="GROUP", help="the groups to record, or all (default: the paper's)")
    sample_options(add)
    add("--methods", nargs="+", metavar="METHOD", help="for answers that cannot be replayed (default: base mad)")
    add("--gammas", nargs="+", type=float, metavar="GAMMA", help=f"for those answers (default: {GAMMA})")
    add("--queries", type=_count, metavar="N", help="record the first N of the paper's 5 modality queries (default: 1)")
    for method in ALPHA_OPTIONS.values():
        add(f"--{method}-alpha", type=float, metavar="ALPHA", help=f"the strength of {method}")
    decoding_options(add)
    add("--allow-missing", action="store_true", help="count questions whose media is missing as failed")
    add("--no-retry", dest="retry", action="store_false", help="leave the questions that failed before as they are")
    add("--timeout", type=float, metavar="SECONDS", help="give up on a decoder that is silent this long (default: 120)")
    clip_options(add)
    model_options(add)

    add = command(top, "score", commands.score, "replay and score a run, or score a file of the paper's code")
    add("run_or_file", type=Path, metavar="RUN_OR_PREDICTIONS_FILE")
    add("--method", help=f"{', '.join(METHODS)} (default: mad)")
    add("--gamma", type=float, help=f"(default: {GAMMA})")
    add("--query", type=int, metavar="N", help="which recorded wording of the modality query, from 0 (default)")
    add("--by", metavar="COLUMN", help="break the score down by a column of the benchmark's own file")
    add("--against", metavar="METHOD", help="add a paired test against this method")
    add("--calibration", action="store_true", default=None, help="add AUROC and expected calibration error")
    add("--export", metavar="FILE", help="write the answers as .json, .jsonl, .csv or .xlsx")
    add("--json", action="store_true", help="print the score as JSON")

    add = command(top, "reproduce", commands.reproduce, "execute the notebooks and regenerate the figures")
    add("notebooks", nargs="*", metavar="NOTEBOOK", help="such as 05 or gamma_sensitivity (default: all)")
    add("--model", help="a hub id, a folder, or demo (default: the notebooks' own setting, which is demo)")
    add("--data", metavar="FOLDER", help="holds cmm/, avhbench/ and so on (default: data, or the demo world for demo)")
    add("--runs", metavar="FOLDER", help="where runs are recorded and reused (default: runs, in the --out folder)")
    add("--out", type=Path, default=Path(), metavar="FOLDER", help="writes FOLDER/notebooks and FOLDER/figures")
    add("-p", "--parameter", nargs=2, action="append", metavar=("NAME", "VALUE"), help="such as -p gamma 1.5")
    sample_options(add)
    add("--distortion", help=distortion_help)
    loading_options(add)

    add = command(
        top, "lab", commands.lab, "copy the notebooks to a folder and open JupyterLab, with any of its options"
    )
    add("folder", nargs="?", type=Path, default=Path(), metavar="FOLDER", help="(default: this one)")
    add("--copy-only", action="store_true", help="do not open JupyterLab")

    add = command(top, "bench", commands.bench, "measure time and memory against stock transformers")
    add("sections", nargs="*", metavar="SECTION", help="such as ask, clips, media or all (default: four quick ones)")
    add("--model", help="measure asking on this real model")
    add("--size", choices=SIZES, default="bench", help="of random weights (default: %(default)s)")
    add("--repeats", type=_count, default=3, metavar="N", help="report the median of N (default: %(default)s)")
    hardware_options(add)
    add("--json", action="store_true", help="print the result as JSON")

    add = command(top, "selftest", commands.selftest, "check exactness, resuming and speed on this GPU, offline")
    add(
        "--size", choices=SIZES, help="of the benchmark's model (default: full on a CUDA GPU that holds it, else bench)"
    )
    hardware_options(add)

    demo = top.add_parser("demo", help="the demo world and its model").add_subparsers(required=True, metavar="ACTION")
    add = command(demo, "clip", commands.demo_clip, "write a clip of the demo world")
    add("out", type=Path, metavar="FILE.mp4")
    add("--see", metavar="THING", help="such as duck; leave it out for audio alone")
    add("--hear", metavar="THING", help="such as dog; leave it out for a silent clip")
    add("--colour", help="(default: the thing's usual one)")
    add("--picture-clarity", type=float, default=1.0, metavar="X", help="from 0 to 1 (default)")
    add("--sound-clarity", type=float, default=1.0, metavar="X", help="from 0 to 1 (default)")
    add("--seed", type=_count, default=1)

    add = command(demo, "benchmark", commands.demo_benchmark, "write a benchmark of the demo world in a real format")
    add("benchmark", metavar="FORMAT", help="cmm, avhbench, video-mme, worldsense or table")
    add("out", type=Path, metavar="FOLDER")
    add("--clips", type=_count, metavar="N", help="(default: as many as the notebooks use)")

    add = command(demo, "train", commands.demo_train, "train the demo model from nothing")
    add("out", type=Path, metavar="FOLDER")
    add("--seed", type=_count, default=1)

    add = command(demo, "evaluate", commands.demo_evaluate, "score a model on new clips and held-out wordings")
    add("--model", default="demo", help=model_help)
    add("--clips", type=_count, default=400, metavar="N", help="(default: %(default)s)")
    add("--methods", nargs="+", default=["base"], metavar="METHOD", help="(default: base)")
    return parser
