"""The GPU path, on imitated devices and with injected faults."""

import errno
import gc
import inspect
import itertools
import json
import re
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

import madlib
from madlib.adapters import devices
from madlib.adapters.loading import Loader
from madlib.adapters.qwen_omni import QwenOmniAdapter
from madlib.cli import main
from madlib.common.hub import LOAD_OPTIONS
from madlib.tools.speed.setup import BenchSetup

VIDEOLLAMA2 = Path(__file__).parents[1] / "adapters" / "videollama2" / "checkpoint"


class Loading(Exception):
    """Holds what from_pretrained would have been given."""


@pytest.fixture
def gpus(monkeypatch):
    """Four imitated GPUs of 24 GB. Gives a function from load's arguments to from_pretrained's options."""

    def stop(source, config, hub, **options):
        raise Loading(options)

    imitated = {"is_available": True, "device_count": 4, "current_device": 0, "set_device": None}
    for name, value in (imitated | {"get_device_capability": (9, 0), "mem_get_info": (24 * 10**9,) * 2}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(QwenOmniAdapter, "load_network", stop)

    def options(*arguments, **keywords):
        with pytest.raises(Loading) as stopped:
            madlib.load(*arguments, **keywords)
        return stopped.value.args[0]

    return options


def configured(checkpoint, folder, thinker=(), **entries):
    """A copy without its weights."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["thinker_config"].update(thinker)
    (folder / "config.json").write_text(json.dumps(config | entries))
    return folder


def first_logits(model, clip_path):
    return model.ask(clip_path, "Is it?", max_new_tokens=2, keep_logits=True).steps[0].logits["av"]


@pytest.mark.parametrize("options", [{}, {"device": "cuda"}, {"device_map": "cuda"}])
def test_each_rank_loads_onto_its_own_gpu(gpus, checkpoint, monkeypatch, options):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert gpus(checkpoint, **options)["device_map"] == torch.device("cuda", 3)


def test_no_kernel_is_fetched_from_the_hub(gpus, checkpoint):
    assert gpus(checkpoint)["use_kernels"] is False


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_gpu_without_bfloat16_gets_float16(gpus, checkpoint, tmp_path, monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    folder = configured(checkpoint, tmp_path, {"dtype": "bfloat16"})
    assert (gpus(folder)["dtype"], gpus(folder, dtype="bfloat16")["dtype"]) == (dtype, torch.bfloat16)


def test_an_automatic_map_leaves_room_for_the_longest_clip(gpus, tmp_path, monkeypatch):
    from madlib.tools.synthetic.qwen_omni import SIZES, write_description

    write_description(tmp_path, SIZES["full"], dtype="bfloat16")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert 16e9 < gpus(tmp_path, device_map="auto")["max_memory"][0] < 24e9 - 3.7e9
    assert gpus(tmp_path, device_map="auto", max_memory={0: 5})["max_memory"] == {0: 5}
    assert re.match(r"about 17\.9GB for the weights in bfloat16", Loader(str(tmp_path)).memory_note())


def test_apples_gpu_is_used_where_there_is_no_other(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.choose_device(None) == torch.device("mps")


def test_the_device_and_dtype_are_stated_and_so_is_a_gpu_that_torch_cannot_use(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Tesla T4, 535.104")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    madlib.load("demo", "cpu")
    assert re.fullmatch(r"Loaded demo on cpu \(.*\) in float32\.", *caplog.messages)
    madlib.load("demo")
    assert re.search(r"Tesla T4, 535\.104.*runs on the CPU.*driver 580", caplog.text)


def test_attention_never_goes_to_cudnn_and_the_users_setting_is_restored(model, clip_path):
    enabled = []
    for part in (model.adapter.network.get_encoder("image"), model.adapter.network.lm_head):
        part.register_forward_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    model.ask(clip_path, "Is it?", max_new_tokens=2)
    assert (set(enabled), torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)


@pytest.mark.parametrize("family", ["qwen", "videollama2", "general"])
def test_without_bfloat16_instructions_products_are_in_float32(checkpoint, folders, clip_path, monkeypatch, family):
    narrow = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            is_product = re.search(r"linear|mm|matmul|conv|attention", func.__name__)
            if is_product and args[0].dtype == torch.bfloat16 and args[0].numel() > 4 * args[0].shape[-1]:  # not a step
                narrow.add(func.__name__)
            return func(*args, **kwargs or {})

    source = {"qwen": checkpoint, "videollama2": VIDEOLLAMA2, "general": folders["sighted_and_hearing"]}[family]
    monkeypatch.setattr("madlib.adapters.kernels.WIDENED_WEIGHTS", 1000)
    found = {}
    for native in (True, False):
        monkeypatch.setattr("madlib.adapters.kernels.is_native", lambda *_, native=native: native)
        narrow.clear()
        model = madlib.load(source, "cpu", "bfloat16")
        with Watch():
            found[native] = first_logits(model, clip_path)
        assert bool(narrow) == native, narrow
    assert {weight.dtype for weight in model.adapter.network.parameters()} == {torch.bfloat16}
    np.testing.assert_allclose(found[False], found[True], atol=5e-2 * np.abs(found[True]).max())


@pytest.mark.parametrize("method", ["fp8", "awq", "gptq", "compressed-tensors"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_quantised_checkpoint_is_refused_before_its_weights_are_needed(checkpoint, tmp_path, method, nested):
    stated = {"quantization_config": {"quant_method": method}}
    with pytest.raises(madlib.InputError, match=f"quantised with {method}"):
        madlib.load(configured(checkpoint, tmp_path, stated) if nested else configured(checkpoint, tmp_path, **stated))


def test_scales_that_the_config_does_not_mention_are_not_dropped(checkpoint, tmp_path):
    scale = {"thinker.model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)}
    weights = load_file(checkpoint / "model.safetensors") | scale
    save_file(weights, configured(checkpoint, tmp_path) / "model.safetensors", {"format": "pt"})
    with pytest.raises(madlib.InputError, match="is quantised"):
        madlib.load(tmp_path)


@pytest.mark.parametrize("family", ["qwen", "videollama2", "sighted", "qwen3_omni"])
def test_a_model_whose_embeddings_and_encoders_are_offloaded_answers_the_same(
    checkpoint, folders, clip_path, tmp_path, family
):
    source = (folders | {"qwen": checkpoint, "videollama2": VIDEOLLAMA2})[family]
    model = madlib.load(source, dtype="float32")
    modules = dict(model.adapter.network.named_modules())
    [norm] = [name for name, module in modules.items() if module is model.adapter.network.get_decoder().norm]
    parents = [".".join(norm.split(".")[:depth]) for depth in range(norm.count(".") + 1)]
    placement = {name: "disk" for name in modules if name.rpartition(".")[0] in parents and name not in parents}
    offloaded = madlib.load(source, dtype="float32", device_map=placement | {norm: "cpu"}, offload_folder=tmp_path)
    assert offloaded.adapter.network.get_input_embeddings().weight.is_meta
    expected = first_logits(model, clip_path)
    np.testing.assert_allclose(first_logits(offloaded, clip_path), expected, atol=1e-4)


def test_every_option_of_from_pretrained_is_known_and_no_other():
    source = inspect.getsource(PreTrainedModel.from_pretrained)
    taken = {
        *re.findall(r'kwargs\.pop\("([a-z]\w+)"', source),
        *inspect.signature(PreTrainedModel.from_pretrained).parameters,
    }
    fixed_by_us = {"state_dict", "trust_remote_code", "output_loading_info", "ignore_mismatched_sizes"}
    assert taken - {"pretrained_model_name_or_path", "model_args", "kwargs"} - fixed_by_us <= set(LOAD_OPTIONS)
    with pytest.raises(madlib.InputError, match=r"'dtyp' is not an option.*Did you mean dtype"):
        madlib.load("demo", dtyp="float16")


@pytest.mark.parametrize(
    ("fault", "lasting"),
    [
        (torch.AcceleratorError("an illegal memory access was encountered"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), False),
        (RuntimeError("a fault that names no device"), True),
        (OSError(errno.EIO, "Input/output error"), False),
    ],
)
def test_a_fault_of_the_device_stops_the_run_which_resumes(demo, data, cmm_run, tmp_path, fault, lasting):
    calls = itertools.count()

    def fail(*_):
        if (call := next(calls)) == 4 or (lasting and call > 4):
            raise fault

    with (
        demo.adapter.network.lm_head.register_forward_hook(fail),
        pytest.raises(madlib.InputError, match=r"stopped.*same command resumes"),
    ):
        madlib.record("cmm", data / "cmm", demo, tmp_path)
    assert madlib.Run(tmp_path).unrecorded == len(madlib.Run(tmp_path).failures) == 22
    assert madlib.record("cmm", data / "cmm", demo, tmp_path).predict().equals(cmm_run.predict())


def fail_on(model, word, error):
    """Every forward fails that holds a question with this word."""
    stock, decode = model.adapter.decoder.forward, model.adapter.tokenizer.decode

    def forward(wanted):
        if any(word in decode(branch.question) for branches, _ in wanted for branch in branches):
            raise error
        return stock(wanted)

    model.adapter.decoder.forward = forward


@pytest.mark.parametrize("family", ["qwen", "videollama2", "sighted_and_hearing", "qwen3_omni"])
def test_an_error_that_leaves_the_model_working_fails_only_its_question(checkpoint, folders, data, tmp_path, family):
    model = madlib.load((folders | {"qwen": checkpoint, "videollama2": VIDEOLLAMA2})[family])
    fail_on(model, "colo", IndexError())
    run = madlib.record("worldsense", data / "worldsense", model, tmp_path, limit=1)
    assert run.failures["id"].str[-5:].tolist() == ["task2"]


def test_a_data_disk_that_goes_away_stops_the_run(demo, data, tmp_path):
    folder = shutil.copytree(data / "cmm", tmp_path / "data")
    unmount = demo.adapter.network.lm_head.register_forward_hook(lambda *_: shutil.rmtree(folder, ignore_errors=True))
    with unmount, pytest.raises(madlib.InputError, match="stopped: No such file"):
        madlib.record("cmm", folder, demo, tmp_path / "run")
    assert madlib.Run(tmp_path / "run").unrecorded == len(madlib.Run(tmp_path / "run").failures) > 0


def test_so_does_one_that_goes_away_in_the_middle_of_a_read(demo, data, tmp_path, monkeypatch):
    def read(clip, *limits):
        clip.path.unlink()
        raise RuntimeError("FileNotFoundError(2)")  # as a decoding process passes on an error that it did not expect

    folder = shutil.copytree(data / "worldsense", tmp_path / "data")
    monkeypatch.setattr(demo.adapter, "read", read)
    with pytest.raises(madlib.InputError, match="stopped: No such file"):
        madlib.record("worldsense", folder, demo, tmp_path / "run")
    assert madlib.Run(tmp_path / "run").unrecorded == 6


@pytest.fixture
def exhausted(model, monkeypatch):
    """Weak references to the clips' KV caches. The first forward of all four branches runs out of memory."""
    caches, stock = [], model.adapter.decoder.forward

    def forward(wanted):
        prompts = {branch.prompt for branches, _ in wanted for branch in branches}
        assert not any(cache() for cache in caches)
        if len(prompts) == 4 and not caches:
            _, *with_media = sorted(prompts, key=lambda prompt: len(prompt.tokens))
            caches.extend(weakref.ref(prompt.kv_cache) for prompt in with_media)
            raise torch.OutOfMemoryError
        return stock(wanted)

    monkeypatch.setattr(model.adapter.decoder, "forward", forward)
    gc.disable()
    yield caches
    gc.enable()


def test_running_out_of_memory_frees_the_caches_while_the_error_is_held(model, clip_path, exhausted):
    with pytest.raises(madlib.InputError, match="out of memory") as held:
        model.ask(clip_path, "Is it?")
    assert ([cache() for cache in exhausted], held.value.__context__) == ([None] * 3, None)


def test_running_out_of_memory_fails_only_a_question_that_does_so_alone_and_it_is_retried(model, data, tmp_path):
    fail_on(model, "colo", torch.OutOfMemoryError())
    run = madlib.record("worldsense", data / "worldsense", model, tmp_path, limit=1)
    assert "out of memory" in run.failures["error"].item()
    del model.adapter.decoder.forward
    assert madlib.record("worldsense", data / "worldsense", model, tmp_path, limit=1).failures.empty


def test_a_recording_frees_the_caches_before_it_tries_the_questions_alone(model, data, tmp_path, exhausted):
    assert madlib.record("worldsense", data / "worldsense", model, tmp_path).failures.empty
    assert len(exhausted) == 3


def test_the_selftest_reports_each_check_and_fails_if_one_does(capsys, monkeypatch):
    monkeypatch.setattr(
        "madlib.adapters.kernels.ATTENTION_BACKENDS", list(torch.nn.attention.SDPBackend.__members__.values())[1:5]
    )
    monkeypatch.setattr(BenchSetup.clip, "__defaults__", (1, 64, 64, 0))
    assert main(["selftest", "--size", "tiny"]) == 1
    report = capsys.readouterr().out
    assert (report.count("- ok."), report.count("FAILED"), "cuDNN may be chosen" in report) == (7, 1, True)
    assert "five stock passes" in report
