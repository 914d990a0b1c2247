from pathlib import Path

import pytest
from clips import random_frames, random_sound, write_film
from oracle import QwenOracle

import madlib
from madlib.models.synthetic import SIZES, write_random_checkpoint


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
def film(tmp_path_factory):
    return write_film(tmp_path_factory.mktemp("film") / "film.mkv", random_frames(20), 10, random_sound(2))


@pytest.fixture(scope="session", autouse=True)
def _exact_float32_on_gpus():
    import torch

    torch.backends.cudnn.allow_tf32 = False
