"""Detection of NVIDIA GPUs, and of hardware support for reduced precision."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from .errors import UserError

_NO_VISIBLE_DEVICE_VALUES = ("", "-1", "NoDevFiles")


@cache
def _read_cpu_flags() -> set[str]:
    """Read the CPU's feature flags from Linux. The set is empty on other systems.

    No library call can replace this read. Prediction with a bundle must not import PyTorch, and
    NumPy's public API reports only groups such as AVX512_ICL, which omit Cascade Lake and every
    CPU that has only AVX-VNNI.
    """
    path = Path("/proc/cpuinfo")
    return set(path.read_text().split()) if path.exists() else set()


def supports_int8() -> bool:
    """Return whether the CPU has VNNI, without which int8 dot products are slow and overflow."""
    return bool({"avx512_vnni", "avx_vnni"} & _read_cpu_flags())


def _has_avx512_bf16() -> bool:
    import torch

    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def supports_bfloat16(device: str) -> bool:
    """Return whether `device`, `cpu` or the current CUDA device, has native bfloat16."""
    if device == "cpu":
        return _has_avx512_bf16()
    import torch

    return torch.cuda.is_bf16_supported(including_emulation=False)


def _query_nvml_for_gpus() -> list[str]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        # A version mismatch means that a driver is loaded, so there is a GPU, though unusable.
        is_mismatch = getattr(error, "value", None) == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        return ["0"] if is_mismatch else []
    gpus: list[str] = []
    with suppress(pynvml.NVMLError):
        # The count includes GPUs that this process has no permission to open, which CUDA skips.
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                pynvml.nvmlDeviceGetHandleByIndex(index)
                gpus.append(str(len(gpus)))
    pynvml.nvmlShutdown()
    return gpus


def list_visible_gpus() -> list[str]:
    """List the accessible NVIDIA GPUs as values of CUDA_VISIBLE_DEVICES, without PyTorch."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in _NO_VISIBLE_DEVICE_VALUES or not (gpus := _query_nvml_for_gpus()):
        return []
    return visible.split(",")[: len(gpus)] if visible else gpus


def is_gpu_present() -> bool:
    """Return whether this process has access to an NVIDIA GPU, without importing PyTorch."""
    return bool(list_visible_gpus())


def format_gpu_hint(cpu_setting: str) -> str:
    """Format the fix for an unusable GPU. `cpu_setting` is the setting that selects the CPU."""
    return f"Install a PyTorch build that supports the driver and the GPU, or set {cpu_setting}."


def count_usable_gpus(cpu_setting: str) -> int:
    """Count the GPUs that PyTorch can use.

    Args:
        cpu_setting: The setting that selects the CPU, for the error message.

    Raises:
        UserError: If a GPU is present but unusable. There is no silent fallback to the CPU.
    """
    import torch

    if torch.cuda.is_available():
        return torch.cuda.device_count()
    if is_gpu_present():
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
        raise UserError(
            f"There is an NVIDIA GPU, but PyTorch {torch.__version__}, built for {build}, cannot "
            f"use it. {format_gpu_hint(cpu_setting)}"
        )
    return 0


def get_device_name(device: str) -> str:
    """Return the product name of the GPU `device`, or that of the CPU."""
    import torch

    if device == "cpu":
        return f"{torch.cpu.get_capabilities().get('cpu_name', '')} CPU".strip()
    return torch.cuda.get_device_name(device)
