"""The demo world: two-second clips that show one thing and play the sound of one thing, usually the same."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from madlib.common.errors import InputError
from madlib.demo import drawings, sounds
from madlib.media import SAMPLE_RATE, Clip
from madlib.media.write import LOSSLESS, PLAYABLE, write_video

SECONDS, FRAME_RATE, SIDE = 2, 8, 168
SOUND_SAMPLES = SECONDS * SAMPLE_RATE // 1024 * 1024  # whole AAC frames, so that the mp4 adds no padding
# The two correlations that the model can learn to lean on.
AGREEMENT = 0.9
USUAL_COLOUR = 0.8
FAINTEST = 0.06  # the opacity of a thing at clarity 0
SIGNAL_TO_NOISE = (-20, 15)  # decibels at clarity 0 and 1


@dataclass(frozen=True)
class Thing:
    drawing: Callable[[drawings.Pen], None]
    call: Callable[[float, Generator], np.ndarray]
    period: float  # seconds from one call to the next
    sounding: str
    usual_colour: str


THINGS = {
    "bell": Thing(drawings.bell, sounds.bell, 0.9, "ringing", "yellow"),
    "drum": Thing(drawings.drum, sounds.drum, 0.4, "beating", "red"),
    "phone": Thing(drawings.phone, sounds.phone, 0.95, "ringing", "green"),
    "bird": Thing(drawings.bird, sounds.bird, 0.6, "chirping", "blue"),
    "duck": Thing(drawings.duck, sounds.duck, 0.4, "quacking", "yellow"),
    "car": Thing(drawings.car, sounds.car, 0.65, "honking", "red"),
    "clock": Thing(drawings.clock, sounds.clock, 0.5, "ticking", "blue"),
    "cat": Thing(drawings.cat, sounds.cat, 1.0, "meowing", "orange"),
    "dog": Thing(drawings.dog, sounds.dog, 0.5, "barking", "brown"),
}
COLOURS = {
    "red": (215, 40, 45),
    "orange": (245, 140, 30),
    "yellow": (245, 210, 35),
    "green": (45, 165, 75),
    "blue": (50, 105, 220),
    "brown": (135, 90, 55),
}


@dataclass(frozen=True)
class Scene:
    """One clip. `seen` or `heard` is None where that stream is absent; clarity runs from 0, barely there, to 1."""

    seen: str | None
    heard: str | None
    colour: str | None = None  # the usual one, if not given
    picture_clarity: float = 1.0
    sound_clarity: float = 1.0
    seed: int = 1

    def __post_init__(self) -> None:
        for name, known in ((self.seen, THINGS), (self.heard, THINGS), (self.colour, COLOURS)):
            if name is not None and name not in known:
                raise InputError(f"The demo world has no {name!r}. Choose from {', '.join(known)}.")
        if not (0 <= self.picture_clarity <= 1 and 0 <= self.sound_clarity <= 1):
            raise InputError("Clarity must be between 0 and 1.")
        if self.seen and not self.colour:
            object.__setattr__(self, "colour", THINGS[self.seen].usual_colour)

    def write(self, path: str | os.PathLike[str], lossless: bool = False) -> Path:
        """Save it as an mp4. Measure on a lossless one, which is the same with every encoder but not for browsers."""
        frames, sound = self._streams()
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with Path(path).open("wb") as file:
            write_video(file, frames, FRAME_RATE, sound, LOSSLESS if lossless else PLAYABLE)
        return Path(path)

    def clip(self) -> Clip:
        """The scene as a clip, with no file."""
        frames, sound = self._streams()
        return Clip.from_arrays(frames, FRAME_RATE, sound, SAMPLE_RATE)

    def _streams(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        if not self.seen and not self.heard:
            raise InputError("A clip needs something seen or something heard.")
        times = [i / FRAME_RATE for i in range(SECONDS * FRAME_RATE)]
        return np.stack(list(self.frames(times))) if self.seen else None, self.sound() if self.heard else None

    def frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        """The thing rocks gently. As clarity falls it blurs and fades into patchy fog."""
        assert self.seen
        assert self.colour
        rng = np.random.default_rng([self.seed, 0])
        murk = 1 - self.picture_clarity
        figure = drawings.sprite(THINGS[self.seen].drawing, COLOURS[self.colour], 2 * int(rng.integers(66, 77)))
        centred = Image.new("RGBA", (SIDE, SIDE))
        centred.paste(figure, ((SIDE - figure.width) // 2,) * 2)
        shift = tuple(rng.uniform(-7, 7, 2))
        phase = rng.uniform(0, 2 * np.pi)
        patches = 205 + rng.normal(0, 6, 3) + murk * (rng.normal(0, 24, (9, 9, 1)) + rng.normal(0, 9, (9, 9, 3)))
        fog = Image.fromarray(patches.clip(0, 255).astype(np.uint8)).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        opacity = FAINTEST + (1 - FAINTEST) * self.picture_clarity**2
        for time in times:
            rocked = centred.rotate(6 * np.sin(phase + 5 * time), Image.Resampling.BILINEAR, translate=shift)
            frame = Image.blend(fog, Image.composite(rocked.convert("RGB"), fog, rocked), opacity)
            yield np.asarray(frame.filter(ImageFilter.BoxBlur(4 * murk**2)))

    def sound(self) -> np.ndarray:
        """The thing's call, repeated. As clarity falls it sinks into a hiss."""
        assert self.heard
        rng = np.random.default_rng([self.seed, 1])
        thing = THINGS[self.heard]
        length = SOUND_SAMPLES
        call = thing.call(rng.uniform(0.88, 1.12), rng)
        calls = np.zeros(length)
        for start in np.arange(rng.uniform(0.02, 0.3), SECONDS, thing.period * rng.uniform(0.9, 1.2)):
            part = calls[round(start * SAMPLE_RATE) :][: len(call)]
            part += call[: len(part)]
        gain = 10 ** (np.interp(self.sound_clarity, (0, 1), SIGNAL_TO_NOISE) / 20)
        hiss = np.convolve(rng.standard_normal(length), 0.7 ** np.arange(12), "same")
        mix = gain * calls / calls.std() + hiss / hiss.std()
        return (mix * rng.uniform(0.3, 0.7) / np.abs(mix).max()).astype(np.float32)


def random_scene(rng: Generator, agreement: float = AGREEMENT, usual_colour: float = USUAL_COLOUR) -> Scene:
    """A scene with both streams. The options are the chances that the thing seen is heard, and has its usual colour."""
    seen = pick(rng, list(THINGS))
    heard = seen if rng.random() < agreement else pick(rng, [thing for thing in THINGS if thing != seen])
    usual = THINGS[seen].usual_colour
    colour = usual if rng.random() < usual_colour else pick(rng, [name for name in COLOURS if name != usual])
    return Scene(seen, heard, colour, rng.random(), rng.random(), int(rng.integers(2**62)))


def pick(rng: Generator, options: Sequence[str]) -> str:
    return options[int(rng.random() * len(options))]
