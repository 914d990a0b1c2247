"""What every notebook starts from: one model, its runs, and where its figures go."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from madlib.common.errors import AbsentModel, InputError
from madlib.common.saving import model_folder
from madlib.fusion import GAMMA
from madlib.report.credit import CAVEAT, PUBLISHED_CREDIT, credit, with_origin
from madlib.report.figures.saving import Drawn, figure_of, save_figure, set_credit
from madlib.report.folders import project_path
from madlib.report.parameters import Need, StudyOptions, asked_methods, benchmark_needs
from madlib.report.recorder import Recorder
from madlib.report.remarks import say_skipped
from madlib.report.tables import Table, published_name
from madlib.runs.run import Run
from madlib.runs.summary import conditions

if TYPE_CHECKING:
    from madlib.model import Model


class Study:
    """One model, its runs, and the folder for its figures. Paths start from the folder above `notebooks`.

    - `data_folder`: holds a folder for each benchmark. `"demo"` is the demo world, and the default for the demo model.
    - `baselines`: the methods to record beside those that are replayed.
    - `options`: the notebooks' other parameters, such as `limit` and `dtype`.
    """

    def __init__(
        self,
        model_name: str,
        data_folder: str = "",
        runs_folder: str = "runs",
        figures: str = "figures",
        gamma: float = GAMMA,
        baselines: Sequence[str] = (),
        **options: Any,
    ) -> None:
        if not isinstance(figures, str):
            raise InputError(f"figures must be text, not {figures!r}.")
        self._recorder = Recorder(StudyOptions(model_name, data_folder, runs_folder, **options), Path.cwd())
        self._folders = self._recorder.folders
        self.name = Path(self._folders.model_name).name
        self.in_demo_world = self._folders.in_demo_world
        self._figures = self.path(figures)
        self._gamma = gamma
        self._baselines = baselines
        self._runs: dict[Path, Run] = {}  # every one handed out, of any model

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> "Study":
        """The study of a notebook, from its `globals()`."""
        options = asdict(StudyOptions.among(parameters))
        options |= {name: parameters[name] for name in ("figures", "gamma") if name in parameters}
        return cls(**options, baselines=asked_methods(parameters))

    @staticmethod
    def path(name: str) -> Path:
        return project_path(name, Path.cwd())

    @property
    def model(self) -> "Model":
        return self._recorder.model or self._recorder.load()

    def model_if_here(self) -> "Model | None":
        """For a notebook that can do most of its work from copied runs."""
        try:
            return self.model
        except AbsentModel:
            return None

    @property
    def at_defaults(self) -> bool:
        """Whether this is the demo model in its own world, with the default gamma and recording options."""
        # A run may have been begun with other options, which it then keeps.
        is_usual = conditions([run.conditions for run in self._runs.values()]) in ("", ", in float32")
        options = replace(self._recorder.options, runs_folder="runs", data_folder="")
        return self.in_demo_world and options == StudyOptions() and self._gamma == GAMMA and is_usual

    @property
    def credit(self) -> str:
        """The model, how it was run, gamma and n, for every run that this study has given out."""
        return self.credit_for(*self._runs.values())

    def credit_for(self, *runs: Run, gamma: str = "", n: str = "") -> str:
        """The credit of a result from only these runs. Give `gamma` or `n` in words where they are others."""
        by_model: dict[str, list[dict[str, Any]]] = {}
        for run in runs:
            by_model.setdefault(run.folder.parent.name, []).append(run.conditions)
        own = by_model.pop(self._folders.own_runs.name, None) or self._live_settings()
        sizes = {run.benchmark.title: int(run.scored.sum()) or len(run.questions) for run in runs}
        counts = ", ".join(f"{size:,} ({title})" for title, size in sizes.items())
        return credit(self.name, own, by_model, gamma or f"{self._gamma:g}", n or counts)

    @property
    def paper_model(self) -> str | None:
        """The paper's name for this model, if these are its experiments."""
        return None if self.in_demo_world else published_name(self.name)

    def runs(self, *benchmarks: str) -> dict[str, Run]:
        """Records what is missing and reuses what is there. A benchmark that cannot be had is named and skipped."""
        return self._recorded(benchmark_needs(benchmarks, self._gamma, self._baselines))

    def own_run(self, table: str, one_token: bool = False) -> Run | None:
        """A run of the user's table or, given none, of a small one about the demo world.

        With `one_token`, only the questions on which any rule can be replayed, if it has some to score.
        """
        need = Need("table", gammas=(self._gamma,), table=table)
        if not self._folders.data(need).exists() and not self._recorder.stored(need):
            raise InputError(f"{table} does not exist.")
        if (run := self._recorded([need]).get("table")) is None:
            return None
        if not table:
            run.benchmark = replace(run.benchmark, title="the demo table")
        longer = run.scored & (run.questions["max_tokens"] > 1).to_numpy()
        if one_token and 0 < longer.sum() < run.scored.sum():
            count = f"{longer.sum():,} of your {run.scored.sum():,} questions"
            say_skipped(f"A rule cannot be replayed on the part with longer answers, {count}")
            return run.one_token()
        return run

    def other_models(self, runs: dict[str, Run]) -> dict[str, dict[str, Run]]:
        """The runs that other models have in the run folder, if they are finished and of the very same questions."""
        found: dict[str, dict[str, Run]] = {}
        for name, ours in runs.items():
            wanted = _labelled_questions(ours)
            for described in sorted(self._folders.all_runs.glob(f"*/{ours.folder.name}/run.json")):
                model = described.parents[1].name
                is_namesake = model in (self.name, ours.folder.parent.name)  # such as an earlier demo model
                if is_namesake or not (run := self._recorder.opened(described.parent, name)):
                    continue
                theirs = _labelled_questions(run)
                if theirs == wanted and not run.unrecorded:
                    run.benchmark = ours.benchmark  # an older run does not say whether it is of the demo world
                    found.setdefault(model, {})[name] = self._runs[run.folder] = run
                else:
                    counts = f"{len(theirs & wanted):,} of these {len(wanted):,} and {len(theirs - wanted):,} more"
                    cause = "is not finished" if run.unrecorded else f"has other questions ({counts})"
                    say_skipped(f"The run of {model} on {ours.benchmark.title} {cause}")
        return found

    def save(self, result: Drawn | Table | None, name: str, credit: str | None = None) -> Table | None:
        """Write a figure as PDF, SVG and PNG, or a table as LaTeX and CSV, each with the credit. A table is returned.

        The demo's caveat is written to the files only, since a notebook states it once at its top.
        """
        credit = self.credit if credit is None else credit
        shown = credit.removesuffix(CAVEAT).strip()
        if result is None or (isinstance(result, Table) and result.numbers.empty):
            return None
        if not isinstance(result, Table):
            save_figure(result, self._figures, self.name, name, credit)
            set_credit(figure_of(result), shown)
            return None
        numbers = with_origin(result.numbers, self.name, self._gamma)
        has_published = "source" in numbers and (numbers["source"] == "published").any()
        caption = f"{result.caption} {PUBLISHED_CREDIT if has_published else ''}".strip()
        saved = replace(result, numbers=numbers, caption=f"{caption} {credit}".strip())
        saved.save(model_folder(self._figures, self.name), name)
        return replace(saved, caption=f"{caption} {shown}".strip())

    def _live_settings(self) -> list[dict[str, Any]]:
        options, model = self._recorder.options, self._recorder.model
        return [model.describe() | {"distortion": options.distortion, "window": options.window}] if model else []

    def _recorded(self, needs: list[Need]) -> dict[str, Run]:
        recorder = self._recorder
        had_model = self._recorder.model is not None
        try:
            runs = {need.benchmark: recorder.finished_run(need) for need in needs}
        finally:
            if not had_model:
                recorder.release()
        self._runs |= {run.folder: run for run in runs.values() if run}
        return {name: run for name, run in runs.items() if run}


def _labelled_questions(run: Run) -> set[tuple[str, str, str]]:
    return set(run.questions.loc[run.scored, ["id", "prompt", "label"]].itertuples(index=False, name=None))
