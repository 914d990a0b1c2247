"""One suite for every adapter."""

import numpy as np
import pytest

import madlib
from madlib.adapters.kv_cache import KVCache
from madlib.cli import main
from madlib.distortion import BRANCHES
from madlib.tools.conformance import check_model

FAMILIES = ["qwen2.5-omni", "videollama2", "qwen3_omni", "sighted_and_hearing", "sighted", "hearing"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_adapter_conforms(families, family):
    findings = check_model(madlib.load(families[family], dtype="float32"))
    assert len(findings) == 13
    assert [str(finding) for finding in findings if not finding.holds] == []


@pytest.mark.parametrize("family", FAMILIES[:4])
def test_every_adapter_runs_in_bfloat16_and_distorts(families, family, clip_path):
    model = madlib.load(families[family], dtype="bfloat16")
    logits = {
        distortion: model.ask(clip_path, "Is it?", distortion=distortion, max_new_tokens=1, keep_logits=True)
        .steps[0]
        .logits
        for distortion in ("removal", "noise", "masking")
    }
    for branch in BRANCHES[1:]:
        assert len({by_branch[branch].tobytes() for by_branch in logits.values()}) == 3
    np.testing.assert_allclose(logits["noise"]["av"], logits["removal"]["av"], atol=0.1)


def test_the_check_finds_a_wrong_position(checkpoint, monkeypatch, capsys):
    assert main(["check", "--model", str(checkpoint)]) == 0
    monkeypatch.setattr(KVCache, "next_position", property(lambda self: self.length, lambda self, value: None))
    assert main(["check", "--model", str(checkpoint)]) == 1
    assert "FAILED mad: cached av" in capsys.readouterr().out
