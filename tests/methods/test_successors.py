"""CAD, CaRe, SECRET and DoLa against plain versions on stock transformers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_models import ChatOracle, Qwen3Oracle
from clips import branch_prompts, random_audio, random_frames, write_clip
from oracle import QwenOracle, recipe_video, resized
from safetensors.torch import load_file, save_file
from scipy.special import softmax
from successor_oracle import Successors, cad_coefficients, greedy, on_a_processor

import madlib
from madlib.distortion import BRANCHES
from madlib.methods import CAD, SECRET, CaRe, DoLa
from madlib.tools.synthetic.qwen_omni import SIZES, draw_weight, write_random_checkpoint

FRAMES, AUDIO = random_frames(20), random_audio(2)  # what the `clip_path` fixture holds
# Each method, and the one whose answer it must change.
CHANGES = {"cad": "mad", "cf-select": "base", "care": "base", "secret": "base", "dola": "base", "mad-dola": "mad"}
LETTERS = ("A", "B", "C")


@pytest.fixture(scope="module")
def deep_qwen(tmp_path_factory):
    """Eight layers, and distributions sharp enough for the branches to conflict."""
    folder = tmp_path_factory.mktemp("deep")
    write_random_checkpoint(folder, replace(SIZES["tiny"], text=(64, 128, 8, 4)))
    weights = load_file(folder / "model.safetensors")
    weights["thinker.lm_head.weight"] *= 3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return madlib.load(folder), QwenOracle(folder)


@pytest.fixture(scope="module")
def deep_videollama2(tmp_path_factory):
    """The golden checkpoint with six new layers."""
    folder = tmp_path_factory.mktemp("deep") / "videollama2"
    shutil.copytree(Path(__file__).parents[1] / "adapters/videollama2/checkpoint", folder)
    weights = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    for name in [name for name in weights if name.startswith("model.layers.0.")]:
        for copy in (name.replace(".0.", f".{layer}.") for layer in range(6)):
            weights[copy] = draw_weight(f"thinker.{copy}", weights[name].shape, 0)
    for path in folder.glob("model*"):
        path.unlink()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 6, "max_window_layers": 6}
    (folder / "config.json").write_text(json.dumps(config))
    return madlib.load(folder, "cpu", "float32")


def on_videollama2(model, clip_path, question, choices):
    """Its inputs are madlib's, which test_videollama2.py holds to the original code's."""
    prompts, network = branch_prompts(model.adapter, madlib.read_clip(clip_path)), model.adapter.network

    @torch.inference_mode()
    def forward(branch, text, tokens):
        inputs = prompts[branch].inputs([*prompts[branch].whole(text), *tokens])
        return network(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1].numpy()

    end = prompts["av"].prefill_length
    spans = (
        range(end - 1496 - 676, end - 1496),
        range(end - 1496, end),
        range(end, len(prompts["av"].whole(question)) - 1),
    )
    return Successors(network, model.adapter.tokenizer, forward, question, choices, *map(list, spans))


def assert_agrees(model, clip_path, stock, choices, methods=CHANGES):
    """Ten tokens and their scores, in a case where the method changes the answer."""
    for method in methods:
        tokens, scores = greedy(getattr(stock, method.replace("-", "_"))())
        options = {"choices": choices, "max_new_tokens": 10, "keep_logits": True}
        answer = model.ask(clip_path, stock.question, method=method, **options)
        assert answer.tokens == tokens, method
        found = [step.logits["fused"] for step in answer.steps]
        np.testing.assert_allclose(found, scores, atol=5e-4, rtol=0, err_msg=method)
        assert tokens != model.ask(clip_path, stock.question, method=CHANGES[method], **options).tokens, method


@pytest.mark.parametrize(
    ("question", "choices"),
    [("Describe what you hear.", LETTERS), ("Is it red? Be brief.", ())],
    ids=["letters", "free"],
)
def test_on_qwen(deep_qwen, clip_path, question, choices):
    model, oracle = deep_qwen
    stock = on_a_processor(oracle, question, choices, recipe_video(FRAMES, 10), AUDIO)
    assert_agrees(model, clip_path, stock, choices)
    assert len(set(stock.premature)) > 1


def test_on_qwen_where_cares_gate_is_shut_and_the_question_alone_names_another_stream(deep_qwen, clip_path):
    model, oracle = deep_qwen
    stock = on_a_processor(oracle, "Who? Be brief.", (), recipe_video(FRAMES, 10), AUDIO)
    assert (stock.reference(), stock.weights["v"] < stock.weights["a"]) == (None, True)
    assert stock.text_weights["v"] > stock.text_weights["a"]
    for method, scores_after in {"care": stock.base(), "cf-select": stock.base(), "secret": stock.secret()}.items():
        answer = model.ask(clip_path, stock.question, method=method, max_new_tokens=2, keep_logits=True)
        np.testing.assert_allclose(
            [step.logits["fused"] for step in answer.steps], greedy(scores_after, 2)[1], atol=1e-4
        )


def test_on_videollama2(deep_videollama2, clip_path):
    """Here the needed stream is the video, and CaRe is unsure of it; on Qwen, the audio, and mostly sure."""
    stock = on_videollama2(deep_videollama2, clip_path, "What do you see? Be brief.", ())
    assert_agrees(deep_videollama2, clip_path, stock, ())


def test_on_the_general_adapter(folders, clip_path):
    """Gemma 4 has sliding windows, shared keys and capped logits."""
    folder = folders["sighted_and_hearing"]
    stock = on_a_processor(ChatOracle(folder), "What is it? Be brief.", LETTERS, (FRAMES, 10), AUDIO)
    assert_agrees(madlib.load(folder), clip_path, stock, LETTERS, ["cf-select", "care", "dola", "mad-dola"])
    answer = madlib.load(folder).ask(clip_path, stock.question, method="secret", max_new_tokens=1, keep_logits=True)
    np.testing.assert_allclose(answer.steps[0].logits["fused"], stock.secret()(()), atol=1e-4)
    assert np.abs(stock.secret()(()) - stock.base()(())).max() > 0.01


def test_on_qwen3_omni(folders, tmp_path):
    frames = random_frames(20, 64, 96)
    path = write_clip(tmp_path / "a.mkv", frames, 10, AUDIO)
    video = resized(frames[[0, 6, 13, 19]], (64, 96)), 2.0
    stock = on_a_processor(Qwen3Oracle(folders["qwen3_omni"]), "Who?", (), video, AUDIO)
    assert_agrees(madlib.load(folders["qwen3_omni"]), path, stock, (), ["secret", "dola"])


def evidence_of(logits, text_weights=(0.1, 0.2, 0.7)):
    """As if the choices were the whole vocabulary."""
    by_branch = dict(zip(BRANCHES, np.array(logits, float), strict=True))
    shares = {branch: np.append(softmax(z), 0) for branch, z in by_branch.items()}
    streams = ("video", "audio")
    return madlib.Evidence(LETTERS, by_branch, {}, None, (), shares, madlib.Weights(*text_weights), streams, {})


def test_cad_in_every_case_of_its_table():
    rng, patterns = np.random.default_rng(0), set()
    for _ in range(400):
        weights = madlib.Weights(*rng.dirichlet([0.7] * 3))
        evidence = evidence_of(rng.normal(size=(4, 3)) * rng.uniform(0.3, 3))
        gamma = rng.choice([2.5, 8, -3])
        expected = cad_coefficients(weights._asdict(), evidence.probabilities, evidence.choice_logits, gamma)
        found = CAD(gamma=gamma).coefficients(weights, evidence)
        assert found._asdict() == pytest.approx(expected)
        av, v, a, _ = (evidence.choice_logits[branch].argmax() for branch in BRANCHES)
        if found != madlib.fusion.mad(weights, gamma):
            patterns.add((av == v, av == a, v == a))
    assert len(patterns) == 4
    assert CAD().coefficients(madlib.Weights(0, 1, 0), evidence) == madlib.fusion.mad(madlib.Weights(0, 1, 0), 2.5)


@pytest.mark.parametrize(
    ("av", "a", "text_weights", "opens"),
    [
        ([2, 1, 0], [0, 1, 2], (0.1, 0.2, 0.7), True),
        ([0, 1, 2], [0, 1, 3], (0.1, 0.2, 0.7), False),
        ([2, 2, 0], [0, 1, 2], (0.1, 0.2, 0.7), False),
        ([2, 1, 0], [0, 2, 2], (0.1, 0.2, 0.7), False),
        ([2, 1, 0], [0, 1, 2], (0.2, 0.4, 0.4), False),
        ([2, 1, 0], [0, 1, 2], (0.5, 0.1, 0.4), False),
    ],
    ids=["they differ", "they agree", "av ties", "the reference ties", "the streams tie", "both are needed"],
)
def test_cares_gate(av, a, text_weights, opens):
    assert CaRe().gate(evidence_of([av, a, a, a], text_weights)) is opens


def test_secrets_depth_is_its_papers_for_its_papers_models():
    models = [("qwen2_5_omni", 28), ("videollama2_qwen2", 28), ("qwen3_omni_moe", 48), ("qwen2_5_omni", 36), ("", 4)]
    assert [SECRET().depth_for(*model) for model in models] == [25, 21, 32, 32, 3]


@pytest.mark.parametrize("family", ["qwen2.5-omni", "videollama2", "sighted"])
def test_a_clip_that_lacks_a_stream_is_decoded_plainly_or_as_mad(families, media, family):
    model = madlib.load(families[family], dtype="float32")
    for clip in ("no_audio.mp4", "mono_16k.wav")[: 1 if family == "sighted" else 2]:
        answers = {
            method: model.ask(media / clip, "Is it red? Be brief.", method=method, max_new_tokens=3, keep_logits=True)
            for method in ("base", "mad", *CHANGES)
        }
        for method, plain in {"care": "base", "cf-select": "base", "secret": "base", "cad": "mad"}.items():
            found, expected = ([step.logits["fused"] for step in answers[name].steps] for name in (method, plain))
            np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=method)


def test_none_runs_an_encoder_or_a_prefill_again_and_secret_needs_only_one(deep_qwen, clip_path):
    model, rows = deep_qwen[0], []
    network = model.adapter.network
    model.forget()
    with (
        network.get_decoder().layers[0].register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1])),
        network.get_encoder("image").register_forward_hook(lambda *_: rows.append("video")),
        network.get_encoder("audio").register_forward_hook(lambda *_: rows.append("audio")),
    ):
        given = model.ask(clip_path, "Who?", method="secret", max_new_tokens=3).given
        long_work = [each for each in rows if isinstance(each, str) or each > given.video_tokens]
        assert (long_work[:2], len(long_work)) == (["video", "audio"], 3)
        model.ask(clip_path, "Who?", max_new_tokens=1)
        rows.clear()
        for method in CHANGES:
            model.ask(clip_path, "Who?", method=method, max_new_tokens=3)
    assert max(rows) < 60


def test_after_other_methods_only_the_last_position_runs_and_the_answer_is_the_same(deep_qwen, clip_path):
    """As in a recording. The plain branches have gone on to other answers, and lost their turn in the cache."""
    model, rows = deep_qwen[0], []

    class AfterOthers(madlib.Method):
        method = None

        def logits(self, request, tokens):
            request.evidence()
            request.branch_logits([5, 6, 7])
            request.forward([request.branch("av", question="Another?")])
            rows.clear()
            return madlib.methods.METHODS[self.method].logits(request, tokens)

    first_layer = model.adapter.network.get_decoder().layers[0]
    for name, branches in {"care": 2, "dola": 1, "mad-dola": 4}.items():
        with first_layer.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1])):
            answers = [
                model.ask(clip_path, "Who?", method=method, max_new_tokens=6, keep_logits=True)
                for method in (name, AfterOthers(method=name))
            ]
        assert max(rows) == branches
        np.testing.assert_allclose(*([step.logits["fused"] for step in each.steps] for each in answers), atol=1e-4)


def test_what_cannot_work_is_refused_before_any_work(model, clip_path, tmp_path, monkeypatch):
    monkeypatch.setattr(model.adapter, "read", None)
    for method in (SECRET(depth=2), SECRET(depth=0.5), DoLa(depths=[2]), DoLa(depths=[]), DoLa(depths=1)):
        with pytest.raises(madlib.InputError, match="from 1 to 1"):
            model.ask(clip_path, "Who?", method=method)
    del model.adapter.media_token_ids["audio"]
    (tmp_path / "t.csv").write_text(f"video,question,answer\n{clip_path},Is it?,yes")
    with pytest.raises(madlib.InputError, match="secret needs the positions"):
        madlib.record("table", tmp_path / "t.csv", model, tmp_path / "run", methods=["secret"])
    assert not (tmp_path / "run" / "run.json").exists()


def test_the_output_head_with_its_norm_gives_the_models_own_logits(folders, clip_path):
    class LastLayer(madlib.Method):
        def logits(self, request, tokens):
            states = []
            [own] = request.forward([request.branch("av", on_layer=lambda layer, new: states.append(new[-1]))])
            torch.testing.assert_close(request.output_head(states[-1], norm=True), own)
            yield own

    model = madlib.load(folders["sighted_and_hearing"])
    model.adapter.network.lm_head.weight.data *= 20  # so that Gemma's cap matters
    assert model.ask(clip_path, "Who?", method=LastLayer(), max_new_tokens=1).tokens
