"""Every plot function, as a user puts it in a paper. MADLIB_SCREENSHOTS names a folder to keep pictures in."""

import os
from functools import partial
from itertools import combinations
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.text import Text

import madlib
from madlib import report
from madlib.demo import Scene
from madlib.report import assessment, cost, reported, results
from madlib.report.figures.saving import figure_of, save_figure
from madlib.report.lens import logit_lens
from madlib.report.style import METHOD_COLOURS, OWN_COLOURS

# Each plot, with a key that it shows a label for, and one that it has a colour for.
KEYS = {
    "accuracies": ("mad", "mad"),
    "gamma_curves": ("mad", "mad"),
    "reported": ("mad", "mad"),
    "accuracy_against_cost": ("mad", "mad"),
    "costs": ("madlib", "madlib"),
    "assessment": ("v", "v"),
    "lens": ("video only", "video only"),
    "weights": ("a", "a"),
    "branches": ("v", "Yes"),
    "idea": ("v", "v"),
    "given": ("video", None),
    "distortions": ("noise", None),
    "tokens": (None, "fused"),
}
every_plot = pytest.mark.parametrize("name", KEYS)


@pytest.fixture(autouse=True)
def _figures_are_closed():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def plots(demo, cmm_run, data, tmp_path_factory):
    runs = {
        "cmm": cmm_run,
        "avhbench": madlib.record("avhbench", data / "avhbench", demo, tmp_path_factory.mktemp("a")),
    }
    weights = madlib.record("modality", data / "video-mme", demo, tmp_path_factory.mktemp("m")).weights()
    methods = ["base", "vcd-extended", "mad"]
    measured = results.measured_scores("demo", runs, methods)
    scores = results.joined(measured, results.published_scores(["cmm", "avhbench"], methods))
    clip, question = Scene("duck", "dog").clip(), "Do you hear a duck quacking?"
    answer = demo.ask(clip, question, keep_logits=True)
    costs, _ = cost.read_bench()
    arguments = {
        "accuracies": [scores],
        "gamma_curves": [results.swept_scores(runs, ["mad", "argmax"], [0, 1, 4]), measured.query("method == 'base'")],
        "reported": [reported.reported_scores().query("model == 'Qwen2.5-Omni-7B'")],
        "accuracy_against_cost": [measured, cost.method_costs(costs)],
        "costs": [costs.query("section == 'ask' and not case.str.contains('model time|ask_many')")],
        "assessment": [weights],
        "lens": [logit_lens(demo, clip, question, ("yes", "no")), "no"],
        "weights": [demo, answer],
        "branches": [demo, answer],
        "idea": [demo, clip, question, answer],
        "given": [demo, clip, answer],
        "distortions": [demo, clip, answer],
        "tokens": [demo, {question: answer, "Describe the clip.": demo.ask(clip, "Describe the clip.")}],
    }
    modules = {"assessment": assessment}
    return {name: partial(getattr(modules.get(name, report), f"plot_{name}"), *arguments[name]) for name in KEYS}


def drawn_texts(figure, monkeypatch):
    """Each text that is drawn, with its box."""
    found, draw = {}, Text.draw

    def note(text, renderer):
        if text.get_visible() and text.get_text().strip():
            found[text] = text.get_window_extent(renderer)
        draw(text, renderer)

    figure.draw_without_rendering()
    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", note)
        figure.draw_without_rendering()
    return found


def test_every_plot_function_is_tested():
    assert {name.removeprefix("plot_") for name in report.__all__ if "plot_" in name} == set(KEYS) - {"assessment"}


@every_plot
@pytest.mark.parametrize("on_the_users_axes", [False, True])
def test_it_is_legible_in_one_column(plots, name, on_the_users_axes, monkeypatch):
    with plt.rc_context({"figure.figsize": (3.25, 2.6), "font.size": 8}):
        ax = plt.subplots(layout="constrained")[1] if on_the_users_axes else None
        axes = plots[name](ax=ax)
        first = np.ravel(np.array(axes, object))[0]
        assert (isinstance(first, Axes), ax in (None, first), len(plt.get_fignums())) == (True, True, 1)
        figure = figure_of(axes)
        texts = drawn_texts(figure, monkeypatch)
        if folder := os.environ.get("MADLIB_SCREENSHOTS"):
            figure.savefig(Path(folder, f"{name}-{on_the_users_axes}.png"), dpi=200)
    assert (figure.get_figwidth(), min(text.get_size() for text in texts) >= 5.5) == (3.25, True)
    assert [text for text, box in texts.items() if box.x0 < -1 or box.x1 > figure.bbox.x1 + 1] == []
    # A dataset's name ends in blank lines, in which its groups' names stand.
    boxes = [(text, box.shrunk(0.9, 0.6)) for text, box in texts.items() if not text.get_text().endswith("\n ")]
    assert [(one, other) for (one, a), (other, b) in combinations(boxes, 2) if a.overlaps(b)] == []


