"""How figures look: madlib's style, colours and labels, each of which gives way to the user's own."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.font_manager import get_font_names

from madlib.common.text import one_line
from madlib.methods import METHODS
from madlib.report.latex import latex_text

ONE_COLUMN, TWO_COLUMNS = 3.25, 6.875  # inches, in a CVPR paper
BRANCH_LABELS = {"av": "both streams", "v": "video only", "a": "audio only", "t": "question only"}
# From Okabe and Ito's palette and Tol's, which colour-blind readers can tell apart.
COLOURS = {"av": "#0072B2", "v": "#009E73", "a": "#E69F00", "t": "#8C8C8C", "fused": "#D55E00"}
METHOD_COLOURS = {name: method.colour for name, method in METHODS.items()}
OWN_COLOURS = ("black", "#999933", "#EE3377", "#7F3FBF", "#8B5A2B")  # for a user's rules; no built-in method has one
# For the scripts that STIX lacks, where the machine has them. DejaVu comes with matplotlib.
OTHER_FONTS = (
    *("DejaVu Sans", "Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Thai"),
    *("Arial Unicode MS", "Microsoft YaHei", "Nirmala UI", "Leelawadee UI"),
)
FONTS = {
    "font.family": ["STIXGeneral", *(name for name in OTHER_FONTS if name in get_font_names())],
    "mathtext.fontset": "stix",
}
# For what a plot adds to the user's axes too. Sizes are relative, so that they follow the user's font.size.
CONTENT_STYLE = {
    "axes.titlesize": "medium",
    "legend.fontsize": "small",
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.4,
}
FIGURE_STYLE = {
    "font.size": 8,
    "xtick.labelsize": "small",
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "figure.constrained_layout.use": True,
    "figure.dpi": 150,
}

Labels = Mapping[str, str] | None
Colours = Mapping[str, Any] | None


def is_set_by_user(key: Any) -> bool:
    return plt.rcParams[key] != plt.rcParamsDefault[key]


@contextmanager
def where_not_set(style: Mapping[str, Any]) -> Iterator[None]:
    """Apply those of these rcParams that the user has left at matplotlib's defaults."""
    plt.draw_if_interactive()  # starts the backend; inside the context, Jupyter's set-up of it would be undone
    unset: Any = {key: value for key, value in style.items() if not is_set_by_user(key)}
    with plt.rc_context(unset):
        yield


@contextmanager
def paper_style() -> Iterator[None]:
    """madlib's style, for a figure of your own. Whatever you have changed in rcParams stays."""
    has_own_font = any(map(is_set_by_user, ("font.family", "font.serif", "font.sans-serif", "text.usetex")))
    with where_not_set(CONTENT_STYLE | FIGURE_STYLE | ({} if has_own_font else FONTS)):
        yield


def literal(text: str) -> str:
    """Text that matplotlib draws as it is written: a dollar sign in a question is not a formula."""
    if plt.rcParams["text.usetex"]:
        return latex_text(text)
    text = one_line(text).replace("$", r"\$" if plt.rcParams["text.parse_math"] else "$")
    return re.sub("^_", "\N{ZERO WIDTH SPACE}_", text)  # a legend leaves out a label that begins with an underscore


def label_of(key: str, labels: Labels, names: Labels = None) -> str:
    """The user's label, which may hold maths, or else our name for it, or else the key."""
    if labels and key in labels:
        return labels[key]
    return literal((names or {}).get(key, key))


def method_colours(methods: Iterable[str], colours: Colours = None) -> dict[str, Any]:
    """A built-in method has one colour in every figure. Others take turns, in the user's cycle if there is one."""
    known = METHOD_COLOURS | dict(colours or {})
    users = plt.rcParams["axes.prop_cycle"].by_key().get("color") if is_set_by_user("axes.prop_cycle") else None
    spare = cycle(users or OWN_COLOURS)
    return {method: known[method] if method in known else next(spare) for method in dict.fromkeys(methods)}
