"""Tables for a notebook and for a paper: one object shows as HTML, and saves as booktabs LaTeX and CSV."""

import html
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from string import Template

import pandas as pd

from madlib.common.saving import replacing, spreadsheet_csv
from madlib.common.text import printable
from madlib.report.latex import latex_text

PAPER_MODELS = {"Qwen2.5-Omni-7B": "Qwen2.5-Omni-7B", "VideoLLaMA2.1-7B-AV": "VideoLLaMA2-AV"}
ABSENT = "\N{EN DASH}"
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


@dataclass(frozen=True)
class Table:
    numbers: pd.DataFrame  # in full, for the CSV
    cells: pd.DataFrame  # as text; its columns may have two levels
    caption: str
    label_columns: int = 1  # the first columns, which are set flush left

    def save(self, folder: Path, name: str, credit: str) -> "Table":
        credited = replace(self, caption=f"{self.caption} {credit}".strip())
        files = {"csv": spreadsheet_csv(self.numbers.round(6), index=False), "tex": credited.to_latex(name)}
        for extension, text in files.items():
            with replacing(folder / f"{name}.{extension}") as file:
                file.write(text.encode())
        return credited

    def to_latex(self, label: str) -> str:
        """The table as LaTeX, which needs the booktabs and adjustbox packages."""
        columns = self.cells.columns
        styler = self.cells.style.hide(axis="index").format(latex_text).format_index(latex_text, axis="columns")
        alignment = "l" * self.label_columns + "r" * (len(columns) - self.label_columns)
        tabular = styler.to_latex(column_format=alignment, hrules=True, multicol_align="c", sparse_columns=True)
        if columns.nlevels == 2:  # a rule under each benchmark's name, which Styler does not draw
            titles = list(columns.get_level_values(0))
            spans = [(titles.index(title), titles.count(title)) for title in dict.fromkeys(titles) if title]
            rules = " ".join(rf"\cmidrule(lr){{{first + 1}-{first + count}}}" for first, count in spans)
            tabular = tabular.replace("\\\\\n", f"\\\\\n{rules}\n", 1)
        kind = "table*" if len(columns) > 5 else "table"
        return LATEX.substitute(kind=kind, caption=latex_text(self.caption), label=label, tabular=tabular.strip())

    def _repr_html_(self) -> str:
        table = self.cells.to_html(index=False, border=0, escape=True)
        # These classes keep MathJax from taking a question's dollar signs for a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{table}<p><small>{html.escape(self.caption)}</small></p></div>'
        )

    def __repr__(self) -> str:
        return printable(f"{self.cells.to_string(index=False)}\n{self.caption}")


def plain_table(numbers: pd.DataFrame, caption: str, places: int = 1, label_columns: int = 1) -> Table:
    cells = numbers.map(lambda value: fixed(value, places) if isinstance(value, float) else str(value))
    return Table(numbers, cells, caption, label_columns)
