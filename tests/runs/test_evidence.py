"""Rules that see the evidence: what they see, and that replay gives them the very same."""

import re
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from oracle import PACKED_ROUNDING
from scipy.special import logsumexp, softmax
from scipy.stats import entropy

import madlib
from madlib.distortion import BRANCHES
from madlib.extraction import QUERIES, assessment_prompt
from madlib.report import Explorer, RunBrowser


def surest(weights, gamma, evidence):
    branch = min(BRANCHES[:3], key=evidence.entropy.get)
    return {branch: 1 + gamma * evidence.text_weights.v, "t": -gamma * evidence.probabilities["t"][:-1].max()}


def evidence_of(model, *args, **options):
    seen = []
    model.ask(*args, method=lambda w, g, evidence: seen.append(evidence) or {"av": 1}, max_new_tokens=1, **options)
    return seen[0]


@pytest.fixture
def table(media, clip_path):
    rows = [("Is it red?", "yes", None), ("Which?", "B", ["dog", "cat", "duck"]), ("What is it?", "a dog", None)]
    questions = pd.DataFrame(rows, columns=["question", "answer", "options"])
    clips = pd.DataFrame({"video": [clip_path, media / "no_audio.mp4", media / "mono_16k.wav"]})
    return clips.merge(questions, how="cross").assign(needs="v", correct_index=1, category="all of them")


def test_the_evidence_is_what_the_whole_logits_give(model, oracle, clip_path):
    evidence, logits = (
        evidence_of(model, clip_path, "Is it?", choices=("yes", "No")),
        model.branch_logits(clip_path, "Is it?"),
    )
    top = sorted({token for z in logits.values() for token in np.argsort(z)[-20:]})
    texts = model.adapter.tokenizer.batch_decode([[token] for token in range(len(logits["av"]))])
    spellings = [[i for i, text in enumerate(texts) if text.strip().lower() == word] for word in ("yes", "no")]
    assert (evidence.tokens.tolist(), evidence.choices, evidence.streams) == (top, ("yes", "No"), ("video", "audio"))
    for branch, z in logits.items():
        p = softmax(z.astype(float))
        assert evidence.entropy[branch] == pytest.approx(entropy(p), abs=1e-5)
        np.testing.assert_allclose(evidence.probabilities[branch], [*p[top], 1 - p[top].sum()], atol=1e-6)
        np.testing.assert_allclose(evidence.choice_logits[branch], [logsumexp(z[ids]) for ids in spellings], atol=1e-5)
    words = [oracle.processor.tokenizer.encode(word)[0] for word in oracle.words]
    text_only = oracle.next_logits(oracle.inputs(assessment_prompt("Is it?"), None, None), [])
    np.testing.assert_allclose(evidence.text_weights, softmax(text_only[words]), atol=1e-4)
    assert evidence.question == {"prompt": "Is it?"}


def test_only_a_third_parameter_with_no_default_asks_for_it(model, clip_path, monkeypatch):
    by_keyword = model.ask(clip_path, "Is it?", None, lambda w, g, *, seen: {"v": len(seen.streams)}, max_new_tokens=1)
    assert by_keyword.coefficients.v == 2
    monkeypatch.setattr(madlib.Request, "evidence", None)
    for rule in (lambda w, g, scale=2: {"av": scale}, partial(lambda w, g, x: {"av": x}, x=2), lambda *args: {"av": 2}):
        assert model.ask(clip_path, "Is it?", method=rule, max_new_tokens=1).coefficients.av == 2


@pytest.mark.parametrize("distortion", ["removal", "noise"])
def test_replay_sees_the_same_evidence_and_says_what_ask_says(checkpoint, table, tmp_path, distortion):
    model = madlib.load(checkpoint)
    run = madlib.record("table", table, model, tmp_path, methods=[surest], gammas=[4], distortion=distortion, queries=2)
    predictions = run.predict(surest, 4)
    for row in run.questions.itertuples():
        asked, options = (row.video_file, row.prompt), {"choices": row.choices, "distortion": distortion}
        live, stored = evidence_of(model, *asked, **options), run.evidence(row.id)
        for name in ("choices", "tokens", "texts", "streams"):
            np.testing.assert_equal(getattr(live, name), getattr(stored, name))
        for name, branch in product(("choice_logits", "entropy", "probabilities"), BRANCHES):
            assert getattr(live, name)[branch] == pytest.approx(getattr(stored, name)[branch], abs=PACKED_ROUNDING)
        assert live.text_weights == pytest.approx(stored.text_weights, abs=PACKED_ROUNDING)
        answer = model.ask(*asked, method=surest, gamma=4, max_new_tokens=row.max_tokens, **options)
        assert (answer.tokens[0], answer.text) == tuple(predictions.loc[row.Index, ["token", "text"]])
    reworded = evidence_of(model, *asked, query=QUERIES[1])
    assert (
        run.evidence(row.id, query=1).text_weights
        == pytest.approx(reworded.text_weights, abs=PACKED_ROUNDING)
        != stored.text_weights
    )
    assert [run.evidence(each).streams for each in "147"] == [("video", "audio"), ("video",), ("audio",)]


