"""The one function that saves a figure."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from madlib.common.saving import model_folder, replacing
from madlib.common.text import one_line
from madlib.decoding.answer import Answer
from madlib.report.figures.layout import Panels, root_figure
from madlib.report.names import GAMMA_SIGN
from madlib.report.style import literal, paper_style, where_not_set

if TYPE_CHECKING:
    from madlib.model import Model

SAVING_STYLE = {"savefig.dpi": 300, "pdf.fonttype": 42, "svg.hashsalt": "madlib"}
WITHOUT_DATES = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
CREDIT_POINTS = 6.5
PADDING = 0.04  # inches

Drawn: TypeAlias = Figure | Panels


def figure_of(drawn: Drawn) -> Figure:
    return drawn if isinstance(drawn, Figure) else root_figure(np.ravel(np.array(drawn, object))[0])


@paper_style()
def set_credit(figure: Figure, credit: str) -> Text:
    """Write it under the figure's edge, where it disturbs no layout, in place of any earlier one."""
    for earlier in [text for text in figure.texts if text.get_gid() == "credit"]:
        earlier.remove()
    style: Any = {"size": CREDIT_POINTS, "color": "0.4", "ha": "center", "va": "top", "gid": "credit"}
    text = figure.text(0.5, 0, literal(credit), **style)
    fitting = 0.94 * len(credit) * figure.bbox.width / max(text.get_window_extent().width, 1)
    text.set_text("\n".join(map(literal, textwrap.wrap(one_line(credit), max(int(fitting), 1)))))
    return text


def credit_answer(given: object, ax: Axes, model: "Model", *answers: Answer) -> None:
    """Credit a figure of live answers, unless its axes were `given` by the user."""
    if given is None:
        gammas = ", ".join(dict.fromkeys(f"{each.gamma:g}" for each in answers if each.gamma is not None)) or "none"
        about = f"Measured on the model {Path(model.name).name}. {GAMMA_SIGN} = {gammas}; n = {len(answers)}."
        set_credit(root_figure(ax), about)


def save_figure(drawn: Drawn, folder: str | Path, model_name: str, name: str, credit: str = "") -> None:
    """Write `folder`/<model>/`name` as PDF, SVG and PNG, the same bytes every time. `credit` goes under it."""
    figure = figure_of(drawn)
    with where_not_set(SAVING_STYLE):
        under = set_credit(figure, credit).get_window_extent().height / figure.dpi + PADDING
        for _ in range(2):  # axes of a fixed shape settle only on the second pass
            figure.draw_without_rendering()
        page = Bbox.from_extents(0, -under, *figure.get_size_inches())
        if not (engine := figure.get_layout_engine()):  # then labels may reach past the edge
            page = Bbox.union([page, figure.get_tightbbox()])
        figure.set_layout_engine("none")  # laid out once, for every format
        for extension, metadata in WITHOUT_DATES.items():
            with replacing(model_folder(folder, model_name) / f"{name}.{extension}") as file:
                figure.savefig(file, format=extension, metadata=metadata, bbox_inches=page)
        figure.set_layout_engine(engine or "none")
