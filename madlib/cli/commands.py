"""What each command does. Each imports what it needs, so that help and refusals come at once."""

import argparse
import json
import os
import sys
from dataclasses import fields
from typing import Any

from madlib.common.errors import InputError
from madlib.common.paths import user_path
from madlib.common.text import printable
from madlib.methods import as_method
from madlib.options import Frames, Prompt, Sampling, check_question

LOAD_OPTIONS = ("device", "dtype", "device_map", "revision")


def ask(args: argparse.Namespace) -> None:
    from madlib.media import read_clip

    # Whatever can be refused without the model is refused before it is downloaded.
    decoding = {name: getattr(args, name) for name in ("method", "gamma", "distortion", "plausibility", "alpha")}
    as_method(**decoding)
    groups = _groups(args)
    check_question(args.question)
    clip = read_clip(args.clip, args.audio, args.start, args.end, args.reader)

    from madlib.model import load

    model = load(args.model, **_given(args, *LOAD_OPTIONS))
    answer = model.ask(
        clip,
        args.question,
        **decoding,
        **groups,
        max_new_tokens=args.max_new_tokens,
        stream=None if args.json else lambda piece: print(printable(piece), end="", flush=True),
    )
    if args.json:
        print(json.dumps({**answer.to_dict(), "model": model.name}))
    else:
        print(flush=True)
        note("Weights: both {:.2f}, video {:.2f}, audio {:.2f}".format(*answer.weights))
        note(f"Given: {answer.given}")
        note("" if answer.finished else f"The answer was stopped by --max-new-tokens {args.max_new_tokens}.")
    note(model.disclaimer)


def check(args: argparse.Namespace) -> None:
    from madlib.model import load
    from madlib.tools.conformance import check_model

    findings = check_model(load(args.model, **_given(args, *LOAD_OPTIONS)))
    print(*findings, sep="\n")
    if failed := sum(not finding.holds for finding in findings):
        raise InputError(f"{args.model} failed {failed} of {len(findings)} checks.")


def download(args: argparse.Namespace) -> None:
    from madlib.benchmarks.download import download

    def agree(notice: str) -> bool:
        note(notice)
        return args.yes or not sys.stdin.isatty() or input("Download it? [y/N] ").strip().lower() in ("y", "yes")

    found = download(args.benchmark, user_path(args.folder), agree)
    found.check_media()
    note(f"{args.folder} is ready: {len(found.questions):,} questions by default. Its zip files may now be deleted.")


def record(args: argparse.Namespace) -> None:
    from madlib.runs.record import Recording
    from madlib.runs.run import Run
    from madlib.runs.settings import OPTIONS, RecordOptions
    from madlib.runs.summary import caveats

    options = RecordOptions.taken_from(_given(args, *OPTIONS) | _groups(args))
    recording = Recording(args.benchmark, args.data, args.model, args.out, options, _given(args, *LOAD_OPTIONS))
    note(recording.found.columns_note)
    recording.complete()
    if recording.ranks > 1:
        note(f"Rank {recording.rank} has finished its share of {args.out}.")
    else:
        run = Run(args.out)
        longer = (run.questions["max_tokens"] > 1).sum()
        held = f"{args.out} holds {len(run.questions):,} questions"
        if longer:
            held += f"; the answers to {longer:,} take several tokens, and were generated for each method"
        note("\n".join([f"{held}.", *caveats(run)]))


