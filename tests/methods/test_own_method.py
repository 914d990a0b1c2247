"""A user's Method, with each of its hooks, against the same edits made to stock transformers with no cache."""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from clips import random_audio, random_frames
from oracle import recipe_video

import madlib
from madlib.fusion import mad

QUESTION = "Is the dog barking?"
VIDEO, AUDIO = recipe_video(random_frames(20), 10), random_audio(2)


def stock_answer(logits_after):
    """Ten tokens, and their logits."""
    tokens, logits = [], []
    for _ in range(10):
        logits.append(logits_after(tokens))
        tokens.append(int(logits[-1].argmax()))
    return tokens, logits


def assert_agrees(model, clip_path, method, expected):
    answer = model.ask(clip_path, QUESTION, method=method, max_new_tokens=10, keep_logits=True)
    assert answer.tokens == expected[0] != model.ask(clip_path, QUESTION, method="base", max_new_tokens=10).tokens
    np.testing.assert_allclose([step.logits["fused"] for step in answer.steps], expected[1], atol=2e-4, rtol=0)


def test_reading_a_layer(model, oracle, clip_path):
    class AgainstTheFirstLayer(madlib.Method):
        def logits(self, request, tokens):
            states = {}
            branch = request.branch("av", on_layer=lambda layer, new: states.update({layer: new[-1]}))
            while True:
                [final] = request.forward([branch], tokens)
                yield final - request.output_head(states[0], norm=True)

    @torch.inference_mode()
    def logits_after(tokens):
        decoder, states = oracle.network.get_decoder(), []
        with decoder.layers[0].register_forward_hook(lambda *args: states.append(args[-1])):
            final = oracle.next_logits(oracle.inputs(QUESTION, VIDEO, AUDIO), tokens)
        return final - oracle.network.lm_head(decoder.norm(states[0][0, -1])).numpy()

    assert_agrees(model, clip_path, AgainstTheFirstLayer(), stock_answer(logits_after))


def test_steering_the_prompts_last_state_towards_another_branch(model, oracle, clip_path):
    class Steer(madlib.Method):
        def logits(self, request, tokens):
            reference = {}
            request.forward([request.branch("a", on_layer=lambda layer, new: reference.update({layer: new[-1]}))])

            def steer(layer, states):
                return None if tokens else torch.cat([states[:-1], states[-1:].lerp(reference[layer], 0.8)])

            branch = request.branch("av", on_layer=steer)
            while True:
                yield request.forward([branch], tokens)[0]

    layers, reference = oracle.network.get_decoder().layers, {}
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_hook(lambda layer, _, out: reference.update({layer: out[0, -1]}))
            )
        oracle.next_logits(oracle.inputs(QUESTION, None, AUDIO), [])
    inputs = oracle.inputs(QUESTION, VIDEO, AUDIO)

    def steer(layer, _, states):
        last = inputs["input_ids"].shape[1] - 1
        states[0, last] += 0.8 * (reference[layer] - states[0, last])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(steer))
        expected = stock_answer(lambda tokens: oracle.next_logits(inputs, tokens))
    assert_agrees(model, clip_path, Steer(), expected)


class Blindfold(madlib.Method):
    """Plain decoding, against a branch on the same KV cache whose text cannot attend to the video."""

    cached = True

    def logits(self, request, tokens):
        def hide(layer, allowed):
            allowed[max(blind.text_start - blind.start, 0) :, blind.video] = False

        plain, blind = request.branch("av"), request.branch("av", on_mask=hide)
        while True:
            if self.cached:
                seeing, unseeing = request.forward([plain, blind], tokens)
            else:
                seeing, unseeing = (request.uncached_forward(branch, tokens) for branch in (plain, blind))
            yield 2 * seeing - unseeing


@pytest.mark.parametrize("cached", [True, False])
def test_masking_attention_in_one_of_two_branches_on_one_cache(model, oracle, clip_path, cached):
    inputs, config = oracle.inputs(QUESTION, VIDEO, AUDIO), oracle.network.config
    ids = inputs["input_ids"][0]
    video, text_start = (
        (ids == config.video_token_id).nonzero()[:, 0],
        (ids == config.vision_end_token_id).nonzero() + 1,
    )

    def hide(module, args, kwargs):
        allowed = torch.ones((kwargs["hidden_states"].shape[1],) * 2, dtype=torch.bool).tril()
        allowed[int(text_start) :, video] = False
        return args, kwargs | {"attention_mask": allowed[None, None]}

    def logits_after(tokens):
        seeing = oracle.next_logits(inputs, tokens)
        with ExitStack() as hooks:
            for layer in oracle.network.get_decoder().layers:
                hooks.enter_context(layer.self_attn.register_forward_pre_hook(hide, with_kwargs=True))
            return 2 * seeing - oracle.next_logits(inputs, tokens)

    assert_agrees(model, clip_path, Blindfold(cached=cached), stock_answer(logits_after))


