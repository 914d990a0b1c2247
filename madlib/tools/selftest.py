"""`madlib selftest`: whether madlib is exact, safe and fast on this machine's device. It needs no network."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import madlib
from madlib.adapters import devices
from madlib.adapters.kernels import chosen_kernels
from madlib.adapters.memory import free_memory
from madlib.common.errors import InputError, OutOfMemory, first_line
from madlib.demo import Scene
from madlib.demo.benchmarks import write_benchmark
from madlib.model import Model, load
from madlib.tools.conformance import QUESTION, TOLERANCES, check_model, relative_difference
from madlib.tools.speed.measure import peak_tensor_megabytes
from madlib.tools.speed.run import run_bench
from madlib.tools.speed.setup import BenchSetup

FULL_SIZE_BYTES = 22e9
ATTENTION_ROWS = 8192
FAULT_AT_FORWARD = 15  # in the fourth of the six clips
RECORD_UNTIL_FAULT = (
    "import sys; from madlib.tools.selftest import record_until_fault; record_until_fault(*sys.argv[1:])"
)


class CheckFailed(Exception):
    pass


class SelfTest:
    """Each check returns what it found, or raises."""

    def __init__(self, folder: Path, device: str | None, dtype: str | None, size: str | None) -> None:
        self._folder = folder
        self.device = devices.choose_device(device)
        holds_the_7b = self.device.type == "cuda" and free_memory(self.device) > FULL_SIZE_BYTES
        self._size = size or ("full" if holds_the_7b else "bench")
        chosen = devices.choose_dtype(dtype, torch.bfloat16, self.device)
        assert chosen
        self._dtype = chosen
        self.dtype_name = str(chosen).removeprefix("torch.")
        self._clip = Scene("duck", "dog").write(folder / "duck.mp4", lossless=True)
        write_benchmark("cmm", folder / "cmm", clips=6)

    def checks(self) -> dict[str, Callable[[], str]]:
        return {
            "Cached equals uncached": self._conformance,
            "The device agrees with the CPU": self._agrees_with_cpu,
            "A device map or offloaded weights change no answer": self._offloaded,
            "Attention takes linear memory, without cuDNN": self._attention,
            "The model recovers from running out of memory": self._out_of_memory,
            "A device fault stops a run, which resumes": self._resumes,
            "Ranks share a run": self._ranks,
            "Benchmark": self._benchmark,
        }

    def _conformance(self) -> str:
        worst = {}
        for dtype in dict.fromkeys(("float32", self.dtype_name)):
            bench = BenchSetup(self._folder, "tiny", 1, str(self.device), dtype)
            findings = [each for family in ("qwen", "videollama2") for each in check_model(bench.model(family))]
            _require(all(each.holds for each in findings), "; ".join(str(each) for each in findings if not each.holds))
            worst[dtype] = max(each.difference for each in findings if "cached" in each.claim)
        return "Qwen2.5-Omni and VideoLLaMA2, to " + " and ".join(f"{x:.0e} in {name}" for name, x in worst.items())

    def _agrees_with_cpu(self) -> str:
        return self._compared(self._demo(), load("demo", "cpu"))

    def _offloaded(self) -> str:
        model = self._demo()
        self._compared(load("demo", device_map="auto"), model)
        network = model.adapter.network
        place = self.device.index if self.device.type == "cuda" else self.device.type
        names = {module: name for name, module in network.named_modules()}
        decoder = network.get_decoder()
        kept = [network.get_encoder("image"), network.get_encoder("audio"), *decoder.layers[1:]]
        kept += [decoder.norm, decoder.rotary_emb]
        offloaded = [decoder.embed_tokens, decoder.layers[0], network.lm_head]
        placement = {names[part]: place for part in kept} | {names[part]: "disk" for part in offloaded}
        return self._compared(load("demo", device_map=placement, offload_folder=self._folder / "offload"), model)

    def _attention(self) -> str:
        with chosen_kernels(self.device, self._dtype):
            _require(not torch.backends.cuda.cudnn_sdp_enabled(), "cuDNN may be chosen")
            if self.device.type == "mps":
                return "memory is not measured on MPS"
            states = torch.randn(1, 2, ATTENTION_ROWS, 128, device=self.device).to(self._dtype)
            peak = peak_tensor_megabytes(
                lambda: scaled_dot_product_attention(states, states, states, is_causal=True), self.device
            )
        matrix = 2 * ATTENTION_ROWS**2 * self._dtype.itemsize / 1e6
        found = f"{peak:.0f} MB for {ATTENTION_ROWS:,} tokens, where the attention matrix would take {matrix:.0f} MB"
        _require(peak < matrix / 2, found)
        return found

    def _out_of_memory(self) -> str:
        model = self._demo()
        before = model.ask(self._clip, QUESTION).tokens

        def exhaust(*_: object) -> None:
            torch.empty(2**58, dtype=torch.uint8, device=self.device)

        try:
            with model.adapter.network.lm_head.register_forward_hook(exhaust):
                model.ask(self._clip, QUESTION)
        except OutOfMemory:
            _require(model.ask(self._clip, QUESTION).tokens == before, "its answer changed")
            return "the same answer afterwards"
        raise CheckFailed("no error was raised")

    def _resumes(self) -> str:
        out = self._folder / "faulted"
        stopped = _python("-c", RECORD_UNTIL_FAULT, self._folder / "cmm", out, self.device)
        _require("Recording stopped" in stopped.stderr, f"it did not stop: {_last_line(stopped.stderr)}")
        run = madlib.Run(out)
        _require(0 < run.unrecorded == len(run.failures), "failures were stored")
        madlib.record("cmm", self._folder / "cmm", self._demo(), out)
        self._require_a_whole_run(out)
        return f"{len(run.recorded)} of {len(run.questions)} questions were kept"

    def _ranks(self) -> str:
        out = self._folder / "shared"
        gpus = torch.cuda.device_count() if self.device.type == "cuda" else 1
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
        recording = ["-m", "madlib", "record", "cmm", self._folder / "cmm", "--model", "demo", "--out", out]
        ended = _python(*launcher, *recording, "--device", self.device.type)
        _require(ended.returncode == 0, _last_line(ended.stderr))
        self._require_a_whole_run(out)
        if gpus == 1:
            return "two ranks on one device"
        _require("on cuda:0" in ended.stderr and "on cuda:1" in ended.stderr, "both ranks loaded onto one GPU")
        return "two ranks, each on its own GPU"

    def _benchmark(self) -> str:
        devices.free_unused_memory()
        result = run_bench(["ask"], None, self._size, 1, str(self.device), self.dtype_name)
        _require(result.same_answers or self._dtype != torch.float32, "madlib and its baselines answered differently")
        caveat = "" if result.same_answers else "in half precision, a near tie can fall either way"
        return f"{caveat}\n\n```\n{result}\n```"

    def _demo(self) -> Model:
        return load("demo", self.device)

    def _compared(self, model: Model, reference: Model) -> str:
        ours, theirs = (each.ask(self._clip, QUESTION, keep_logits=True) for each in (model, reference))
        _require(ours.tokens == theirs.tokens, f"{ours.text!r}, not {theirs.text!r}")
        found, expected = (np.stack([step.logits["av"] for step in each.steps]) for each in (ours, theirs))
        difference = relative_difference(expected, found)
        summary = f"{len(ours.tokens)} tokens equal, and logits to {difference:.0e}"
        _require(difference <= TOLERANCES[torch.float32], summary)
        return summary

    def _require_a_whole_run(self, folder: Path) -> None:
        expected = madlib.record("cmm", self._folder / "cmm", self._demo(), self._folder / "whole")
        _require(madlib.Run(folder).predict().equals(expected.predict()), "it differs from an unbroken run")


def selftest(device: str | None, dtype: str | None, size: str | None) -> Iterator[str]:
    """The lines of a report in Markdown. After the last, it raises if a check has failed."""
    start = perf_counter()
    failed = 0
    # TF32 would round float32's convolutions to 10 bits.
    with TemporaryDirectory() as folder, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        test = SelfTest(Path(folder), device, dtype, size)
        libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "accelerate"))
        yield f"madlib {madlib.__version__} on {devices.hardware_name(test.device)}, in {test.dtype_name}"
        yield f"{platform.system()}, Python {platform.python_version()}, {libraries}, CUDA {torch.version.cuda}\n"
        for claim, check in test.checks().items():
            try:
                yield f"- ok. {claim}: {check()}"
            except Exception as error:
                failed += 1
                yield f"- **FAILED.** {claim}: {type(error).__name__}: {first_line(error)}"
    yield f"\nIt took {perf_counter() - start:.0f} s."
    if failed:
        raise InputError(f"{failed} of the checks failed.")


def record_until_fault(data: str, out: str, device: str) -> None:
    """For a process of its own: on CUDA, an index out of range poisons the context. Elsewhere that is imitated."""
    model = load("demo", device)
    forwards = count()

    def fault(head: torch.nn.Module, inputs: object, logits: torch.Tensor) -> None:
        if next(forwards) >= FAULT_AT_FORWARD:
            if not logits.is_cuda:
                raise RuntimeError("an imitated fault")
            logits.flatten()[torch.tensor([logits.numel()], device=logits.device)]

    model.adapter.network.lm_head.register_forward_hook(fault)
    madlib.record("cmm", data, model, out)


def _python(*arguments: object) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)
