"""How every figure looks, and the one function that saves it."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from madlib.common.saving import model_folder, replacing
from madlib.common.text import one_line
from madlib.methods import METHODS

ONE_COLUMN, TWO_COLUMNS = 3.25, 6.875  # inches, in a CVPR paper
CHARACTERS_AN_INCH = 22
LINE_INCHES = 0.12  # of a credit
BRANCH_LABELS = {"av": "both streams", "v": "video only", "a": "audio only", "t": "question only"}
# From Okabe and Ito's palette and Tol's, which colour-blind readers can tell apart.
COLOURS = {"av": "#0072B2", "v": "#009E73", "a": "#E69F00", "t": "#8C8C8C", "fused": "#D55E00"}
METHOD_COLOURS = {name: method.colour for name, method in METHODS.items()} | {"fitted": "#999933"}
GAMMA_SIGN = "\N{GREEK SMALL LETTER GAMMA}"
# For the scripts that STIX lacks, where the machine has them. DejaVu comes with matplotlib.
OTHER_FONTS = (
    *("DejaVu Sans", "Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Thai"),
    *("Arial Unicode MS", "Microsoft YaHei", "Nirmala UI", "Leelawadee UI"),
)
STYLE: Any = {
    **sns.axes_style("ticks"),
    "font.family": ["STIXGeneral", *(name for name in OTHER_FONTS if name in get_font_names())],
    "mathtext.fontset": "stix",
    "text.parse_math": False,  # a dollar sign in a question is not a formula
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.handletextpad": 0.4,
    "xtick.labelsize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "figure.constrained_layout.use": True,
    "figure.dpi": 150,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,
    "svg.hashsalt": "madlib",
}
WITHOUT_DATES = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def method_colour(method: str) -> str:
    """A method's colour in every figure. A user's own rule is black."""
    return METHOD_COLOURS.get(method, "black")


@contextmanager
def paper_style() -> Iterator[None]:
    plt.draw_if_interactive()  # starts the backend; inside the context, Jupyter's set-up of it would be undone
    with plt.rc_context(STYLE):
        yield


@paper_style()
def save_figure(figure: Figure, folder: str | Path, model_name: str, name: str, credit: str = "") -> None:
    """Write `folder`/<model>/`name` as PDF, SVG and PNG, the same bytes every time. `credit` goes under it."""
    if credit and not figure.get_supxlabel():
        lines = textwrap.wrap(one_line(credit), round(CHARACTERS_AN_INCH * figure.get_figwidth()))
        figure.supxlabel("\n".join(lines), color="0.35")
        figure.set_figheight(figure.get_figheight() + LINE_INCHES * (len(lines) - 1))
    for _ in range(2):  # axes of a fixed shape settle only on the second pass
        figure.draw_without_rendering()
    figure.set_layout_engine("none")  # laid out once, for every format
    for extension, metadata in WITHOUT_DATES.items():
        with replacing(model_folder(folder, model_name) / f"{name}.{extension}") as file:
            figure.savefig(file, format=extension, metadata=metadata)
