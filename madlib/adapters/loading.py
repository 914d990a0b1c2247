"""From a model's name to its adapter, with one clear line for whatever stands in the way."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError
from tqdm import tqdm
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from madlib.adapters import devices
from madlib.adapters.adapter import Adapter
from madlib.adapters.chat import ChatAdapter
from madlib.adapters.memory import free_memory, memory_needed, room_for_weights
from madlib.common.errors import AbsentModel, InputError, first_line
from madlib.common.hub import HUB_ERRORS, HUB_OPTIONS, check_load_options, hub_reason, model_source

# By model_type: the adapter's module and class. Only the one in use is imported. Other chat models get ChatAdapter.
FAMILIES = {
    "qwen2_5_omni": ("qwen_omni", "QwenOmniAdapter"),
    "qwen3_omni_moe": ("qwen3_omni", "Qwen3OmniAdapter"),
    "videollama2_qwen2": ("videollama2", "VideoLlama2Adapter"),
}
AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
QUANTISED_TENSOR = re.compile(r"\.(weight_scale\w*|scale_weight|qweight)$")
UNQUANTISED = "Load the unquantised checkpoint, with a quantization_config if it does not fit."
ALTERNATIVES = (
    'Try a folder that holds the model, "HuggingFaceTB/SmolVLM2-500M-Video-Instruct" (2 GB, no audio), '
    'or "demo", which is built in.'
)

logger = logging.getLogger("madlib")


class Loader:
    """A model whose config has been read and whose device and dtype are chosen. No weight has been fetched."""

    def __init__(self, name: str, device: str | torch.device | None = None, dtype: Any = None, **options: Any) -> None:
        check_load_options(name, options | {"dtype": dtype})
        device_map = options.pop("device_map", None)
        dtype = dtype or options.pop("torch_dtype", None)
        if device is not None and device_map is not None:
            raise InputError("Give either device or device_map, not both.")
        if isinstance(device_map, str | torch.device) and device_map not in AUTOMATIC_MAPS:
            device = device_map
            device_map = None
        self.name = name
        self._source = model_source(name)
        self._options = options
        self._hub = {key: options[key] for key in HUB_OPTIONS if key in options}
        self.device = devices.choose_device(device)
        self._is_default_device = device is None
        self._device_map = self.device if device_map is None else device_map
        with quiet(), self._explained():
            self._adapter_class = self._choose_adapter()
            self._config, self._processor = self._adapter_class.read_description(name, self._source, self._hub)
            self._adapter_class.check_supported(name, self._config, self._processor)
        own = getattr(self._config, "thinker_config", self._config).dtype
        self.dtype = devices.choose_dtype(dtype, own, self.device)

    def memory_note(self) -> str:
        with quiet():
            needed = memory_needed(self._adapter_class, self._config, self.dtype)
        sizes = needed.weights, needed.kv_cache + needed.activations, free_memory(self.device)
        weights, for_clip, free = (tqdm.format_sizeof(size, "B") for size in sizes)
        dtype = str(self.dtype or "float32").removeprefix("torch.")
        return (
            f"about {weights} for the weights in {dtype}, and up to {for_clip} more for a long clip; "
            f"{self.device} has {free} free"
        )

    def load(self) -> Adapter:
        # Unless told not to, transformers fetches kernels from the hub and swaps them for the layers that we test.
        options = {"dtype": self.dtype or "auto", "device_map": self._device_map, "use_kernels": False}
        if self._is_default_device and self.device.type == "cpu":
            devices.warn_of_an_idle_gpu()
        if self.device.type == "cuda" and "LOCAL_RANK" in os.environ:
            torch.cuda.set_device(self.device)  # or every rank also takes memory on GPU 0
        with self._explained():
            if not Path(self._source).is_dir() and not self._hub.get("local_files_only"):
                announce_download(self.name, self._hub)
            with quiet():
                if self._device_map in AUTOMATIC_MAPS and self.device.type == "cuda":
                    options["max_memory"] = room_for_weights(
                        memory_needed(self._adapter_class, self._config, self.dtype)
                    )
                options |= self._options
                network, report = self._adapter_class.load_network(self._source, self._config, self._hub, **options)
        self._check_tensors(report)
        adapter = self._adapter_class(network.eval(), self._processor)
        places = dict.fromkeys(getattr(network, "hf_device_map", {"": adapter.device}).values())
        where = ", ".join(f"cuda:{place}" if isinstance(place, int) else str(place) for place in places)
        dtype = str(network.dtype).removeprefix("torch.")
        logger.warning("Loaded %s on %s (%s) in %s.", self.name, where, devices.hardware_name(adapter.device), dtype)
        return adapter

    def _choose_adapter(self) -> type[Adapter]:
        path = Path(self._source)
        is_local = path.exists() or path.is_absolute() or self._source.startswith(".")
        if is_local and not (path / "config.json").is_file():
            raise AbsentModel(f"{self.name} is not a model's folder: there is no config.json in it.")
        stated, _ = PreTrainedConfig.get_config_dict(self._source, **self._hub)
        self._check_not_quantised(stated)
        return choose_adapter(self.name, stated.get("model_type", ""))

    def _check_not_quantised(self, stated: dict[str, Any]) -> None:
        """A thinker loaded alone never sees its parent's quantization_config, and no such format has been checked."""
        for part in (stated, stated.get("thinker_config"), stated.get("text_config")):
            if quantisation := (part or {}).get("quantization_config"):
                method = quantisation.get("quant_method", "an unnamed method")
                if method != "bitsandbytes" or "thinker_config" in stated:
                    raise InputError(f"{self.name} is not supported: it is quantised with {method}. {UNQUANTISED}")

    def _check_tensors(self, report: dict[str, Any]) -> None:
        """transformers would drop the scales, and fill the gaps with random numbers."""
        checkpoint = f"The checkpoint {self.name}"
        if scales := sorted(filter(QUANTISED_TENSOR.search, report["unexpected_keys"])):
            raise InputError(f"{checkpoint} is quantised, as {scales[0]} shows. {UNQUANTISED}")
        if misshapen := sorted(key for key, *_ in report["mismatched_keys"]):
            raise InputError(f"{checkpoint} does not match its config: {misshapen[0]} has another shape.")
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{checkpoint} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except HUB_ERRORS as error:
            raise AbsentModel(f"{self.name} cannot be loaded: {hub_reason(error)}. {ALTERNATIVES}") from error
        except (ValueError, ImportError, SafetensorError, UnpicklingError) as error:
            raise InputError(f"{self.name} cannot be loaded: {first_line(error)}. {ALTERNATIVES}") from error
        except (RuntimeError, MemoryError) as error:
            if devices.is_out_of_memory(error):
                remedy = 'Try device_map="auto", a quantization_config, or a smaller model.'
                raise InputError(f"{self.name} does not fit on {self.device}. {remedy}") from None
            if devices.is_device_fault(error):
                raise InputError(f"{self.name} cannot be loaded on {self.device}: {first_line(error)}.") from None
            raise


