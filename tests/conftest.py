import os

# The tests run in two processes on models too small for threads. This must precede numpy and torch.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from pathlib import Path

import chat_models
import pytest
from benchmark_files import write_music_avqa, write_omnibench
from clips import random_audio, random_frames, write_clip
from hypothesis import HealthCheck, settings
from oracle import QwenOracle

import madlib
from madlib.demo.benchmarks import write_benchmark
from madlib.tools.synthetic.qwen_omni import SIZES, write_random_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest test first, so that the other process takes the rest meanwhile."""
    items.sort(key=lambda item: "test_reproduce_regenerates" not in item.name)


@pytest.fixture(scope="session")
def media():
    return Path(__file__).parent / "media"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_random_checkpoint(folder, SIZES["tiny"])
    return folder


@pytest.fixture
def model(checkpoint):
    """On a GPU if there is one; the oracle stays on the CPU."""
    return madlib.load(checkpoint)


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return QwenOracle(checkpoint)


@pytest.fixture(scope="session")
def clip_path(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("film") / "film.mkv", random_frames(20), 10, random_audio(2))


@pytest.fixture(scope="session", autouse=True)
def _exact_float32_on_gpus():
    import torch

    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A small benchmark in each real format."""
    folder = tmp_path_factory.mktemp("data")
    for name, clips in {"cmm": 12, "avhbench": 8, "video-mme": 3, "worldsense": 2}.items():
        write_benchmark(name, folder / name, clips)
    write_omnibench(folder / "omnibench")
    write_music_avqa(folder / "music-avqa")
    return folder


@pytest.fixture(scope="session")
def demo():
    return madlib.load("demo")


@pytest.fixture(scope="session")
def cmm_run(data, demo, tmp_path_factory):
    return madlib.record("cmm", data / "cmm", demo, tmp_path_factory.mktemp("runs") / "cmm")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Tiny random checkpoints for the general adapter."""
    folders = {
        name: tmp_path_factory.mktemp(name) for name in ("sighted_and_hearing", "sighted", "hearing", "qwen3_omni")
    }
    for name, folder in folders.items():
        getattr(chat_models, f"write_{name}")(folder)
    return folders


@pytest.fixture(scope="session")
def families(checkpoint, folders):
    """A tiny random checkpoint for each adapter."""
    return {
        "qwen2.5-omni": checkpoint,
        "videollama2": Path(__file__).parent / "adapters/videollama2/checkpoint",
        **folders,
    }
