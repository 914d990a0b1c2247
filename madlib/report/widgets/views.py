"""The HTML that the widgets show. It takes its text colours from the theme."""

import base64
import html
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import ipywidgets as widgets
import numpy as np
from PIL import Image, ImageOps

from madlib.common.errors import InputError
from madlib.media import SAMPLE_RATE, Clip
from madlib.media.sampling import evenly
from madlib.media.write import wav_bytes, write_video
from madlib.report.style import BRANCH_LABELS, COLOURS

SHOWN_FRAMES = 8
FRAME_BOX, PLAYER_BOX = (160, 96), (384, 216)
PLAYED_SECONDS, PLAYED_RATE = 60, 12
BAR_PIXELS = 60
DEPARTURE = f"background:{COLOURS['fused']}55;color:inherit"


def paragraph(contents: str, lines: int = 3) -> str:
    """It scrolls past so many lines, so that a widget keeps its height."""
    style = f"line-height:1.4;max-height:{1.4 * lines:g}em;overflow:auto;white-space:pre-wrap;overflow-wrap:anywhere"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style};margin:0.3em 0">{contents}</div>'


@contextmanager
def reporting(view: widgets.HTML) -> Iterator[None]:
    """Show any error in the widget, since JupyterLab hides an error in a callback."""
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        view.value = paragraph(f'<span style="color:{COLOURS["fused"]}">{html.escape(message)}</span>')


def player(clip: Clip, with_audio: bool = True) -> str:
    """The clip's start, small and in a format that browsers play, since its own may not be one."""
    seconds = min(clip.duration, PLAYED_SECONDS)
    audio = clip.sound()[: PLAYED_SECONDS * SAMPLE_RATE] if clip.has_audio and with_audio else None
    note = paragraph(f"The first {PLAYED_SECONDS} s.") if clip.duration > PLAYED_SECONDS else ""
    if clip.has_video and not clip.is_still:
        frames = clip.iter_frames(np.arange(0, seconds, 1 / PLAYED_RATE).tolist())
        write_video(
            file := io.BytesIO(), (np.asarray(_fitted(each, PLAYER_BOX)) for each in frames), PLAYED_RATE, audio
        )
        return f'<video controls src="{_address("video/mp4", file.getvalue())}" width="224" height="126"></video>{note}'
    picture = frame_strip(clip, [0.0]) if clip.has_video else ""
    if audio is None:
        return picture
    return (
        f'{picture}<audio controls src="{_address("audio/wav", wav_bytes(audio))}" style="width:224px"></audio>{note}'
    )


def frame_strip(clip: Clip, times: Sequence[float]) -> str:
    images = []
    for frame in clip.iter_frames(shown) if (shown := evenly(times, SHOWN_FRAMES)) else ():
        _fitted(frame, FRAME_BOX).save(file := io.BytesIO(), "JPEG", quality=85)
        style = "display:inline;min-width:0;max-height:64px;object-fit:contain;margin:0"
        images.append(f'<img src="{_address("image/jpeg", file.getvalue())}" alt="A frame" style="{style}">')
    return f'<div style="display:flex;gap:3px">{"".join(images)}</div>'


def marked(text: str, departures: Sequence[tuple[int, int, str]]) -> str:
    """Each departure is a start and an end in the text, with what plain decoding would have said there."""
    parts = []
    done = 0
    for start, end, plain in departures:
        start = max(start, done)
        lost = f'<del style="font-weight:normal;opacity:0.65">{html.escape(plain)}</del>'
        parts += [
            html.escape(text[done:start]),
            f' {lost}<mark style="{DEPARTURE}">{html.escape(text[start:end])}</mark>',
        ]
        done = max(end, done)
    return "".join([*parts, html.escape(text[done:])]).strip()


def push_table(
    favourites: Mapping[str, str], coefficients: Mapping[str, float], pushes: Mapping[str, float], contest: str
) -> str:
    """A row for each branch, with a bar for what it adds to the chosen token's lead."""
    scale = BAR_PIXELS / max(*map(abs, pushes.values()), 1e-9)
    rows = [_row("th", ["branch", "prefers", "coefficient", "push", html.escape(contest)])]
    for branch, push in pushes.items():
        place = f"margin-left:{BAR_PIXELS + min(push, 0) * scale:.0f}px;width:{abs(push) * scale:.0f}px"
        bar = f'<div style="{place};height:0.9em;background:{COLOURS[branch]}"></div>'
        numbers = [f"{coefficients[branch]:+z.2f}", f"{push:+z.1f}"]
        rows.append(_row("td", [BRANCH_LABELS[branch], html.escape(favourites[branch]), *numbers, bar]))
    return f'<table style="margin:0">{"".join(rows)}</table>'


def _row(tag: str, cells: Sequence[str]) -> str:
    style = "padding:0 1em 0 0;text-align:left;line-height:1.45;white-space:nowrap"
    return "<tr>" + "".join(f'<{tag} style="{style}">{cell}</{tag}>' for cell in cells) + "</tr>"


def _fitted(frame: np.ndarray, box: tuple[int, int]) -> Image.Image:
    """With even sides, as H.264 needs."""
    image = ImageOps.contain(Image.fromarray(frame), box, Image.Resampling.BILINEAR)
    return image.crop((0, 0, image.width // 2 * 2, image.height // 2 * 2))


def _address(kind: str, contents: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"