@pytest.mark.parametrize("benchmark", ["cmm", "avhbench", "video-mme", "worldsense", "omnibench", "music-avqa"])
def test_a_rule_is_never_shown_a_benchmarks_answer(benchmark, data, demo, tmp_path):
    run = madlib.record(benchmark, data / benchmark, demo, tmp_path, methods=[], limit=1)
    for row in run.questions.itertuples():
        question = run.evidence(row.id).question
        assert (question["id"], question["group"], len(question) > 4) == (row.id, row.group, True)
        assert row.label.lower() not in [str(value).lower() for value in question.values()]
        assert {"answer", "anser", "label"}.isdisjoint(question)


def test_a_rule_sees_its_row_and_cannot_spoil_the_evidence(model, table, tmp_path):
    run = madlib.record("table", table, model, tmp_path, methods=[]).one_token()
    assert set(run.evidence("2").question) == {"id", "group", "prompt", "video", "question", "options", "needs"}
    by_row = run.predict(lambda w, g, evidence: {evidence.question["needs"]: 1})
    assert by_row.equals(run.predict(lambda w, g: {"v": 1}))
    with pytest.raises(ValueError, match="read-only"):
        run.score(lambda w, g, evidence: evidence.probabilities["v"].sort())


def test_an_edited_rule_is_generated_again_only_where_it_now_differs(checkpoint, model, table, tmp_path, monkeypatch):
    def rule(weights, gamma, evidence):
        return {"t": 1} if evidence.streams in muted else {"av": 1}

    muted = []
    run = madlib.record("table", table, model, tmp_path, methods=[rule, "base"])
    assert run.predict(rule).equals(run.predict("base"))
    muted.append(("audio",))
    assert not run.has(rule)
    with pytest.raises(madlib.InputError, match=r"rule, as it is now.*one_token"):
        run.score(rule)
    run = madlib.record("table", table, model, tmp_path, methods=[rule])
    assert (run.answers["method"] == "rule").sum() == 3 + 1
    assert (run.predict(rule)["text"] == run.predict("base")["text"])[[2, 5, 8]].tolist() == [True, True, False]
    monkeypatch.setattr("madlib.model.load", None)
    madlib.record("table", table, checkpoint, tmp_path, methods=[rule])


def test_a_rule_tells_apart_two_rows_that_ask_the_same(model, clip_path, tmp_path):
    def rule(weights, gamma, evidence):
        return {evidence.question["needs"]: 1}

    table = pd.DataFrame({"video": clip_path, "question": "What?", "answer": "a dog", "needs": ["v", "a"]})
    run = madlib.record("table", table, model, tmp_path, methods=[rule])
    prompt = run.questions["prompt"][0]
    live = [model.ask(clip_path, prompt, None, lambda w, g, b=b: {b: 1}, max_new_tokens=16).text for b in "va"]
    assert run.predict(rule)["text"].tolist() == live != live[::-1]


def test_it_works_in_compare_sweep_and_both_widgets(demo, cmm_run):
    def doubter(weights, gamma, evidence):
        says_yes = evidence.choice_logits["av"].argmax() == evidence.choices.index("yes")
        return {"av": -1 if says_yes and evidence.question["group"] == "visual" else 1}

    ours, base = (cmm_run.predict(method) for method in (doubter, "base"))
    changed = (base["text"] == "Yes") & (base["group"] == "visual")
    assert changed.any()
    assert (ours["text"] != base["text"]).equals(changed)
    broken = base["correct"] & ~ours["correct"]
    assert cmm_run.compare(doubter).loc["overall", "broken"] == broken.sum() > 0
    assert cmm_run.sweep([doubter], [1, 2]).query("group == 'overall'")["accuracy"].nunique() == 1

    browser, explorer = RunBrowser(cmm_run, methods=[doubter]), Explorer(demo, run=cmm_run, methods=[doubter])
    browser.filter.value = "broken"
    assert [row for _, row in browser.questions.options] == list(broken.index[broken])
    explorer.controls.method.value = "base"
    explorer.picker.index = row = browser.questions.value
    explorer.controls.method.value = "doubter"
    for widget in (browser, explorer):
        assert re.search(f"Answer: .*>{re.escape(ours['text'][row])}</(b|mark)>", widget.controls.view.value)
    assert "ZeroDivisionError" in RunBrowser(cmm_run, methods=[lambda w, g, e: 1 / 0]).summary.value
