"""A score as the command line prints it, with what a reader must know beside it."""

import json
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from madlib.benchmarks.question import Form
from madlib.fusion import GAMMA, RULES
from madlib.options import answer_key
from madlib.runs.run import Run
from madlib.runs.scoring import SUMMARIES
from madlib.runs.statistics import CONFIDENCE
from madlib.text import one_line

REASONS_SHOWN = 3


def as_json(score: pd.DataFrame, comparison: pd.DataFrame | None) -> dict[str, Any]:
    rows = _plain(score)
    summaries = {name: rows.pop(name) for name in SUMMARIES if name in rows}
    overall = summaries.pop("overall")
    result = {
        "overall": overall.pop("accuracy"),
        **overall,
        **{name: row["accuracy"] for name, row in summaries.items()},
    }
    return result | {"groups": rows} | ({} if comparison is None else {"comparison": _plain(comparison)})


def as_text(heading: str, score: pd.DataFrame, comparison: pd.DataFrame | None, baseline: str | None) -> str:
    parts = [f"{heading}.\nPercent; low to high is a {CONFIDENCE:.0%} bootstrap interval over clips.", _table(score)]
    if comparison is not None:
        parts += [f"\nPoints gained over {baseline}, on the same questions.", _table(comparison)]
    return "\n".join(parts)


def setting(run: Run, method: str, gamma: float) -> str:
    if (alpha := run.settings["alphas"].get(method)) is not None:
        return f"{method}, alpha {alpha:g}"
    return method if answer_key(method, gamma)[1] is None else f"{method}, gamma {gamma:g}"


def conditions(runs: list[dict[str, Any]]) -> str:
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
    if limits := values("limit"):
        phrases.append(f"with a sample of {max(limits):,} clip{'s' * (max(limits) > 1)} from each set")
    return "".join(f", {phrase}" for phrase in phrases)


def caveats(run: Run, method: str | None = None, gamma: float = GAMMA, query: int = 0) -> list[str]:
    """Failures, of one method or of all that were recorded, and each way in which clips were cut down."""
    settings, lines = run.settings, []
    if method:
        errors = run.replies(method, gamma, query, run.scored).errors
    else:
        errors = run.failures["error"].reindex(run.questions.index).to_numpy(object)
        for name, strength in settings["generated"]:
            errors = np.where(pd.isna(errors), run.replies(name, strength or 0, 0).errors, errors)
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
        lines.append("madlib 0.2 began this run, so letter questions are scored by their free first token.")
    if settings["window"]:
        lines.append(f"At most the first {settings['window']:g} s of each clip is used.")
    if settings["distortion"] != "removal" and (not method or method in RULES):
        lines.append(f"Branches lack a stream by {settings['distortion']}, not by removal.")
    return [*lines, settings["disclaimer"]] if settings["disclaimer"] else lines


def _plain(table: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """With null for NaN, which JSON lacks."""
    return json.loads(json.dumps(table.to_dict("index")), parse_constant=lambda _: None)


def _table(table: pd.DataFrame) -> str:
    return table.rename(index=one_line).to_string(
        float_format="{:.1f}".format, formatters={"p": "{:.4f}".format}, na_rep="-", index_names=False
    )
