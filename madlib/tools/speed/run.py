"""Running the chosen sections."""

from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tqdm.auto import tqdm

from madlib.adapters.devices import hardware_name
from madlib.common.errors import InputError
from madlib.model import load
from madlib.tools.speed import asking, flops, methods, programs, recording, sharing
from madlib.tools.speed.results import DEFAULT_SECTIONS, SECTIONS, BenchResult, Measurement
from madlib.tools.speed.setup import BenchSetup

RUNNERS: dict[str, Callable[[BenchSetup], Iterator[Measurement]]] = {
    "ask": asking.ask_section,
    "study": recording.study_section,
    "replay": recording.replay_section,
    "flops": flops.flops_section,
    "sharing": sharing.sharing_section,
    "methods": methods.methods_section,
    "videollama2": asking.videollama2_section,
    "clips": asking.clips_section,
    "long": asking.long_section,
    "dtypes": asking.dtypes_section,
    "media": programs.media_section,
    "scale": recording.scale_section,
    "commands": programs.commands_section,
}


def run_bench(
    sections: Sequence[str] | None, model: str | None, size: str, repeats: int, device: str | None, dtype: str | None
) -> BenchResult:
    """`model` is a real one, to measure as "ask" measures random weights. Given alone, it is all that is measured."""
    if unknown := set(sections or ()) - {*SECTIONS, "all"}:
        raise InputError(f"There is no section {min(unknown)!r}. Choose from {', '.join(SECTIONS)}, or all.")
    names = SECTIONS if "all" in (sections or ()) else sections or (() if model else DEFAULT_SECTIONS)
    runners = {name: RUNNERS[name] for name in names}
    if model:
        runners[Path(model).name] = lambda bench: asking.whole_model(
            bench, Path(model).name, load(model, device, dtype)
        )
    with TemporaryDirectory() as folder:
        bench = BenchSetup(Path(folder), size, repeats, device, dtype)
        cores = f" with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        result = BenchResult(
            {
                "random weights": f"--size {size}, {str(bench.dtype).removeprefix('torch.')}",
                "hardware": hardware_name(bench.device) + (cores if bench.device.type == "cpu" else ""),
                **{library: version(library) for library in ("torch", "transformers")},
                "median of": repeats,
            }
        )
        for name in (progress := tqdm(runners, unit="section")):
            progress.set_description(f"Measuring {name}")
            result.measurements += runners[name](bench)
    return result
