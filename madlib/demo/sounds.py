"""What each thing sounds like: one call, ring or beat at a given pitch, where 1 is its usual one."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from madlib.media import SAMPLE_RATE


def bell(pitch: float, rng: Generator) -> np.ndarray:
    time = _time(1.6)
    partials = ((0.5, 0.3), (1, 1.0), (1.19, 0.5), (1.5, 0.3), (2, 0.8), (2.51, 0.4), (3.01, 0.3), (4.1, 0.2))
    return np.sum([gain * _ping(time, 620 * pitch * ratio, 0.8 / ratio) for ratio, gain in partials], axis=0)


def drum(pitch: float, rng: Generator) -> np.ndarray:
    time = _time(0.35)
    skin = np.sin(_phase(pitch * (75 + 110 * np.exp(-time / 0.03)))) * np.exp(-time / 0.09)
    return skin + 0.3 * rng.standard_normal(len(time)) * np.exp(-time / 0.025)


def phone(pitch: float, rng: Generator) -> np.ndarray:
    time = _time(0.65)
    phase = _phase(pitch * np.where(time * 16 % 1 < 0.5, 1050, 1350))
    return _faded(np.sin(phase) + 0.3 * np.sin(3 * phase))


def bird(pitch: float, rng: Generator) -> np.ndarray:
    chirp = np.sin(_phase(pitch * _glide(0.08, (2800, 4600, 3300)))) * _glide(0.08, (0, 1, 1, 0))
    return np.tile(np.pad(chirp, (0, 500)), 3)


def duck(pitch: float, rng: Generator) -> np.ndarray:
    return _voice(0.2, pitch, (210, 240, 215, 170), [(800, 1150, 1050), (1900, 2300, 2100), (3100,)], 0.3, rng)


def car(pitch: float, rng: Generator) -> np.ndarray:
    time = _time(0.4)
    horns = [np.sin(2 * np.pi * pitch * hz * k * time) / k**0.6 for hz in (405, 500) for k in range(1, 9)]
    return _faded(np.sum(horns, axis=0))


def clock(pitch: float, rng: Generator) -> np.ndarray:
    time = _time(0.25)
    clicks = [_ping(time, pitch * hz, 0.008) + _ping(time, pitch * hz * 2.3, 0.004) for hz in (2300, 1600)]
    return np.concatenate(clicks)


def cat(pitch: float, rng: Generator) -> np.ndarray:
    formants = [(500, 1000, 1400, 1100, 600), (3000, 2700, 2100, 1600, 1100)]
    return _voice(0.75, pitch, (520, 720, 740, 640, 470), formants, 0.02, rng)


def dog(pitch: float, rng: Generator) -> np.ndarray:
    bark = _voice(0.17, pitch, (260, 460, 380, 200), [(450, 750, 450), (900, 1400, 900)], 0.7, rng)
    return bark * _glide(0.17, (1, 1, 0.6, 0.2))


def _time(seconds: float) -> np.ndarray:
    return np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE


def _glide(seconds: float, values: Sequence[float]) -> np.ndarray:
    return np.interp(_time(seconds), np.linspace(0, seconds, len(values)), values)


def _phase(frequency: np.ndarray) -> np.ndarray:
    return 2 * np.pi * np.cumsum(frequency) / SAMPLE_RATE


def _ping(time: np.ndarray, frequency: float, decay: float) -> np.ndarray:
    return np.sin(2 * np.pi * frequency * time) * np.exp(-time / decay)


def _faded(samples: np.ndarray) -> np.ndarray:
    ramp = np.minimum(np.arange(len(samples)) / (0.015 * SAMPLE_RATE), 1)
    return samples * ramp * ramp[::-1]


def _voice(
    seconds: float,
    pitch: float,
    melody: Sequence[float],
    formants: Sequence[Sequence[float]],
    roughness: float,
    rng: Generator,
) -> np.ndarray:
    """Harmonics of a gliding pitch, shaped by the moving resonances of a mouth."""
    fundamental = pitch * _glide(seconds, melody)
    fundamental *= 1 + 0.15 * roughness * _glide(seconds, rng.standard_normal(120).tolist())
    orders = np.arange(1, int(6000 / fundamental.max()))[:, None]
    gains = sum(1 / (1 + ((orders * fundamental - _glide(seconds, formant)) / 220) ** 2) for formant in formants)
    return _faded((gains * np.sin(orders * _phase(fundamental))).sum(axis=0))
