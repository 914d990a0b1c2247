"""No result stands under another's name."""

import json
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import madlib
from madlib.fusion import vcd_extended
from madlib.report import Study, plot_accuracies, plot_gamma_curves, results


@pytest.fixture(autouse=True)
def _figures_are_closed():
    yield
    plt.close("all")


def test_compare_gives_the_baseline_the_same_query(model, data, tmp_path):
    run = madlib.record("worldsense", data / "worldsense", model, tmp_path, queries=2, methods=["vcd"])
    seen = {"method": [], "baseline": []}
    run.compare(*(lambda w, gamma, of=of: of.append(w.v) or (1, 0, 0, 0) for of in seen.values()), query=1)
    assert seen["method"] == seen["baseline"] == run.weights(1)["v"].tolist() != run.weights(0)["v"].tolist()
    assert run.compare("base", "vcd", query=1).equals(run.compare("base", "vcd"))  # neither looks at the weights


def test_a_mistyped_name_is_refused(cmm_run):
    runs = {"cmm": cmm_run}
    for call, cause in [
        (partial(results.measured_scores, "demo", runs, ["base", "agrmax"]), "Unknown method 'agrmax'"),
        (partial(results.measured_scores, "demo", runs, {"ours": "MAD"}), "Unknown method 'MAD'"),
        (partial(results.gains, "demo", runs, ["mad"], "bsae"), "Unknown method 'bsae'"),
        (partial(results.published_scores, ["cmm"], ["mda"]), "Unknown method 'mda'"),
        (partial(results.published_scores, ["CMM"], ["mad"]), "Unknown benchmark 'CMM'"),
        (partial(results.published_scores, ["cmm"], ["mad"], "Qwen/Qwen2.5-Omni-3B"), "The paper has no results"),
    ]:
        with pytest.raises(madlib.InputError, match=cause):
            call()


@pytest.mark.parametrize(
    ("hub_id", "name"),
    [("Qwen/Qwen2.5-Omni-7B", "Qwen2.5-Omni-7B"), ("DAMO-NLP-SG/VideoLLaMA2.1-7B-AV", "VideoLLaMA2-AV")],
)
def test_published_scores_take_a_hub_id(hub_id, name):
    assert results.published_scores(["cmm"], ["mad"], hub_id)["model"].tolist() == [name] * 4


def test_every_method_of_a_sweep_has_its_own_name_and_curve(cmm_run):
    def mad(weights, gamma):
        return {"v": 1}

    methods = ["mad", mad, partial(vcd_extended, alpha=1), partial(vcd_extended, alpha=2), lambda w, g: {"t": 1}]
    curves = cmm_run.sweep([*methods, lambda w, g: {"a": 1}], [3, 0, 1]).assign(benchmark="cmm")
    names = ["mad", "mad (2)", "vcd_extended(alpha=1)", "vcd_extended(alpha=2)", "<lambda>", "<lambda> (2)"]
    assert curves["method"].unique().tolist() == names
    plain = results.measured_scores("demo", {"cmm": cmm_run}, ["base"])
    lines = {line.get_label(): line for line in plot_gamma_curves(curves, plain, labels={"mad": "mad"})[-1].lines}
    for name, rows in curves.query("group == 'overall'").sort_values("gamma").groupby("method"):
        assert lines[name].get_xydata().tolist() == rows[["gamma", "accuracy"]].to_numpy().tolist()
    assert len({lines[name].get_color() for name in names}) == len(names)
    with pytest.raises(madlib.InputError, match="several scores at one gamma"):
        plot_gamma_curves(pd.concat([curves, curves]), plain)


def test_a_set_of_the_demo_world_is_not_called_cmm(cmm_run):
    measured = results.measured_scores("demo", {"cmm": cmm_run}, ["mad"])
    scores = results.joined(measured, results.published_scores(["cmm"], ["mad"]))
    assert set(zip(scores["source"], scores["dataset"], strict=True)) == {
        ("measured", "Demo CMM"),
        ("published", "CMM"),
    }
    cells = results.accuracy_table(scores).cells
    assert (cells.columns[3][0], cells["", "n"][0]) == ("Demo CMM (measured), CMM (published)", "24")
    marks = {ax.get_title("left").strip(): len(ax.lines) for ax in plot_accuracies(scores)}
    assert (marks["Demo CMM"], marks["CMM"]) == (1, 2)


def test_the_demo_keeps_its_caveat_as_another_models_sibling(checkpoint, demo, data, tmp_path):
    madlib.record("worldsense", data / "worldsense", demo, tmp_path / "demo" / "worldsense")
    study = Study(str(checkpoint), str(data), str(tmp_path))
    assert list(study.other_models(study.runs("worldsense"))) == ["demo"]
    assert study.credit.endswith("The demo model is no evidence about the paper's models.")


def test_a_rule_that_cannot_be_replayed_is_named(demo, clip_path, tmp_path, capsys):
    (tmp_path / "t.csv").write_text(f"video,question,answer\n{clip_path},Is it?,yes\n{clip_path},What?,a dog")
    run, rules = madlib.record("table", tmp_path / "t.csv", demo, tmp_path / "run"), {"mine": lambda w, g: {"v": 1}}
    assert results.measured_scores("demo", {"table": run}, rules).empty
    assert "mine was not recorded, and cannot be replayed" in capsys.readouterr().out
    assert results.measured_scores("demo", {"table": run.one_token()}, rules)["n"].tolist() == [1, 1]


def test_an_export_to_jsonl_has_a_row_on_each_line(demo, data, tmp_path):
    run = madlib.record("avhbench", data / "avhbench", demo, tmp_path / "run", limit=2)
    for name in ("out.json", "out.jsonl"):
        run.export(tmp_path / name)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == json.loads((tmp_path / "out.json").read_text())


def test_worldmodality_is_broken_down_by_its_videos_columns(demo, data, tmp_path):
    videos = json.loads((data / "worldsense" / "worldsense_qa.json").read_text())
    for video, classes, length in zip(
        videos.values(), (["Music", "Speech"], ["Speech"]), ("<1min", "2-4min"), strict=True
    ):
        video |= {"audio_class": classes, "duration": length}
    (tmp_path / "worldsense_qa.json").write_text(json.dumps(videos))
    (tmp_path / "videos").symlink_to(data / "worldsense" / "videos")
    run = madlib.record("worldsense", tmp_path, demo, tmp_path / "run")
    assert run.score(by="audio_class")["n"].to_dict() == {"Music": 3, "Speech": 6, "overall": 6}
    assert run.score(by="duration")["n"].to_dict() == {"<1min": 3, "2-4min": 3, "overall": 6}
