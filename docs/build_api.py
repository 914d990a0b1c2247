"""Write api.md from the docstrings: `python docs/build_api.py`. A test checks that it is current."""

import inspect
import pkgutil
import re
from pathlib import Path
from typing import Any

import madlib

PLOTS = [name for name in madlib.report.__all__ if name.startswith("plot_")]
# Each name, with the members to show.
SECTIONS = {
    "Asking": {
        "madlib.load": "",
        "madlib.wrap": "",
        "madlib.Model": "ask ask_many assess branch_logits decode end_tokens modality_tokens forget",
        "madlib.Prompt": "",
        "madlib.Frames": "",
        "madlib.Sampling": "",
        "madlib.Answer": "tokens to_dict",
        "madlib.decoding.answer.Step": "",
        "madlib.Weights": "winner",
        "madlib.Coefficients": "",
        "madlib.InputError": "",
    },
    "Clips": {"madlib.read_clip": "", "madlib.Clip": "from_arrays frames sound part"},
    "Runs": {
        "madlib.record": "",
        "madlib.Run": "predict score compare sweep select_gamma select probabilities calibration has weights evidence "
        "has_evidence candidates choice_logits answers failures one_token export",
        "madlib.runs.selection.fit_rule": "",
        "madlib.runs.ceiling.ceiling": "",
    },
    "Methods": {
        "madlib.fusion.mad": "",
        "madlib.fusion.fuse": "",
        "madlib.Evidence": "answer_logits",
        "madlib.Method": "logits with_options",
        "madlib.LinearMethod": "",
        "madlib.GatedMethod": "gate gated_logits gate_branches",
        "madlib.Logits": "",
        "madlib.Request": "weights text_weights evidence branch_logits plain_logits branch last_position forward "
        "uncached_forward output_head layer_count kv_layer_count",
        "madlib.adapters.branch.Branch": "video audio text_start all_tokens",
    },
    "Successors": {f"madlib.methods.{name}": "" for name in ("CAD", "CFSelect", "CaRe", "SECRET", "DoLa", "MADDoLa")},
    "Figures": {f"madlib.report.{name}": "" for name in ("paper_style", *PLOTS)},
    "Tables": {
        "madlib.report.Study": "runs save credit credit_for at_defaults",
        "madlib.report.Table": "with_labels bold_best to_latex",
        **{f"madlib.report.{name}": "" for name in ("plain_table", "by_question", "outcomes")},
        **{f"madlib.report.results.{name}": "" for name in ("measured_scores", "accuracy_table", "gains")},
    },
    "Widgets": {"madlib.report.Explorer": "", "madlib.report.RunBrowser": "", "madlib.report.show": ""},
}
CONSTRUCTED = (
    "Prompt",
    "Frames",
    "Sampling",
    "Run",
    "Logits",
    "Coefficients",
    "Weights",
    "Explorer",
    "RunBrowser",
    "Study",
)


def signature(thing: Any) -> str:
    """Without annotations, or the fields of an empty group of options."""
    parameters = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    text = str(inspect.Signature(bare)).replace("<factory>", "{}")
    return re.sub(r"(Prompt|Frames|Sampling)\((\(\)|[^()])*\)", r"\1()", text)


def entry(level: str, name: str, thing: Any) -> str:
    parts = [f"{level} `{name}`"]
    if inspect.isfunction(thing) or name.endswith(CONSTRUCTED):
        parts.append(f"`{name.rpartition('.')[2]}{signature(thing)}`")
    return "\n\n".join([*parts, inspect.cleandoc(thing.__doc__)])


def reference() -> str:
    parts = ["# API reference", "Built from the docstrings by [`build_api.py`](build_api.py)."]
    for section, names in SECTIONS.items():
        parts.append(f"## {section}")
        for name, members in names.items():
            thing = pkgutil.resolve_name(name)
            parts.append(entry("###", name, thing))
            parts += [entry("####", f"{thing.__name__}.{each}", getattr(thing, each)) for each in members.split()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
