"""Replay equals live decoding, token for token."""

import subprocess
import sys

import numpy as np
import pytest
from clips import random_audio, random_frames, write_clip, write_wav
from hypothesis import given, settings
from hypothesis import strategies as st

import madlib
from madlib.distortion import BRANCHES
from madlib.extraction import QUERIES
from madlib.fusion import RULES, Coefficients, fuse
from madlib.runs.hull import candidate_tokens

CLIPS = ["both.mkv", "silent.mkv", "sound.wav"]
SCALES = st.sampled_from([0, 1, -1]) | st.floats(-40, 40).map(lambda scale: round(scale, 2))
GAMMAS = st.sampled_from([0, 2.5, -30, 1e4]) | st.floats(-100, 100)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    write_clip(folder / CLIPS[0], random_frames(8), 4, random_audio(2))
    write_clip(folder / CLIPS[1], random_frames(8, seed=1), 4)
    write_wav(folder / CLIPS[2], random_audio(1, seed=2))
    rows = [f"{clip},{text},yes" for clip in CLIPS for text in ("Is the dog barking?", "Is it <|im_end|>?")]
    (folder / "questions.csv").write_text("\n".join(["video,question,answer", *rows]))
    return folder / "questions.csv"


@pytest.fixture(scope="module", params=["removal", "noise"])
def recorded(request, table, checkpoint):
    model = madlib.load(checkpoint)
    return model, madlib.record(
        "table", table, model, table.parent / request.param, distortion=request.param, queries=2
    )


def assert_replay_is_live(model, run, method, gamma, query=0, **options):
    replayed = run.predict(method, gamma, query)
    for question, row in zip(run.questions.itertuples(), replayed.itertuples(), strict=True):
        options |= {"max_new_tokens": question.max_tokens, "query": QUERIES[query]}
        live = model.ask(question.video_file, question.prompt, method=method, gamma=gamma, **options)
        assert (row.token, row.text) == (live.tokens[0], live.text)


@pytest.fixture(autouse=True)
def _every_clip_stays_cached(monkeypatch):
    monkeypatch.setattr("madlib.model.CACHED_CLIPS", len(CLIPS))


@settings(max_examples=25)
@given(st.lists(SCALES, min_size=8, max_size=8).filter(lambda scales: any(scales[:4])), GAMMAS, st.integers(0, 1))
def test_any_rule_replays_as_it_decodes(recorded, scales, gamma, query):
    def rule(weights, gamma):
        lean = gamma * max(weights) if weights.v > weights.a else 0
        return [fixed + lean * varying for fixed, varying in zip(scales[:4], scales[4:], strict=True)]

    model, run = recorded
    assert_replay_is_live(model, run, rule, gamma, query, distortion=run.settings["distortion"])


@pytest.mark.parametrize("gamma", [2.5, -7, 5000])
def test_every_method_replays_as_it_decodes(recorded, gamma):
    model, run = recorded
    for method in RULES:
        assert_replay_is_live(model, run, method, gamma, distortion=run.settings["distortion"])


def test_mad_replays_exactly_in_bfloat16_where_logits_tie(checkpoint, table, tmp_path):
    model = madlib.load(checkpoint, dtype="bfloat16")
    run = madlib.record("table", table, model, tmp_path)
    for gamma in (0, 2.5, 300):
        assert_replay_is_live(model, run, "mad", gamma)


@settings(max_examples=40)
@given(
    st.integers(0, 10**6),
    st.sampled_from([(0, 1, 2, 3), (0, 0, 3, 3), (0, 1, 0, 1), (0, 0, 0, 0), (0, 1, 2, 2)]),
    st.sampled_from([0, 1 / 16, 1]),
    st.sampled_from([1, 1e-2, 1e-7]),
)
def test_the_kept_tokens_hold_every_rules_choice(seed, rows, step, difference):
    """With identical branches, branches that barely differ, and logits so coarse that they tie."""
    rng = np.random.default_rng(seed)
    logits = (3 * rng.standard_t(5, 3000) + difference * rng.standard_t(5, (4, 3000)))[list(rows)]
    logits = (np.round(logits / step) * step if step else logits).astype(np.float32)
    kept = candidate_tokens(logits)
    for scales in [*rng.normal(size=(60, 4)), *rng.integers(-2, 3, (60, 4))]:
        fused = fuse(dict(zip(BRANCHES, logits, strict=True)), Coefficients(*map(float, scales)))
        if fused.any() and not np.bincount(rows, scales).any():
            continue  # the rule cancels to nothing but rounding, a limit that docs/run-format.md states
        assert fused.argmax() in kept


def test_a_full_size_vocabulary_takes_under_10_kb():
    rng = np.random.default_rng(0)
    logits = (3 * rng.normal(size=152_064) + rng.normal(size=(4, 152_064))).astype(np.float32)
    assert len(candidate_tokens(logits)) * (4 * 4 + 4 + 8) < 10_000  # four logits, an id and a word


def test_longer_answers_are_generated_and_more_methods_can_be_added(model, data, tmp_path):
    run = madlib.record("music-avqa", data / "music-avqa", model, tmp_path)
    assert_replay_is_live(model, run, "mad", 2.5)
    assert_replay_is_live(model, run, "base", 9)
    with pytest.raises(madlib.InputError, match="Add --methods argmax --gammas 1 to the `madlib record` command"):
        run.predict("argmax", 1)
    with pytest.raises(madlib.InputError, match="your own <lambda>"):
        run.predict(lambda weights, gamma: (1, 0, 0, 0))
    run = madlib.record("music-avqa", data / "music-avqa", model, tmp_path, methods=["argmax"], gammas=[1])
    assert_replay_is_live(model, run, "argmax", 1)
    assert_replay_is_live(model, run, "mad", 2.5)


def test_the_baselines_are_recorded_in_the_same_pass(model, table, recorded, tmp_path):
    with pytest.raises(madlib.InputError, match="Add --methods avcd to"):
        recorded[1].predict("avcd")
    with pytest.raises(madlib.InputError, match="Add --queries 5"):
        recorded[1].predict(query=3)
    run = madlib.record("table", table, model, tmp_path, methods=["vcd", "avcd"], avcd_alpha=2)
    assert_replay_is_live(model, run, "vcd", 2.5)
    assert_replay_is_live(model, run, "avcd", 2.5, alpha=2)


def test_replay_needs_no_torch(cmm_run, data):
    script = (
        "import sys, madlib, madlib.cli\n"
        "madlib.record('cmm', sys.argv[2], 'demo', sys.argv[1]).select_gamma()\n"
        "madlib.cli.main(['score', sys.argv[1]])\n"
        "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, cmm_run.folder, data / "cmm"], capture_output=True, text=True
    )
    assert (result.returncode, "overall" in result.stdout) == (0, True), result.stderr