def choose_adapter(name: str, model_type: str) -> type[Adapter]:
    if family := FAMILIES.get(model_type.removesuffix("_thinker")):
        module, adapter_class = family
        return getattr(import_module(f"madlib.adapters.{module}"), adapter_class)
    if model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return ChatAdapter
    raise InputError(f"{name} is not supported: a {model_type} model is not a chat model for video or audio.")


def announce_download(name: str, hub: dict[str, Any]) -> None:
    # Offline, the weights may be cached all the same; if they are not, loading them says so.
    with suppress(*HUB_ERRORS), disable_progress_bars():
        files = snapshot_download(name, allow_patterns="model*.safetensors", dry_run=True, **hub)
        if size := sum(file.file_size for file in files if file.will_download):
            logger.warning("Downloading %s: %.1f GB. It is kept for next time.", name, size / 1e9)


@contextmanager
def quiet() -> Iterator[None]:
    """Hide warnings about the speech parts, which are never loaded, the hub's retries, and bars for a short wait."""
    verbosities = {library: library.logging.get_verbosity() for library in (transformers, huggingface_hub)}
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"delay": 2}))
    try:
        for library in verbosities:
            library.logging.set_verbosity_error()
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)
        for library, verbosity in verbosities.items():
            library.logging.set_verbosity(verbosity)
