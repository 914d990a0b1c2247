"""The benchmark runs, and compares like with like. No test asserts a time."""

import json
from dataclasses import replace

import pytest
import torch

from madlib.cli import main
from madlib.methods import METHODS
from madlib.report import cost
from madlib.tools.speed.asking import _media_seconds
from madlib.tools.speed.baseline import Baseline
from madlib.tools.speed.flops import flops_section
from madlib.tools.speed.measure import peak_tensor_megabytes
from madlib.tools.speed.setup import BenchSetup
from madlib.tools.synthetic import videollama2 as synthetic
from madlib.tools.synthetic.qwen_omni import SIZES


def test_bench_compares_the_same_answers(capsys, monkeypatch):
    def negligible(*arguments):
        """Model time is a total less this. On a tiny model, the machine's load would decide its sign."""
        measured = _media_seconds(*arguments)
        assert min(measured.values()) > 0
        return dict.fromkeys(measured, 1e-9)

    monkeypatch.setattr("madlib.tools.speed.asking._media_seconds", negligible)
    monkeypatch.setattr("madlib.tools.speed.recording.STUDY_CLIPS", 1)
    monkeypatch.setattr(BenchSetup.clip, "__defaults__", (1, 64, 64, 0))
    assert main(["bench", "--size", "tiny", "--repeats", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["same_answers"]
    assert {each["section"] for each in result["measurements"]} == {"ask", "study", "replay", "flops"}
    assert all(min([each["value"], *each["baselines"].values()]) > 0 for each in result["measurements"])


def test_the_methods_section_times_what_the_notebook_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("madlib.tools.speed.methods.CLIPS", 1)
    monkeypatch.setattr(BenchSetup.clip, "__defaults__", (1, 64, 64, 0))
    assert main(["bench", "methods", "--size", "tiny", "--repeats", "1", "--json"]) == 0
    (tmp_path / "bench.json").write_text(capsys.readouterr().out)
    costs = cost.method_costs(cost.read_bench(tmp_path / "bench.json")[0])
    assert (costs.index.tolist(), costs["base"]) == (list(METHODS), 1)


def test_sharing_gives_the_same_answers_and_a_step_has_few_more_operators_than_a_stock_one(monkeypatch, capsys):
    monkeypatch.setattr(BenchSetup.clip, "__defaults__", (1, 64, 64, 0))
    monkeypatch.setitem(SIZES, "tiny", replace(SIZES["tiny"], text=(64, 128, 8, 4)))
    assert main(["bench", "sharing", "--size", "tiny", "--repeats", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    operators = result["measurements"][-1]
    assert (result["same_answers"], operators["value"] < 1.2 * operators["baselines"]["stock greedy"]) == (True, True)


def test_the_videollama2_baselines_answer_as_madlib_does(tmp_path, clip_path):
    model = BenchSetup(tmp_path, "tiny", 1, None, None).model("videollama2")
    stock = Baseline(model, clip_path, "Is it?")
    assert [stock.mad()] == model.ask(clip_path, "Is it?", max_new_tokens=1).tokens
    assert stock.greedy(3) == model.ask(clip_path, "Is it?", method="base", max_new_tokens=3).tokens


def test_the_memory_gauge_reads_a_known_peak():
    assert peak_tensor_megabytes(lambda: torch.ones(10**6) + 1, torch.device("cpu")) == pytest.approx(8, abs=0.01)


def test_the_operation_count_agrees_with_an_independent_one():
    """That count gave 474 TFLOP for the paper's code and 157 for plain greedy decoding."""
    baselines = next(flops_section(None)).baselines
    assert [baselines["five stock passes"], baselines["stock greedy"]] == pytest.approx([474, 157], rel=0.01)


def test_videollama2s_towers_at_full_size_have_the_published_shapes(tmp_path):
    with torch.device("meta"):
        towers = synthetic.build_network(synthetic.write_description(tmp_path, "full"), "full", torch.bfloat16).towers
    sizes = {part: [t.numel() for t in getattr(towers, part).state_dict().values()] for part in ("connector", "audio")}
    assert (len(sizes["connector"]), sum(sizes["connector"])) == (113, 376_889_248)
    assert (len(sizes["audio"]) + 2, sum(sizes["audio"]) + 527 * 769) == (241, 90_717_055)  # with the unused classifier


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_7b_answers_about_10_s_of_720p_within_24_gb(tmp_path):
    bench = BenchSetup(tmp_path, "full", 1, "cuda", "bfloat16")
    model, path = bench.model("qwen"), bench.clip(10, 720, 1280)
    above = peak_tensor_megabytes(lambda: model.ask(path, "Is it?", max_new_tokens=8), bench.device)
    assert above + model.adapter.network.get_memory_footprint() / 1e6 < 24_000
