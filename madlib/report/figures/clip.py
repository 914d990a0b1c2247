"""Figures of what the model is given of a clip."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from PIL import Image
from scipy.signal import spectrogram

from madlib.decoding.answer import Answer
from madlib.distortion import BRANCHES, DISTORTIONS, branch_streams, distorter
from madlib.media import SAMPLE_RATE, Clip
from madlib.media.sampling import evenly
from madlib.report.figures.layout import GivenAxes, Panels, one_panel, panels, returned
from madlib.report.figures.saving import credit_answer
from madlib.report.style import BRANCH_LABELS, TWO_COLUMNS, Colours, Labels, label_of

if TYPE_CHECKING:
    from madlib.model import Model

SHOWN_FRAMES = 4
LOUDNESS = "magma"
MEL_BINS = 128
# CLIP's, by which Qwen's processor standardises pixels.
PIXEL_MEAN, PIXEL_SPREAD = np.array([0.481, 0.458, 0.408]), np.array([0.269, 0.261, 0.276])


def plot_given(
    model: "Model",
    clip: Clip,
    answer: Answer,
    ax: GivenAxes = None,
    labels: Labels = None,
    colours: Colours = None,
    width: float | None = None,
) -> Panels:
    """Some of the frames that the model was given, and the audio. `colours` may have a colour map for "audio"."""
    streams = answer.given.streams
    with panels(ax, [len(streams)], (2.4, 1.1), width) as axes:
        for panel, stream in zip(axes, streams, strict=True):
            panel.set_title(label_of(stream, labels))
        if "video" in streams:
            times = evenly(answer.given.frame_times, SHOWN_FRAMES)
            axes[0].imshow(np.hstack([seen_frame(clip, answer, time) for time in times]))
            middles = (np.arange(len(times)) + 0.5) * answer.given.frame_size[1]
            axes[0].set_xticks(middles, [f"{time:.1f} s" for time in times])
            without_frame(axes[0])
            axes[0].set_yticks([])
        if "audio" in streams:
            extent = (0, clip.audio_duration, 0, SAMPLE_RATE / 2000)
            draw_audio(axes[-1], log_spectrogram(clip), extent, colours, aspect="auto")
            axes[-1].set(xlabel="Time (s)", ylabel="kHz", yticks=[0, 4, 8])
    credit_answer(ax, axes[0], model, answer)
    return returned(axes)


def plot_distortions(
    model: "Model", clip: Clip, answer: Answer, ax: Axes | None = None, labels: Labels = None, colours: Colours = None
) -> Axes:
    """What each branch receives under each distortion: one frame, and the first 30 s of audio.

    Whatever the model, they are preprocessed as for Qwen2.5-Omni, and then distorted by `madlib.distortion`.
    """
    import torch
    from transformers import WhisperFeatureExtractor

    def distorted(values: np.ndarray, state: str) -> np.ndarray:
        return distorter(state, [values])(torch.from_numpy(values)).numpy()

    given, streams = ax, answer.given.streams
    if "video" in streams:
        pixels = (seen_frame(clip, answer, answer.given.frame_times[0]) / 255 - PIXEL_MEAN) / PIXEL_SPREAD
    if "audio" in streams:
        extract = WhisperFeatureExtractor(feature_size=MEL_BINS)
        [features] = extract(clip.sound(), sampling_rate=SAMPLE_RATE, padding="longest")["input_features"]
    with one_panel(ax, (TWO_COLUMNS, 2.5)) as ax:
        for row, distortion in enumerate(DISTORTIONS):
            for column, branch in enumerate(BRANCHES):
                video, audio = branch_streams(branch, distortion, "video" in streams, "audio" in streams)
                left, middle, right = column - 0.45, column, column + 0.45
                if video:
                    frame = (distorted(pixels, video) * PIXEL_SPREAD + PIXEL_MEAN).clip(0, 1)
                    ax.imshow(frame, extent=(left, middle, row + 0.45, row - 0.45))
                if audio:
                    extent = (middle, right, row + 0.45, row - 0.45)
                    draw_audio(ax, distorted(features, audio), extent, colours, like=features)
                for state, centre in ((video, column - 0.225), (audio, column + 0.225)):
                    if not state:
                        ax.text(centre, row, "left\nout", ha="center", va="center", size="small", color="0.5")
        ax.set(xlim=(-0.5, len(BRANCHES) - 0.5), ylim=(len(DISTORTIONS) - 0.5, -0.5), aspect=0.45)
        names = [label_of(branch, labels, BRANCH_LABELS).replace(" ", "\n", 1) for branch in BRANCHES]
        ax.set_xticks(range(len(BRANCHES)), names)
        ax.set_yticks(range(len(DISTORTIONS)), [label_of(distortion, labels) for distortion in DISTORTIONS])
        ax.xaxis.tick_top()
        without_frame(ax)
    credit_answer(given, ax, model, answer)
    return ax


def seen_frame(clip: Clip, answer: Answer, time: float) -> np.ndarray:
    """At the size at which the model was given it."""
    return np.asarray(Image.fromarray(clip.frames([time])[0]).resize(answer.given.frame_size[::-1]))


def log_spectrogram(clip: Clip) -> np.ndarray:
    """[frequency, time]."""
    audio = clip.sound()
    _, _, power = spectrogram(audio, window="hann", nperseg=min(400, len(audio)))
    return np.log10(power + 1e-12)


def draw_audio(
    ax: Axes, features: np.ndarray, extent: Any, colours: Colours, like: np.ndarray | None = None, **options: Any
) -> None:
    """`like` sets the colours' range."""
    low, high = np.percentile(features if like is None else like, [20, 100])
    cmap = (colours or {}).get("audio", LOUDNESS)
    ax.imshow(features, cmap, vmin=low, vmax=high, origin="lower", extent=extent, **options)


def without_frame(ax: Axes) -> None:
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    ax.grid(False)
