"""How every figure looks, and the one function that saves it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import seaborn as sns
from matplotlib.figure import Figure

ONE_COLUMN, TWO_COLUMNS = 3.25, 6.875  # inches, in a CVPR paper
BRANCH_LABELS = {"av": "both streams", "v": "video only", "a": "audio only", "t": "question only"}
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {"av": "#0072B2", "v": "#009E73", "a": "#E69F00", "t": "#8C8C8C", "fused": "#D55E00"}
STYLE: Any = {
    **sns.axes_style("ticks"),
    "font.family": "STIXGeneral",
    "mathtext.fontset": "stix",
    "text.parse_math": False,  # a dollar sign in a question is not a formula
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.labelsize": 7,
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


@contextmanager
def paper_style() -> Iterator[None]:
    plt.draw_if_interactive()  # starts the backend; inside the context, Jupyter's set-up of it would be undone
    with plt.rc_context(STYLE):
        yield


@paper_style()
def save_figure(figure: Figure, folder: str | Path, model_name: str, name: str) -> None:
    """Write `folder`/<model>/`name` as PDF, SVG and PNG, the same bytes every time."""
    target = Path(folder, re.sub(r"[^\w.-]", "_", Path(model_name).name))
    target.mkdir(parents=True, exist_ok=True)
    for extension, metadata in WITHOUT_DATES.items():
        figure.savefig(target / f"{name}.{extension}", metadata=metadata)
