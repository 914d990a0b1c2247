"""Which device and dtype a model runs in, and what it means when the device fails."""

import gc
import logging
import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress

import torch
from transformers import PreTrainedModel

from madlib.common.errors import InputError, first_line
from madlib.common.hub import check_dtype

# Libraries below torch report their faults as a plain RuntimeError.
DEVICE_FAULT = re.compile(r"CUDA|CUBLAS|cuDNN|CUDNN|NCCL|\bHIP\b|\bMPS\b|device-side")
OUT_OF_MEMORY = re.compile(r"MPS backend out of memory|Invalid buffer size|DefaultCPUAllocator")

logger = logging.getLogger("madlib")


def choose_device(device: str | torch.device | None) -> torch.device:
    """By default a CUDA GPU, else Apple's, else the CPU. Under torchrun each rank has a GPU of its own."""
    if device in (None, "cuda") and torch.cuda.is_available():
        # With its index: transformers loads in worker threads, where a bare "cuda" is always GPU 0.
        rank = os.environ.get("LOCAL_RANK")
        return torch.device("cuda", int(rank) % torch.cuda.device_count() if rank else torch.cuda.current_device())
    if device is None:
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(f"The device {device!r} cannot be used: {first_line(error)}.") from None


def choose_dtype(dtype: str | torch.dtype | None, own: torch.dtype | None, device: torch.device) -> torch.dtype | None:
    """By default the checkpoint's `own`, but float16 on a GPU that has no bfloat16, such as a T4."""
    if name := check_dtype(dtype):
        return getattr(torch, name)
    if own == torch.bfloat16 and device.type == "cuda" and not is_native(own, device):
        return torch.float16
    return own


def is_native(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device has instructions for this dtype."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or dtype == torch.float32:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN also says yes where it only emulates bfloat16, as with early AVX-512.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


def input_device(network: PreTrainedModel) -> torch.device:
    """Where inputs go. Offloaded weights are on "meta", so `network.device` would not do."""
    if placement := getattr(network, "hf_device_map", None):
        return torch.device(next((place for place in placement.values() if str(place) not in ("cpu", "disk")), "cpu"))
    return network.device


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type.upper()}"


def warn_of_an_idle_gpu() -> None:
    """Call it when the default device is the CPU."""
    program = shutil.which("nvidia-smi")
    if not program or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    with suppress(OSError, subprocess.SubprocessError):
        command = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        card = first_line(subprocess.check_output(command, text=True, timeout=20))
        logger.warning(
            "This machine has an NVIDIA GPU (%s) that torch %s cannot use, so the model runs on the CPU. Torch's CUDA "
            "13 build needs driver 580. Update the driver, or install the build for yours from pytorch.org.",
            card,
            torch.__version__,
        )


def free_unused_memory() -> None:
    """Give back what nothing refers to any more. A model and its clips hold cycles, so it needs a collection."""
    gc.collect()
    torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Unlike a device fault, this leaves the device usable."""
    if isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(str(error)):
        return True
    return isinstance(error, torch.OutOfMemoryError | MemoryError)


def is_device_fault(error: BaseException) -> bool:
    """After one of these, nothing that this process computes on the device can be trusted."""
    if not isinstance(error, RuntimeError) or is_out_of_memory(error):
        return False
    return isinstance(error, torch.AcceleratorError) or bool(DEVICE_FAULT.search(str(error)))
