"""Choosing a question from one or several runs of any size: by run, by search and by page."""

from collections.abc import Callable, Mapping, Sequence

import ipywidgets as widgets
import numpy as np

from madlib.common.errors import InputError
from madlib.runs.run import Run

PAGE = 200  # questions; a longer list makes a browser slow
TITLE_CHARACTERS = 120

Runs = Run | Sequence[Run] | Mapping[str, Run]


def listed(runs: Runs) -> list[Run]:
    found = [runs] if isinstance(runs, Run) else list(runs.values() if isinstance(runs, Mapping) else runs)
    if not found or not all(isinstance(run, Run) for run in found):
        raise InputError("Give a Run, or a list or dict of them.")
    return found


class QuestionPicker:
    """It fills `choice` with a page of questions, and calls `on_pick` with the row that the user chooses."""

    def __init__(self, runs: Runs, choice: widgets.Select | widgets.Dropdown, on_pick: Callable[[int], None]) -> None:
        self._runs = listed(runs)
        self._titles = [run.questions["id"] + ": " + run.questions["prompt"] for run in self._runs]
        titles = [run.benchmark.title for run in self._runs]
        if len(set(titles)) < len(titles):
            titles = [f"{run.model_name}: {run.folder.name}" for run in self._runs]
        options = [(title, place) for place, title in enumerate(titles)]
        self.benchmark = widgets.Dropdown(options=options, layout={"width": "150px", "flex": "0 0 auto"})
        self.search = widgets.Text(placeholder="Search the questions", layout={"width": "150px", "flex": "1 1 auto"})
        self.previous = widgets.Button(description="Previous", layout={"width": "auto", "flex": "0 0 auto"})
        self.next = widgets.Button(description="Next", layout={"width": "auto", "flex": "0 0 auto"})
        self.shown = widgets.Label(layout={"flex": "0 0 auto"})
        self.pager = [self.search, self.previous, self.shown, self.next]
        self.choice = choice
        self.row: int | None = None  # the one last picked
        self._on_pick = on_pick
        self._among: np.ndarray | None = None
        self._page = 0
        self._is_filling = False
        self.benchmark.observe(self._change_run, "value")
        self.search.observe(lambda _: self.turn_to(0), "value")
        self.previous.on_click(lambda _: self.turn_to(self._page - 1))
        self.next.on_click(lambda _: self.turn_to(self._page + 1))
        choice.observe(self._pick, "value")
        self.turn_to(0)

    @property
    def run(self) -> Run:
        return self._runs[self.benchmark.value]

    def keep_only(self, among: np.ndarray) -> None:
        self._among = among
        self.turn_to(self._page)

    def turn_to(self, page: int) -> None:
        """The question on show stays, so that listing never waits for a decoder."""
        titles = self._titles[self.benchmark.value]
        is_found = titles.str.contains(self.search.value.strip(), case=False, regex=False).to_numpy(bool)
        rows = np.flatnonzero(is_found if self._among is None else is_found & self._among)
        last_page = max(len(rows) - 1, 0) // PAGE
        self._page = min(max(page, 0), last_page)
        first = self._page * PAGE
        on_page = rows[first : first + PAGE].tolist()
        self.shown.value = f"{first + bool(on_page):,} to {first + len(on_page):,} of {len(rows):,}"
        self.previous.disabled = self._page == 0
        self.next.disabled = self._page == last_page

        self._is_filling = True
        self.choice.options = list(zip(titles.iloc[on_page].str.slice(0, TITLE_CHARACTERS), on_page, strict=True))
        self.choice.value = self.row if self.row in on_page else None
        self._is_filling = False

    def _change_run(self, _: object) -> None:
        self.row = self._among = None
        self.turn_to(0)

    def _pick(self, change: Mapping[str, int | None]) -> None:
        if not self._is_filling and (row := change["new"]) is not None:
            self.row = row
            self._on_pick(row)