@every_plot
def test_it_takes_labels_and_colours_and_follows_rcparams(plots, name, monkeypatch):
    labelled, coloured = KEYS[name]
    with plt.rc_context({"font.family": "DejaVu Serif", "axes.labelsize": 11, "axes.spines.left": False}):
        before = dict(plt.rcParams)
        axes = plots[name](labels={labelled: r"Ours ($\gamma$)"}, colours={coloured: "#123456"})
        assert dict(plt.rcParams) == before
        figure = figure_of(axes)
        texts = [text for text in drawn_texts(figure, monkeypatch) if "Mono" not in text.get_fontname()]
    assert {text.get_fontname() for text in texts} == {"DejaVu Serif"}
    assert {(ax.xaxis.label.get_size(), ax.spines["left"].get_visible()) for ax in figure.axes} == {(11, False)}
    assert not labelled or any(r"Ours ($\gamma$)" in text.get_text().replace("\n", " ") for text in texts)
    colours = [each.get_color() for each in figure.findobj(Text) + [line for ax in figure.axes for line in ax.lines]]
    colours += [patch.get_facecolor() for ax in figure.axes for patch in ax.patches]
    assert ("#123456" in map(to_hex, colours)) == bool(coloured)


def test_one_axes_gets_several_methods_overall_curves_straight_from_a_sweep(cmm_run):
    sweep = cmm_run.sweep({"mad": "mad", "_mine $": "argmax"}, [3, 0, 1])
    figure, (ax, beside) = plt.subplots(1, 2)
    assert report.plot_gamma_curves(sweep, ax=ax) is ax
    expected = sweep.query("group == 'overall'").sort_values("gamma").groupby("method", sort=False)["accuracy"]
    assert [list(line.get_ydata()) for line in ax.lines[:4:2]] == [list(values) for _, values in expected]
    assert [text.get_text() for text in ax.get_legend().texts][:2] == ["MAD", "\u200b_mine \\$"]
    assert (figure.axes, figure.legends, beside.has_data()) == ([ax, beside], [], False)


def test_it_takes_an_axes_for_each_panel_and_refuses_another_number(cmm_run):
    scores = results.measured_scores("demo", {"cmm": cmm_run}, ["base", "mad"])
    given = plt.subplots(2, 2)[1]
    assert list(report.plot_accuracies(scores, given)) == list(given.flat)
    with pytest.raises(madlib.InputError, match="has 4 panels"):
        report.plot_accuracies(scores, given[0])
    with pytest.raises(madlib.InputError, match="nothing to draw"):
        report.plot_accuracies(scores.head(0))


def test_a_users_rule_never_has_a_built_in_methods_colour():
    assert not set(map(to_hex, OWN_COLOURS)) & set(map(to_hex, METHOD_COLOURS.values()))


def test_a_figure_has_its_printed_size_truetype_fonts_and_labels_that_stay_text(cmm_run, tmp_path):
    axes = report.plot_accuracies(results.measured_scores("demo", {"cmm": cmm_run}, {"$\\frac{$": "mad"}))
    save_figure(axes, tmp_path, "maker/model", "scores", "Measured.")
    pdf = (tmp_path / "model" / "scores.pdf").read_bytes()
    assert (b"/MediaBox [ 0 0 495 " in pdf, b"/CIDFontType2" in pdf, b"/Type3" in pdf) == (True, True, False)


def test_a_saved_figure_has_the_caveat_once_and_the_notebook_does_not_repeat_it(tmp_path):
    study = report.Study("demo", figures=str(tmp_path), gamma=1.5)
    ax = pd.Series([1, 2]).plot()
    for _ in range(2):
        study.save(ax, "mine", study.credit_for(n="2 points"))
    saved, [shown] = (tmp_path / "demo" / "mine.svg").read_text(), ax.figure.texts
    assert (saved.count("no evidence"), "γ = 1.5; n = 2 points" in saved) == (1, True)
    assert shown.get_text() == "Measured on the model demo. γ = 1.5; n = 2 points."
