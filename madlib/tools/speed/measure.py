"""Clocks and gauges."""

import gc
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import psutil
import torch

from madlib.common.errors import InputError


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median. Work on a GPU must end by reading its result."""
    times = []
    for _ in range(repeats):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return median(times)


def kernel_seconds(work: Callable[[], object]) -> float:
    """How long a GPU's kernels and copies run. The profiler slows only the host, so time the work again without it."""
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
        work()
    assert profile.kineto_results
    events = profile.kineto_results.events()
    return sum(event.duration_ns() for event in events if event.device_type() == torch.autograd.DeviceType.CUDA) / 1e9


def peak_tensor_megabytes(work: Callable[[], object], device: torch.device) -> float:
    """Above what was held before, which includes the weights."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(size for _, size in changes)) / 1e6


def run_python(*arguments: object, folder: Path | None = None, watch_memory: bool = False) -> tuple[float, float]:
    """The seconds that a fresh Python takes and, if watched, its peak resident megabytes."""
    start = perf_counter()
    peak = 0
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            sleep(0.005)
    if process.returncode:
        raise InputError(f"The benchmark's command failed: {' '.join(command)}")
    return perf_counter() - start, peak / 1e6
