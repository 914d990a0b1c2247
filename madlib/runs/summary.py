"""A score as the command line prints it, with what a reader must know beside it."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from madlib.benchmarks.question import Form
from madlib.common.text import one_line, printable
from madlib.methods import METHODS
from madlib.runs.methods import RunMethod
from madlib.runs.run import Run
from madlib.runs.scoring import SUMMARIES
from madlib.runs.statistics import CONFIDENCE

REASONS_SHOWN = 3


def as_json(
    about: dict[str, Any],
    score: pd.DataFrame,
    comparison: pd.DataFrame | None = None,
    calibration: pd.DataFrame | None = None,
) -> str:
    rows = _plain(score)
    summaries = {name: rows.pop(name) for name in SUMMARIES if name in rows}
    overall = summaries.pop("overall")
    result = about | {"overall": overall.pop("accuracy")} | overall
    result |= {name: row["accuracy"] for name, row in summaries.items()} | {"groups": rows}
    for name, table in (("comparison", comparison), ("calibration", calibration)):
        if table is not None:
            result[name] = _plain(table)
    return json.dumps(result)


def as_text(
    heading: str,
    score: pd.DataFrame,
    comparison: pd.DataFrame | None = None,
    baseline: str | None = None,
    calibration: pd.DataFrame | None = None,
) -> str:
    parts = [f"{heading}.\nPercent; low to high is a {CONFIDENCE:.0%} bootstrap interval over clips.", _table(score)]
    if comparison is not None:
        parts += [f"\nPoints gained over {baseline}, on the same questions.", _table(comparison)]
    if calibration is not None:
        parts += ["\nAUROC and expected calibration error, from 0 to 1.", _table(calibration, places=3)]
    return printable("\n".join(parts))


def setting(method: RunMethod) -> str:
    if (alpha := getattr(method.method, "alpha", None)) is not None:
        return f"{method.name}, alpha {alpha:g}"
    return method.name if method.gamma is None else f"{method.name}, gamma {method.gamma:g}"


def conditions(runs: Sequence[dict[str, Any]]) -> str:
    """How runs with these `Run.conditions` were recorded, as the end of a sentence."""

    def values(name: str) -> list[Any]:
        return list(dict.fromkeys(run[name] for run in runs if run.get(name)))

    phrases = []
    if dtypes := values("dtype"):
        phrases.append(f"in {' and '.join(dtypes)}")
    if any(run.get("quantization") for run in runs):
        phrases.append("quantised")
    phrases += [f"with {name} in place of removal" for name in values("distortion") if name != "removal"]
    phrases += [f"with the first {seconds:g} s of each clip" for seconds in values("window")]
    phrases += [f"with {control}" for control in dict.fromkeys(each for run in runs for each in _controls(run))]
    if most := max(values("limit"), default=0):
        phrases.append(f"with a sample of {most:,} clip{'s' if most > 1 else ''} from each set")
    return "".join(f", {phrase}" for phrase in phrases)


def caveats(run: Run, method: str | None = None, gamma: float | None = None, query: int = 0) -> list[str]:
    """Failures, of one method or of all that were recorded, and each way in which clips were cut down."""
    settings = run.settings
    lines = []
    if method:
        errors = run.replies(method, gamma, query).errors
    else:
        errors = run.failures["error"].reindex(run.questions.index).to_numpy(object)
        for name, strength in settings["generated"]:
            errors = np.where(pd.isna(errors), run.replies(name, strength, scored_only=False).errors, errors)
    if reasons := Counter(errors[pd.notna(errors)]):
        lines.append(f"{reasons.total():,} failed, and count as wrong. Run `madlib record` again to retry them.")
        lines += [f"  {count} x {reason}" for reason, count in reasons.most_common(REASONS_SHOWN)]
    if reduced := run.questions["given"].str.contains(";", na=False).sum():  # its notes follow one
        lines.append(
            f"For {reduced:,} questions the model was given less than the whole clip; see run.questions.given."
        )
    if run.forced.any() and method:
        lines.append(
            "Letter questions are scored as a forced choice. no_letter counts free replies that were no letter."
        )
    if not settings["forced_choice"] and (run.questions["form"] == Form.LETTER).any():
        cause = "This run has sampling or a penalty" if settings["sampling"] else "madlib 0.2 began this run"
        lines.append(f"{cause}, so letter questions are scored by their free first token.")
    if controls := _controls(settings):
        lines.append(f"It was recorded with {', '.join(controls)}.")
    if settings["window"]:
        lines.append(f"At most the first {settings['window']:g} s of each clip is used.")
    if settings["distortion"] != "removal" and (not method or _takes_the_distortion(method)):
        lines.append(f"Branches lack a stream by {settings['distortion']}, not by removal.")
    return [*lines, settings["disclaimer"]] if settings["disclaimer"] else lines


def _controls(settings: dict[str, Any]) -> list[str]:
    """Each of the prompt's, the frames' and sampling's options that is not the default."""
    texts = {"system": "another system prompt", "history": "earlier turns", "instruction": "another instruction"}
    controls = [texts[name] for name in settings.get("prompt", ())]
    numbers = settings.get("frames", {}) | settings.get("sampling", {}) | {"plausibility": settings.get("plausibility")}
    return controls + [f"{name} {value}" for name, value in numbers.items() if value is not None]


def _takes_the_distortion(name: str) -> bool:
    return getattr(METHODS[name], "distortion", "") is None


def _plain(table: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """The table as a dict for JSON, with None for NaN."""
    return json.loads(json.dumps(table.to_dict("index")), parse_constant=lambda _: None)


def _table(table: pd.DataFrame, places: int = 1) -> str:
    return table.rename(index=one_line).to_string(
        float_format=f"{{:.{places}f}}".format, formatters={"p": "{:.4f}".format}, na_rep="-", index_names=False
    )
