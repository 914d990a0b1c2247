from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from madlib.adapters.qwen_recipe import Recipe, plan_frames


def plan(seconds, size=(720, 1280), rate=30.0, budget=None):
    clip = SimpleNamespace(
        path=Path("a"), size=size, is_still=False, frame_rate=rate, frame_count=round(seconds * rate)
    )
    return plan_frames(clip, Recipe(), budget or 32200 - round(25 * seconds))


@pytest.mark.parametrize(("size", "tokens"), [((720, 1280), 7200), ((360, 640), 2990)])
def test_ten_seconds_have_the_recipes_token_counts(size, tokens):
    assert plan(10, size).tokens == tokens


def test_720p_keeps_the_recipe_until_the_context_is_full():
    assert (plan(43).size, plan(43).notes) == ((560, 1008), ())
    assert plan(44).size < (560, 1008)
    assert (len(plan(120).times), plan(120).seconds_per_pair) == (240, 1.0)
    assert len(plan(300).times) < 600


@settings(derandomize=True, deadline=None)
@given(st.floats(2, 1200), st.tuples(st.integers(32, 4000), st.integers(32, 4000)), st.sampled_from([1.0, 24.0, 59.94]))
def test_any_clip_fits_whole_and_on_its_own_time_axis(seconds, size, rate):
    result, duration = plan(seconds, size, rate), round(seconds * rate) / rate
    assert result.tokens <= 32200 - round(25 * seconds)
    assert (result.times[0], result.times[-1]) == pytest.approx((0, duration - 1 / rate))
    assert abs(result.grid[0] * result.seconds_per_pair - duration) <= 1


def test_the_frame_limit_lowers_the_stated_rate():
    result = plan(768, budget=10**9)
    assert (len(result.times), result.seconds_per_pair) == (768, 2.0)
    assert "limit of 768 frames" in result.notes[0]
