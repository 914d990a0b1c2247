import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import equation_9

from madlib import Coefficients, InputError, Weights
from madlib.distortion import BRANCHES, branch_streams
from madlib.extraction import assessment_prompt, modality_weights
from madlib.fusion import fuse
from madlib.methods import as_method

Z = dict(zip(BRANCHES, np.random.default_rng(0).normal(size=(4, 50)), strict=True))
W = Weights(av=0.2, v=0.7, a=0.1)


def fused(method, weights=W, gamma=2.5):
    return fuse(Z, as_method(method, gamma=gamma).coefficients(weights))


@given(st.lists(st.floats(-20, 20), min_size=3, max_size=3), st.floats(-50, 50))
def test_coefficients_reproduce_equation_9_term_by_term(word_logits, gamma):
    weights = modality_weights(word_logits)
    np.testing.assert_allclose(fused("mad", weights, gamma), equation_9(Z, weights._asdict(), gamma), atol=1e-10)


@pytest.mark.parametrize(
    ("method", "weights"),
    [
        ("uniform", {"av": 1 / 3, "v": 1 / 3, "a": 1 / 3}),
        ("no-audio-weight", {"av": 0.2, "v": 0.7, "a": 0}),
        ("no-video-weight", {"av": 0.2, "v": 0, "a": 0.1}),
        ("no-joint-weight", {"av": 0, "v": 0.7, "a": 0.1}),
    ],
)
def test_ablations_are_equation_9_with_other_weights(method, weights):
    np.testing.assert_allclose(fused(method), equation_9(Z, weights, 2.5))


@pytest.mark.parametrize(
    ("weights", "contrasts"),
    [((0.5, 0.3, 0.2), [("av", "a"), ("av", "v")]), ((0.3, 0.5, 0.2), [("v", "t")]), ((0.2, 0.3, 0.5), [("a", "t")])],
)
def test_argmax_and_single_stream_keep_only_the_winner(weights, contrasts):
    expected = sum(Z[full] + 2.5 * (Z[full] - Z[lacking]) for full, lacking in contrasts)
    np.testing.assert_allclose(fused("argmax", Weights(*weights)), expected)
    np.testing.assert_array_equal(fused("single-stream", Weights(*weights)), Z[contrasts[0][0]])


def test_baselines():
    np.testing.assert_array_equal(fused("base"), Z["av"])
    np.testing.assert_allclose(fused("vcd-extended"), 2.5 * Z["av"] - 0.5 * (Z["v"] + Z["a"] + Z["t"]))


def test_weights_are_a_softmax_that_survives_large_logits():
    assert modality_weights(1000 + np.log([1, 2, 5])) == pytest.approx((1 / 8, 2 / 8, 5 / 8))


def test_the_modality_query_is_the_papers():
    expected = "Question: Why?\nTo answer this question, which modality is needed (audio, video, or both): "
    assert assessment_prompt("Why?") == expected


def test_an_absent_stream_merges_branches():
    _, v, a, t = (branch_streams(branch, "removal", True, True) for branch in BRANCHES)
    assert [branch_streams(branch, "removal", True, False) for branch in BRANCHES] == [v, v, t, t]
    assert [branch_streams(branch, "removal", False, True) for branch in BRANCHES] == [a, t, a, t]


@pytest.mark.parametrize("result", [(2, 0, 0, -1), np.array([2, 0, 0, -1]), {"av": 2, "t": -1}, Coefficients(2, t=-1)])
def test_a_rule_may_return_a_sequence_or_a_mapping(result):
    assert as_method(lambda w, gamma: result).coefficients(W) == (2, 0, 0, -1)


@pytest.mark.parametrize("result", [None, (1, 2, 3), {"both": 1}, (0, 0, 0, 0), (1, float("nan"), 0, 0), "four"])
def test_a_bad_rule_is_refused(result):
    with pytest.raises(InputError, match="rule"):
        as_method(lambda w, gamma: result).coefficients(W)
