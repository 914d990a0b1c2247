"""Tables for a notebook and for a paper: one object shows as HTML, and saves as booktabs LaTeX and CSV."""

import html
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import pandas as pd

from madlib.common.errors import InputError
from madlib.common.saving import replacing, spreadsheet_csv
from madlib.common.text import printable
from madlib.report.latex import latex_text
from madlib.report.names import METHOD_NAMES

PAPER_MODELS = {"Qwen2.5-Omni-7B": "Qwen2.5-Omni-7B", "VideoLLaMA2.1-7B-AV": "VideoLLaMA2-AV"}
ABSENT = "\N{EN DASH}"
METHOD_COLUMNS = ("method", "against", "starts from")
SETTING_COLUMNS = (
    "source",
    "model",
    "reported by",
    "benchmark",
    "dataset",
)  # only rows that share these compete to be the best
UNRANKED_COLUMNS = ("n", "gamma", "p", "low", "high", "fixed", "broken", "failed / unparsed")
LATEX = Template(r"""\begin{$kind}
\centering
\caption{$caption}
\label{tab:$label}
\begin{adjustbox}{max width=\linewidth}
$tabular
\end{adjustbox}
\end{$kind}
""")


def published_name(model_name: str) -> str | None:
    return PAPER_MODELS.get(Path(model_name).name)


def fixed(value: float, places: int = 1, signed: bool = False) -> str:
    """A number to so many places. Half rounds up, as in the paper: 82.25 is 82.3."""
    if pd.isna(value):
        return ABSENT
    rounded = Decimal(f"{value:.9f}").quantize(Decimal(10) ** -places, ROUND_HALF_UP) + 0  # adding 0 drops a minus zero
    return format(rounded, "+f" if signed else "f").replace("-", "\N{MINUS SIGN}")


class Markup(NamedTuple):
    """How one format writes data, a label that may hold LaTeX, and bold."""

    text: Callable[[str], str]
    label: Callable[[str], str]
    bold: str


IN_LATEX = Markup(latex_text, str, r"\textbf{{{}}}")
IN_HTML = Markup(html.escape, lambda label: f'<span class="mathjax_process">{html.escape(label)}</span>', "<b>{}</b>")
IN_TEXT = Markup(str, str, "{}")


@dataclass(frozen=True)
class Table:
    """It shows as HTML. `numbers` is the DataFrame behind it, which `Study.save` writes as CSV beside the LaTeX."""

    numbers: pd.DataFrame
    cells: pd.DataFrame  # as text; its columns may have two levels
    caption: str
    label_columns: int = 1  # the first columns, which are set flush left
    labels: Mapping[str, str] = field(default_factory=dict)
    bold: frozenset[tuple[int, int]] = frozenset()  # row and column

    def with_labels(self, labels: Mapping[str, str]) -> "Table":
        """A copy with these headings and row labels replaced, as in `{"mad": r"MAD ($\\gamma=2.5$)"}`.

        The new labels are raw LaTeX. All else is escaped.
        """
        return replace(self, labels={**self.labels, **labels})

    def bold_best(self, columns: Sequence[str] = (), lowest: bool = False) -> "Table":
        """A copy with the highest, or `lowest`, score of each column in bold, among rows of one source and model.

        Scores that are shown alike are tied. The default `columns` are all but counts, intervals and p.
        """
        headings = list(self.cells.columns.get_level_values(-1))
        scores = headings[self.label_columns :]
        if unknown := [name for name in columns if name not in scores]:
            raise InputError(f"This table has no column of scores called {unknown[0]!r}.")
        ranked = columns or [name for name in scores if name not in UNRANKED_COLUMNS]
        cells = pd.DataFrame(self.cells.to_numpy())
        settings = [place for place, name in enumerate(headings) if name in SETTING_COLUMNS]
        values = cells[[place for place, name in enumerate(headings) if name in ranked]].map(_leading_number)
        rivals = values.groupby([cells[place] for place in settings] or [0] * len(cells))
        is_best = values.eq(rivals.transform("min" if lowest else "max")) & (rivals.transform("count") > 1)
        best = {(row, column) for column in is_best for row in is_best.index[is_best[column]]}
        return replace(self, bold=self.bold | best)

    def save(self, folder: Path, name: str) -> None:
        files = {"csv": spreadsheet_csv(self.numbers.round(6), index=False), "tex": self.to_latex(name)}
        for extension, text in files.items():
            with replacing(folder / f"{name}.{extension}") as file:
                file.write(text.encode())

    def to_latex(self, label: str) -> str:
        """The table as LaTeX, which needs the booktabs and adjustbox packages. Refer to it as tab:`label`."""
        cells = self._written(IN_LATEX)
        columns = cells.columns
        alignment = "l" * self.label_columns + "r" * (len(columns) - self.label_columns)
        styler = cells.style.hide(axis="index")
        tabular = styler.to_latex(column_format=alignment, hrules=True, multicol_align="c", sparse_columns=True)
        if columns.nlevels == 2:  # a rule under each benchmark's name, which Styler does not draw
            titles = list(columns.get_level_values(0))
            spans = [(titles.index(title), titles.count(title)) for title in dict.fromkeys(titles) if title]
            rules = " ".join(rf"\cmidrule(lr){{{first + 1}-{first + count}}}" for first, count in spans)
            tabular = tabular.replace("\\\\\n", f"\\\\\n{rules}\n", 1)
        kind = "table*" if len(columns) > 5 else "table"
        return LATEX.substitute(kind=kind, caption=latex_text(self.caption), label=label, tabular=tabular.strip())

    def _repr_html_(self) -> str:
        table = self._written(IN_HTML).to_html(index=False, border=0, escape=False)
        # These classes keep MathJax from taking a question's dollar signs for a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{table}<p><small>{html.escape(self.caption)}</small></p></div>'
        )

    def __repr__(self) -> str:
        return printable(f"{self._written(IN_TEXT).to_string(index=False)}\n{self.caption}")

    def _written(self, markup: Markup) -> pd.DataFrame:
        def label(text: Any, is_method: bool) -> str:
            if text in self.labels:
                return markup.label(self.labels[text])
            return markup.text(str(METHOD_NAMES.get(text, text) if is_method else text))

        def cell(row: int, column: int, text: Any) -> str:
            if column < self.label_columns:
                return label(text, headings[column] in METHOD_COLUMNS)
            return markup.bold.format(markup.text(text)) if (row, column) in self.bold else markup.text(str(text))

        headings = self.cells.columns.get_level_values(-1)
        rows = [[cell(row, *each) for each in enumerate(texts)] for row, texts in enumerate(self.cells.to_numpy())]
        has_one_level = self.cells.columns.nlevels == 1  # under a benchmark's name, a heading is a group of the data
        return pd.DataFrame(rows, columns=self.cells.columns).rename(columns=lambda text: label(text, has_one_level))


def plain_table(
    numbers: pd.DataFrame, caption: str, places: int = 1, label_columns: int = 1, hidden: Sequence[str] = ()
) -> Table:
    """A `Table` of any DataFrame. The first `label_columns` name the rows, and `hidden` ones go only to the CSV."""

    def text(value: Any) -> str:
        return fixed(value, places) if isinstance(value, float) or value is pd.NA else str(value)

    cells = numbers.drop(columns=list(hidden)).astype(object).map(text).rename_axis(columns=None)
    return Table(numbers, cells, caption, label_columns)


def _leading_number(text: str) -> float:
    found = re.match(r"[+-]?\d+\.?\d*", text.replace("\N{MINUS SIGN}", "-"))
    return float(found[0]) if found else float("nan")