@pytest.mark.parametrize("family", ["videollama2", "qwen3_omni", "sighted_and_hearing", "sighted"])
def test_hooks_mean_the_same_with_and_without_the_cache_on_every_adapter(families, clip_path, family):
    model = madlib.load(families[family], dtype="float32")
    methods = Blindfold(), Blindfold(cached=False), "base"
    cached, uncached, plain = (
        model.ask(clip_path, QUESTION, None, each, None, 2, keep_logits=True) for each in methods
    )
    for step in range(2):
        np.testing.assert_allclose(cached.steps[step].logits["fused"], uncached.steps[step].logits["fused"], atol=2e-4)
    assert np.abs(cached.steps[0].logits["fused"] - plain.steps[0].logits["fused"]).max() > 1e-2


def test_a_hook_sees_every_new_row_of_the_last_layer_as_it_really_is(model, clip_path):
    class Reader(madlib.Method):
        def logits(self, request, tokens):
            branch = request.branch("av", on_layer=lambda layer, new: states.append(new))
            request.forward([branch])
            yield request.uncached_forward(branch)

    states = []
    model.ask(clip_path, QUESTION, method=Reader())
    _, cached, _, uncached = states
    assert len(cached) > 1
    torch.testing.assert_close(cached, uncached[-len(cached) :], atol=1e-4, rtol=0)


def test_a_method_that_edits_logits_in_place_spoils_no_other_method(model, clip_path, tmp_path):
    class Vandal(madlib.Method):
        def logits(self, request, tokens):
            while True:
                yield request.branch_logits(tokens)["av"].neg_()

    table = pd.DataFrame({"video": [clip_path], "question": "What?", "answer": "a dog"})
    run = madlib.record("table", table, model, tmp_path, methods=[Vandal(), mad])
    assert run.predict(mad)["text"][0] == model.ask(clip_path, run.questions["prompt"][0], max_new_tokens=16).text


def test_options_a_cutoff_and_mistakes(model, clip_path):
    class Contrast(madlib.Method):
        gamma = 1.0

        def logits(self, request, tokens):
            while True:
                z = request.branch_logits(tokens, ["av", "t"])
                yield z["av"] + self.gamma * (z["av"] - z["t"])

    class Returns(madlib.Method):
        def logits(self, request, tokens):
            return request.branch_logits(tokens)["av"]

    def tokens(method, **options):
        return model.ask(clip_path, QUESTION, method=method, max_new_tokens=6, **options).tokens

    assert tokens(Contrast(gamma=3)) == tokens(Contrast(), gamma=3) == tokens(lambda w, g: {"av": 4, "t": -3})
    assert tokens(Contrast(gamma=3), plausibility=1) == tokens("base") != tokens(Contrast(gamma=3))
    for make, cause in ((lambda: Contrast, "an instance"), (lambda: Contrast(gama=1), "no gama"), (Returns, "yield")):
        with pytest.raises(madlib.InputError, match=cause):
            tokens(make())


SOURCE = """
import dataclasses, functools, madlib, torch
SIGN = 1
probe = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
probe.weight.fill_(2)
def scaled(z, scale):
    return scale * z * probe.weight.item()
@functools.cache
def branch():
    return "av"
@dataclasses.dataclass(slots=True)
class Mine(madlib.Method):
    scale: float = 1.0
    def logits(self, request, tokens):
        while True:
            yield scaled(request.branch_logits(tokens)[branch()], SIGN * self.scale)
method = Mine()
"""


@pytest.mark.parametrize(
    "edit",
    [
        ("SIGN = 1", "SIGN = -1"),
        ("scale * z", "-scale * z"),
        ("= 1.0", "= -1.0"),
        ("Mine()", "Mine(scale=-1)"),
        ("av", "t"),
        ("fill_(2)", "fill_(-2)"),
    ],
)
def test_a_run_never_shows_an_edited_methods_old_answers(checkpoint, model, clip_path, tmp_path, monkeypatch, edit):
    def define(source):
        exec(source, cell := {"__name__": "__main__"})
        return cell["method"]

    table = pd.DataFrame({"video": clip_path, "question": ["Is it?", "What?"], "answer": ["yes", "a dog"]})
    old, new = define(SOURCE), define(SOURCE.replace(*edit))
    run = madlib.record("table", table, model, tmp_path, methods=[old])
    assert run.predict(define(f"# moved down a line\n{SOURCE}")).equals(run.predict(old))
    assert not run.has(new)
    with pytest.raises(madlib.InputError, match="Mine, as it is now"):
        run.score(new)

    run = madlib.record("table", table, model, tmp_path, methods=[new])
    live = model.ask(clip_path, run.questions["prompt"][1], method=new, max_new_tokens=16).text
    assert run.predict(new)["text"][1] == live != run.predict(old)["text"][1]
    assert run.answers.groupby("version").size().tolist() == [2, 2]
    monkeypatch.setattr("madlib.model.load", None)
    madlib.record("table", table, checkpoint, tmp_path, methods=[old, new])