def score(args: argparse.Namespace) -> None:
    from madlib.runs import summary
    from madlib.runs.methods import RunMethod
    from madlib.runs.predictions import Predictions
    from madlib.runs.run import Run

    path = user_path(args.run_or_file)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_file():
        if options := _given(args, "method", "gamma", "query", "by", "against", "calibration", "export"):
            raise InputError(f"--{min(options)} needs a recorded run; {path} holds one method's finished answers.")
        predictions = Predictions(path)
        heading = f"{predictions.benchmark.title}, from the answers in {path}"
        print(summary.as_json({}, predictions.score()) if args.json else summary.as_text(heading, predictions.score()))
        return

    run = Run(path)
    setting = args.method or "mad", args.gamma, args.query or 0
    if args.export:
        run.export(args.export, *setting)
        note(f"Wrote {args.export}.")
        if not run.scored.any():
            return
    table = run.score(*setting, args.by)
    comparison = run.compare(setting[0], args.against, *setting[1:]) if args.against else None
    calibration = run.calibration(*setting, args.by) if args.calibration else None
    method = RunMethod(*setting[:2], run.settings)
    if args.json:
        about = {"benchmark": run.settings["benchmark"], "dataset": run.benchmark.title, "model": run.settings["model"]}
        print(summary.as_json(about | {"method": method.name, "gamma": method.gamma}, table, comparison, calibration))
    else:
        heading = f"Measured on {run.settings['model']}, for {run.benchmark.title}: {summary.setting(method)}"
        print(summary.as_text(heading, table, comparison, args.against, calibration))
    note("\n".join(summary.caveats(run, *setting)))


def reproduce(args: argparse.Namespace) -> None:
    from madlib.report.runner.reproduce import reproduce

    flags = {"model_name": args.model, "data_folder": args.data, "runs_folder": args.runs}
    flags |= _given(args, *LOAD_OPTIONS, "limit", "window", "distortion")
    given = dict(args.parameter or ()) | {name: str(value) for name, value in flags.items() if value is not None}
    reproduce(user_path(args.out), args.notebooks, given)


def lab(args: argparse.Namespace) -> None:
    from madlib.report.runner.notebooks import copy_notebooks

    folder = user_path(args.folder)
    note(f"The notebooks are in {copy_notebooks(folder)}.")
    if not args.copy_only:
        ours = [f"--notebook-dir={folder}", "--LabApp.default_url=/lab/tree/notebooks/00_tour.ipynb"]
        os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *ours, *args.jupyter_options])


def bench(args: argparse.Namespace) -> None:
    from madlib.tools.speed.run import run_bench

    result = run_bench(args.sections, args.model, args.size, args.repeats, args.device, args.dtype)
    print(json.dumps(result.to_dict(), indent=1) if args.json else result)


def selftest(args: argparse.Namespace) -> None:
    from madlib.tools.selftest import selftest

    for line in selftest(args.device, args.dtype, args.size):
        print(line, flush=True)


def demo_clip(args: argparse.Namespace) -> None:
    from madlib.demo import Scene

    if args.out.exists():
        raise InputError(f"{args.out} already exists.")
    Scene(args.see, args.hear, args.colour, args.picture_clarity, args.sound_clarity, args.seed).write(args.out)


def demo_benchmark(args: argparse.Namespace) -> None:
    from madlib.demo.benchmarks import write_benchmark

    write_benchmark(args.benchmark, args.out, args.clips)


def demo_train(args: argparse.Namespace) -> None:
    if args.out.exists():
        raise InputError(f"{args.out} already exists. Name a new folder.")

    from madlib.tools.training import train

    train(args.out, args.seed)
    note(f"Wrote {args.out}. Judge it with: madlib demo evaluate --model {args.out}")


def demo_evaluate(args: argparse.Namespace) -> None:
    from madlib.model import load
    from madlib.tools.training.evaluation import evaluate, naming, summarise

    model = load(args.model)
    table = summarise(evaluate(model, args.clips, args.methods))
    print(f"Percent, measured on the model {model.name}, with {args.clips} new clips and held-out wordings.")
    print(table.to_string(float_format="{:.1f}".format, na_rep="-", index_names=False))
    named = naming(model, repeats=max(args.clips // 40, 1))
    print("With one clear stream, in any colour: " + ", ".join(f"{kind} {share:.1f}" for kind, share in named.items()))
    print(model.disclaimer)


def note(text: str) -> None:
    if text:
        print(printable(text), file=sys.stderr)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _groups(args: argparse.Namespace) -> dict[str, Any]:
    """The options `prompt`, `frames` and `sampling`, each from the flags that are named as its fields."""
    groups: dict[str, Any] = {"prompt": Prompt, "frames": Frames, "sampling": Sampling}
    return {name: kind(**_given(args, *(field.name for field in fields(kind)))) for name, kind in groups.items()}
