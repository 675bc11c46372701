"""Hardware detection, with NVML mocked."""

import subprocess
import sys
from unittest.mock import Mock

import pynvml
import pytest
import torch

from lapsight.core import devices


@pytest.fixture
def nvml(monkeypatch):
    """Mock NVML with two accessible GPUs."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    mock = Mock()
    mock.nvmlDeviceGetCount.return_value = 2
    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetCount", "nvmlDeviceGetHandleByIndex"):
        monkeypatch.setattr(pynvml, name, getattr(mock, name))
    return mock


@pytest.mark.parametrize(
    ("error_code", "expected"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, False),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, True),
    ],
)
def test_is_gpu_present_requires_a_loaded_nvidia_driver(nvml, error_code, expected):
    nvml.nvmlInit.side_effect = pynvml.NVMLError(error_code)
    assert devices.is_gpu_present() == expected


@pytest.mark.parametrize("is_accessible", [True, False])
def test_is_gpu_present_requires_an_accessible_gpu(nvml, is_accessible):
    denied = pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    nvml.nvmlDeviceGetHandleByIndex.side_effect = [denied, "handle" if is_accessible else denied]
    assert devices.is_gpu_present() == is_accessible
    nvml.nvmlShutdown.assert_called_once()


@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [("0", True), ("", False), ("-1", False), ("NoDevFiles", False)],
)
def test_is_gpu_present_respects_cuda_visible_devices(nvml, monkeypatch, visible_devices, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert devices.is_gpu_present() == expected


@pytest.mark.skipif(not devices._read_cpu_flags(), reason="The CPU flags require Linux")
def test_cpu_flags_agree_with_torch_capabilities():
    capabilities = torch.cpu.get_capabilities()
    has_vnni = capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")
    assert devices.supports_int8() == bool(has_vnni)
    assert devices.supports_bfloat16("cpu") == ("avx512_bf16" in devices._read_cpu_flags())


def test_bundle_device_checks_do_not_import_torch():
    script = (
        "import sys; from lapsight.core import devices; "
        "devices.supports_int8(); devices.is_gpu_present(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
