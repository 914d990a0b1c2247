"""The `madlib` program. Each command imports what it needs, so that help and refusals come at once."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from madlib import __version__
from madlib.errors import InputError, first_line
from madlib.fusion import GAMMA, RULES, find_rule
from madlib.options import DEFAULT_MODEL, MAX_NEW_TOKENS, check_options


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        args = _parser().parse_args(arguments)
        args.run(args)
    except (InputError, OSError) as error:
        _note(f"madlib: {first_line(error)}.")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def ask(args: argparse.Namespace) -> None:
    from madlib.media import read_clip

    # Whatever can be refused without the model is refused before it is downloaded.
    find_rule(args.method)
    check_options(args.question, args.gamma, args.max_new_tokens, args.plausibility)
    clip = read_clip(args.clip, args.audio, args.start, args.end, args.reader)

    from madlib.model import load

    placement = {"device_map": args.device_map} if args.device_map else {}
    model = load(args.model, args.device, args.dtype, **placement)
    answer = model.ask(
        clip,
        args.question,
        method=args.method,
        gamma=args.gamma,
        max_new_tokens=args.max_new_tokens,
        plausibility=args.plausibility,
        stream=None if args.json else lambda piece: print(piece, end="", flush=True),
    )
    if args.json:
        print(json.dumps({**answer.to_dict(), "model": model.name}))
    else:
        print(flush=True)
        _note("Weights: both {:.2f}, video {:.2f}, audio {:.2f}".format(*answer.weights))
        _note(f"Given: {answer.given}")
        _note("" if answer.finished else f"The answer was stopped by --max-new-tokens {args.max_new_tokens}.")
    _note(model.disclaimer)


def reproduce(args: argparse.Namespace) -> None:
    from madlib.report.notebooks import execute_notebooks

    execute_notebooks(args.out, args.model)
    _note(f"Wrote {args.out / 'notebooks'} and {args.out / 'figures'}.")


def bench(args: argparse.Namespace) -> None:
    from madlib.bench import run_bench

    result = run_bench(args.size, args.repeats, args.device, args.dtype)
    print(json.dumps(result.to_dict()) if args.json else result)


def demo_clip(args: argparse.Namespace) -> None:
    from madlib.demo import Scene

    if args.out.exists():
        raise InputError(f"{args.out} already exists.")
    Scene(args.see, args.hear, args.colour, args.picture_clarity, args.sound_clarity, args.seed).write(args.out)


def demo_train(args: argparse.Namespace) -> None:
    if args.out.exists():
        raise InputError(f"{args.out} already exists. Name a new folder.")

    from madlib.demo.training import train

    train(args.out, args.seed)
    _note(f"Wrote {args.out}. Judge it with: madlib demo evaluate --model {args.out}")


def demo_evaluate(args: argparse.Namespace) -> None:
    from madlib.demo.evaluation import evaluate, summarise
    from madlib.model import load

    model = load(args.model)
    table = summarise(evaluate(model, args.clips, args.methods))
    print(f"Percent, measured on the model {model.name}, with {args.clips} new clips and held-out wordings.")
    print(table.to_string(float_format="{:.1f}".format, na_rep="-", index_names=False))
    print(model.disclaimer)


def _note(text: str) -> None:
    if text:
        print(text, file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    def command(
        group: "argparse._SubParsersAction[_Parser]", name: str, run: Callable[[argparse.Namespace], None], purpose: str
    ) -> Callable[..., argparse.Action]:
        sub = group.add_parser(name, help=purpose, description=purpose)
        sub.set_defaults(run=run)
        return sub.add_argument

    def hardware_options(add: Callable[..., argparse.Action]) -> None:
        add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
        add("--dtype", help="float32, bfloat16 or float16 (default: the checkpoint's own)")

    parser = _Parser(prog="madlib", description="Modality-Adaptive Decoding for audio-visual language models.")
    parser.add_argument("--version", action="version", version=f"madlib {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    model_help = "a hub id, a folder, or demo (default: %(default)s)"

    add = command(commands, "ask", ask, "answer a question about a clip")
    add("clip", help="a video, a sound or a still image")
    add("question")
    add("--audio", metavar="FILE", help="a sound file to hear in place of the clip's own sound")
    add("--model", default=DEFAULT_MODEL, help=model_help)
    add("--method", default="mad", help=f"{', '.join(RULES)} (default: %(default)s)")
    add("--gamma", type=float, default=GAMMA, help="the strength of the contrast (default: %(default)s)")
    add("--max-new-tokens", type=_count, default=MAX_NEW_TOKENS, metavar="N", help="(default: %(default)s)")
    add(
        "--plausibility",
        type=float,
        default=0.0,
        metavar="BETA",
        help="bar tokens under BETA times the top probability",
    )
    add("--start", type=float, metavar="SECONDS", help="use the clip from here")
    add("--end", type=float, metavar="SECONDS", help="use the clip up to here")
    add("--reader", help="pyav (default), or decord as in the paper's code")
    hardware_options(add)
    add("--device-map", metavar="MAP", help="such as auto, to spread the model over several devices")
    add("--json", action="store_true", help="print text, tokens, weights and more as JSON")

    add = command(commands, "reproduce", reproduce, "execute the notebooks and regenerate the figures")
    add("--model", help="a hub id, a folder, or demo (default: the notebooks' own setting, which is demo)")
    add("--out", type=Path, default=Path(), metavar="FOLDER", help="writes FOLDER/notebooks and FOLDER/figures")

    add = command(commands, "bench", bench, "time MAD against five stock passes, on random weights")
    add("--size", choices=("bench", "tiny"), default="bench", help="of the checkpoint (default: %(default)s)")
    add("--repeats", type=_count, default=3, metavar="N", help="report the median of N (default: %(default)s)")
    hardware_options(add)
    add("--json", action="store_true", help="print the result as JSON")

    demo = commands.add_parser("demo", help="the demo world and its model").add_subparsers(
        required=True, metavar="ACTION"
    )
    add = command(demo, "clip", demo_clip, "write a clip of the demo world")
    add("out", type=Path, metavar="FILE.mp4")
    add("--see", metavar="THING", help="such as duck; leave it out for sound alone")
    add("--hear", metavar="THING", help="such as dog; leave it out for a silent clip")
    add("--colour", help="(default: the thing's usual one)")
    add("--picture-clarity", type=float, default=1.0, metavar="X", help="from 0 to 1 (default)")
    add("--sound-clarity", type=float, default=1.0, metavar="X", help="from 0 to 1 (default)")
    add("--seed", type=_count, default=1)

    add = command(demo, "train", demo_train, "train the demo model from nothing")
    add("out", type=Path, metavar="FOLDER")
    add("--seed", type=_count, default=1)

    add = command(demo, "evaluate", demo_evaluate, "score a model on new clips and held-out wordings")
    add("--model", default="demo", help=model_help)
    add("--clips", type=_count, default=400, metavar="N", help="(default: %(default)s)")
    add("--methods", nargs="+", default=["base"], metavar="METHOD", help="(default: base)")
    return parser
