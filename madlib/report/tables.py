"""Tables for a notebook and for a paper: one object shows as HTML, and saves as booktabs LaTeX and CSV."""

import html
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path

import pandas as pd

from madlib.report.latex import latex_text
from madlib.saving import replacing, spreadsheet_csv
from madlib.text import printable

PAPER_MODELS = {"Qwen2.5-Omni-7B": "Qwen2.5-Omni-7B", "VideoLLaMA2.1-7B-AV": "VideoLLaMA2-AV"}
ABSENT = "\N{EN DASH}"


def published_name(model_name: str) -> str | None:
    return PAPER_MODELS.get(Path(model_name).name)


def fixed(value: float, places: int = 1, signed: bool = False) -> str:
    """Half rounds up, as in the paper: 82.25 is 82.3."""
    if pd.isna(value):
        return ABSENT
    rounded = Decimal(f"{value:.9f}").quantize(Decimal(10) ** -places, ROUND_HALF_UP) + 0  # adding 0 drops a minus zero
    return f"{rounded:{'+' * signed}f}".replace("-", "\N{MINUS SIGN}")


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
        """Needs the booktabs and adjustbox packages."""
        columns, header = self.cells.columns, []
        if columns.nlevels == 2:
            upper = pd.Series(columns.get_level_values(0))
            spans = [
                (run.iloc[0], run.index[0] + 1, len(run)) for _, run in upper.groupby((upper != upper.shift()).cumsum())
            ]
            header = [
                " & ".join(rf"\multicolumn{{{count}}}{{c}}{{{latex_text(text)}}}" for text, _, count in spans) + r" \\",
                " ".join(rf"\cmidrule(lr){{{first}-{first + count - 1}}}" for text, first, count in spans if text),
            ]
        rows = [
            " & ".join(map(latex_text, row)) + r" \\" for row in [columns.get_level_values(-1), *self.cells.to_numpy()]
        ]
        alignment = "l" * self.label_columns + "r" * (len(columns) - self.label_columns)
        kind = "table*" if len(columns) > 5 else "table"
        lines = [
            *[
                rf"\begin{{{kind}}}",
                r"\centering",
                rf"\caption{{{latex_text(self.caption)}}}",
                rf"\label{{tab:{label}}}",
            ],
            *[r"\begin{adjustbox}{max width=\linewidth}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *header],
            *[
                rows[0],
                r"\midrule",
                *rows[1:],
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{adjustbox}",
                rf"\end{{{kind}}}",
            ],
        ]
        return "\n".join(lines) + "\n"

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