def test_a_built_in_method_is_named_only_in_its_own_file_and_the_list():
    package = Path(madlib.__file__).parent
    naming = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if "avcd" in path.read_text("utf-8").lower() and path.parent.name != "speed"  # which times it by name
    }
    assert naming == {"methods/avcd.py", "methods/__init__.py"}


def test_a_method_that_reads_its_row_answers_again_when_the_row_changes(model, clip_path, tmp_path):
    class ByRow(madlib.Method):
        def logits(self, request, tokens):
            branch = "v" if request.evidence().question["visual"] else "a"
            while True:
                yield request.branch_logits(tokens)[branch]

    def texts(*visual):
        table = pd.DataFrame({"video": clip_path, "question": "What?", "answer": "a dog", "visual": visual})
        return madlib.record("table", table, model, tmp_path, methods=[ByRow()]).predict(ByRow())["text"].tolist()

    seen, heard = texts(True, False)
    assert texts(False, True) == [heard, seen] != [seen, heard]


def test_gamma_reaches_a_methods_own_init_and_is_one_key_however_it_is_given(model, clip_path, tmp_path):
    class Halved(madlib.Method):
        def __init__(self, gamma=2.0):
            self.gamma, self.half = gamma, gamma / 2

        def logits(self, request, tokens):
            while True:
                yield self.half * request.branch_logits(tokens)["av"]

    table = pd.DataFrame({"video": [clip_path], "question": "Is it?", "answer": "yes"})
    run = madlib.record("table", table, model, tmp_path, methods=[Halved()], gammas=[-2])
    assert run.predict(Halved(-2)).equals(run.predict(lambda w, g: {"av": -1}))
    with pytest.raises(madlib.InputError, match=r"at gamma 3.*`gammas`"):
        run.score(Halved(), gamma=3)


def test_barred_choices_are_not_taken_for_the_first_letter(model, clip_path, tmp_path):
    class OneToken(madlib.Method):
        as_mask = False

        def logits(self, request, tokens):
            z = request.branch_logits(tokens)["av"]
            barred = torch.arange(len(z), device=z.device) != 7
            yield madlib.Logits(z, barred=barred) if self.as_mask else z.masked_fill(barred, -torch.inf)

    table = pd.DataFrame(
        {"video": clip_path, "question": ["Which?", "What?"], "A": "dog", "B": "cat", "answer": ["A", "B"]}
    )
    run = madlib.record("table", table, model, tmp_path, methods=[OneToken(), OneToken(as_mask=True)])
    assert (set(run.predict(OneToken())["prediction"]), len(run.probabilities(OneToken()))) == ({"unparsed"}, 0)
    assert run.calibration(OneToken()).empty
    assert run.predict(OneToken(as_mask=True))["token"].tolist() == [7, 7]
    pd.testing.assert_frame_equal(run.probabilities(OneToken(as_mask=True)), run.probabilities("base"), atol=1e-5)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda request: request.forward(["av"]), "a list of what request.branch returns"),
        (lambda request: request.forward([request.branch("av", on_layer=lambda _, new: new[-1])]), "A hook must"),
        (lambda request: request.branch("audio"), "no branch 'audio'"),
        (lambda request: request.branch("a", "blur"), "Unknown distortion"),
        (lambda request: request.branch_logits()["av"] * torch.nan, "logits of Faulty are not finite"),
        (lambda request: {}["x"], r"KeyError: 'x' \(in <lambda>, line \d+\)"),
    ],
)
def test_a_methods_mistake_is_named(model, clip_path, tmp_path, caplog, mistake, cause):
    class Faulty(madlib.Method):
        def logits(self, request, tokens):
            yield mistake(request)

    table = pd.DataFrame({"video": [clip_path], "question": "Is it?", "answer": "yes"})
    assert madlib.record("table", table, model, tmp_path, methods=[Faulty()]).score(Faulty())["failed"].all()
    assert re.search(f"failed under Faulty: .*{cause}", caplog.text)
