"""Where a model's files are, what loading it can be told, and what the hub says when it refuses. Free of torch."""

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, HTTPError, LocalEntryNotFoundError

from madlib.common.errors import InputError, first_line
from madlib.common.paths import user_path
from madlib.common.shipped import PACKAGE

DEMO_FOLDER = PACKAGE / "demo" / "checkpoint"
DTYPES = ("float32", "bfloat16", "float16")
HUB_ERRORS = (OSError, HTTPError)  # a lost connection is not an OSError
HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "token")
# Ours, then those of from_pretrained, whose signature hides most of them in **kwargs.
LOAD_OPTIONS = (
    *("device", *HUB_OPTIONS, "dtype", "torch_dtype", "device_map", "max_memory", "offload_folder", "offload_buffers"),
    *("quantization_config", "attn_implementation", "experts_implementation", "force_download", "proxies", "variant"),
    *("subfolder", "use_safetensors", "weights_only", "disable_mmap", "low_cpu_mem_usage", "gguf_file", "key_mapping"),
    *("config", "generation_config", "fusion_config", "adapter_kwargs", "adapter_name", "tqdm_class", "use_kernels"),
    *("kernel_config", "kernels_mode", "allow_all_kernels", "distributed_config", "device_mesh", "tp_plan", "tp_size"),
)


def model_source(name: str) -> str:
    """A folder or a hub id."""
    return str(DEMO_FOLDER) if name == "demo" else str(user_path(name)) if name.startswith("~") else name


def cached_commit(name: str, revision: str | None = None, cache_dir: str | None = None) -> str | None:
    """The commit that a hub model was last loaded at, without asking the hub."""
    config = _cached_config(name, revision, cache_dir)
    return config.parent.name if config else None


def named_commit(name: str, revision: str | None, cache_dir: str | None) -> str | None:
    """The commit that `revision` stands for or, if that cannot be learnt, `revision` itself."""
    if revision and not re.fullmatch(r"[0-9a-f]{20,40}", revision):
        stated_config(name, revision, cache_dir)  # which leaves the commit in the cache
    return cached_commit(name, revision, cache_dir) or revision


def has_weights(name: str, revision: str | None = None) -> bool:
    """Whether the model is on this machine."""
    config = _cached_config(name, revision)
    return Path(model_source(name)).is_dir() or bool(config and any(config.parent.glob("*.safetensors")))


def stated_config(name: str, revision: str | None = None, cache_dir: str | None = None) -> dict[str, Any]:
    """Its config.json. Empty if that cannot be had; loading the model then says why."""
    local = Path(model_source(name), "config.json")
    try:
        config = local if local.is_file() else _cached_config(name, revision, cache_dir)
        config = config or Path(hf_hub_download(name, local.name, revision=revision, cache_dir=cache_dir))
        return json.loads(config.read_bytes())
    except (*HUB_ERRORS, ValueError):
        return {}


def check_dtype(dtype: object) -> str | None:
    """The name of a dtype that is given by name or as torch's own. None if the choice is left to madlib."""
    if dtype in (None, "auto"):
        return None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise InputError(f"Unknown dtype {dtype!r}. Choose from {', '.join(DTYPES)}.")
    return name


def check_load_options(name: str, options: Mapping[str, Any], others: tuple[str, ...] = ()) -> None:
    """Refuse an option that loading would silently ignore. `others` are the caller's own keywords."""
    check_dtype(options.get("dtype"))
    for option in (option for option in options if option not in LOAD_OPTIONS):
        config = stated_config(name, options.get("revision"))  # from_pretrained can override its entries too
        if option not in config.get("thinker_config", config):
            guesses = "".join(
                f" Did you mean {guess}?" for guess in get_close_matches(option, others + LOAD_OPTIONS, 1)
            )
            raise InputError(
                f"{option!r} is not an option of madlib, or one that it passes to from_pretrained.{guesses}"
            )


def hub_reason(error: BaseException) -> str:
    while isinstance(error.__cause__, OSError):  # transformers reports every refusal as a lost connection
        error = error.__cause__
    if isinstance(error, HfHubHTTPError):
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        advice = "try again later" if error.response.status_code >= 429 else "check the name and your access"
        return f"the hub answered {status}; {advice}"
    if isinstance(error, LocalEntryNotFoundError):
        return "it has not been downloaded, and the hub cannot be reached"
    return (
        f"the connection to the hub failed ({first_line(error)})" if isinstance(error, HTTPError) else first_line(error)
    )


def _cached_config(name: str, revision: str | None, cache_dir: str | None = None) -> Path | None:
    try:
        path = try_to_load_from_cache(name, "config.json", cache_dir, revision)
    except HFValidationError:
        return None
    return Path(path) if isinstance(path, str) else None
