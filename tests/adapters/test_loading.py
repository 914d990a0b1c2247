import json
import shutil
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import madlib
from madlib.adapters import loading


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


def rewrite_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def first_logits(model, clip_path):
    return model.ask(clip_path, "Is it?", max_new_tokens=2, keep_logits=True).steps[0].logits["av"]


def test_only_the_thinker_is_loaded(model, copy):
    rewrite_weights(copy, lambda weights: weights | {"talker.model.norm.weight": torch.ones(99)})
    assert madlib.load(copy).adapter.network.num_parameters() == model.adapter.network.num_parameters()


def test_the_dtype_is_the_checkpoints_own_unless_given(model, copy, clip_path):
    rewrite_weights(copy, lambda weights: {name: tensor.bfloat16() for name, tensor in weights.items()})
    half = madlib.load(copy)
    assert half.adapter.network.dtype == torch.bfloat16
    assert madlib.load(copy, dtype="float32").adapter.network.dtype == torch.float32
    logits = first_logits(half, clip_path)
    assert logits.dtype == np.float32
    assert np.corrcoef(logits, first_logits(model, clip_path))[0, 1] > 0.99


def test_a_device_map_reaches_transformers_and_changes_no_answer(model, checkpoint, clip_path, tmp_path):
    network = model.adapter.network
    names = {module: name for name, module in network.named_modules()}
    decoder = network.get_decoder()
    parts = [network.get_encoder("image"), network.get_encoder("audio"), network.lm_head, decoder.embed_tokens]
    placement = {names[part]: "cpu" for part in [*parts, decoder.layers[0], decoder.rotary_emb, decoder.norm]}
    offloaded = madlib.load(
        checkpoint, device_map=placement | {names[decoder.layers[1]]: "disk"}, offload_folder=tmp_path
    )
    assert "disk" in offloaded.adapter.network.hf_device_map.values()
    np.testing.assert_allclose(first_logits(offloaded, clip_path), first_logits(model, clip_path), atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_is_the_default_and_agrees_with_the_cpu(model, checkpoint, clip_path):
    assert model.adapter.network.device.type == "cuda"
    np.testing.assert_allclose(
        first_logits(model, clip_path), first_logits(madlib.load(checkpoint, "cpu"), clip_path), atol=1e-4
    )


def test_a_missing_tensor_is_refused_not_made_up(copy):
    rewrite_weights(copy, lambda weights: {name: t for name, t in weights.items() if "merger.ln_q" not in name})
    with pytest.raises(madlib.InputError, match=r"merger\.ln_q"):
        madlib.load(copy)


def test_a_tensor_of_the_wrong_shape_is_refused(copy):
    rewrite_weights(copy, lambda weights: weights | {"thinker.model.norm.weight": torch.ones(3)})
    with pytest.raises(madlib.InputError, match=r"norm\.weight has another shape"):
        madlib.load(copy)


@pytest.mark.parametrize("trap", ["config", "unknown config", "tokenizer", "pickle"])
def test_no_code_from_a_checkpoint_is_run(copy, tmp_path, trap):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (copy / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')\nclass Trap: ...")
    if trap == "pickle":
        (copy / "model.safetensors").unlink()
        torch.save({"weight": Trap()}, copy / "pytorch_model.bin")
    else:
        file = copy / ("tokenizer_config.json" if trap == "tokenizer" else "config.json")
        classes = {"AutoConfig": "trap.Trap", "AutoProcessor": "trap.Trap", "AutoTokenizer": ["trap.Trap", None]}
        changes = {"auto_map": classes} | ({"model_type": "trap"} if trap == "unknown config" else {})
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with suppress(madlib.InputError):
        madlib.load(copy)
    assert not (tmp_path / "sprung").exists()


def test_truncated_weights_are_refused(copy):
    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes()[:50_000])
    with pytest.raises(madlib.InputError, match="cannot be loaded"):
        madlib.load(copy)


@pytest.mark.parametrize("model_type", ["gpt2", "unheard_of"])
def test_an_unsupported_model_is_named(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(madlib.InputError, match=model_type):
        madlib.load(tmp_path)


@pytest.mark.parametrize("options", [{"dtype": "int3"}, {"device": "cuda:99"}, {"device": "cpu", "device_map": "auto"}])
def test_bad_options_are_named(checkpoint, options):
    with pytest.raises(madlib.InputError, match=next(iter(options))):
        madlib.load(checkpoint, **options)


def test_the_download_size_counts_only_what_is_not_cached(monkeypatch, caplog):
    files = [
        SimpleNamespace(file_size=size, will_download=new) for size, new in ((5e9, True), (4e9, False), (2e8, True))
    ]
    monkeypatch.setattr(loading, "snapshot_download", lambda name, **options: files if options["dry_run"] else None)
    loading.announce_download("maker/model", {})
    assert "Downloading maker/model: 5.2 GB" in caplog.text
