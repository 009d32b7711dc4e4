"""The selection of the device and the precision, on mocked hardware."""

from types import SimpleNamespace

import pytest
import torch

from cois_lightning.errors import UserError
from cois_lightning.runtime import devices
from cois_lightning.runtime.hardware import Hardware


@pytest.mark.parametrize(
    ("cuda_capability", "has_mps", "has_cpu_bf16", "expected"),
    [
        (9, False, False, "cuda, bf16-mixed"),
        (7, False, True, "cuda, 16-mixed"),
        (None, True, True, "mps, 32-true"),
        (None, False, True, "cpu, bf16-mixed"),
        (None, False, False, "cpu, 32-true"),
    ],
)
def test_device_and_precision_depend_on_hardware(
    monkeypatch, cuda_capability, has_mps, has_cpu_bf16, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda_capability is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (cuda_capability, 0))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_cpu_bf16})
    monkeypatch.setattr(devices, "_probe_device", lambda device: None)
    assert str(Hardware.choose()) == expected


def mock_unusable_gpu(monkeypatch, nvidia_smi_output, reported_type):
    """Mock a machine on which no GPU passes the probe.

    Args:
        monkeypatch: The test's fixture.
        nvidia_smi_output: What nvidia-smi prints, or `None` if it is not installed.
        reported_type: The device type that PyTorch reports as available, or `None`.

    Returns:
        A list that receives the logged warnings.
    """
    warnings = []

    def fail_probe(_device):
        raise RuntimeError("no kernel image is available\nFor debugging, consider...")

    completed_process = SimpleNamespace(stdout=nvidia_smi_output)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: reported_type == "cuda")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: reported_type == "mps")
    monkeypatch.setattr(devices, "_probe_device", fail_probe)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name if nvidia_smi_output else None)
    monkeypatch.setattr(devices.subprocess, "run", lambda *_, **__: completed_process)
    monkeypatch.setattr(devices.log, "warning", lambda text, *args: warnings.append(text % args))
    return warnings


@pytest.mark.parametrize(
    ("nvidia_smi_output", "reported_type", "remedy"),
    [
        ("Tesla V100, 7.0\n", "cuda", '"torch<2.15" torchvision --torch-backend=cu126'),
        ("GeForce RTX 4060, 8.9\nTesla T4, 7.5\n", None, "--torch-backend=auto"),
        (None, "mps", "macOS"),
    ],
)
def test_unusable_gpu_is_reported_with_remedy(
    monkeypatch, nvidia_smi_output, reported_type, remedy
):
    warnings = mock_unusable_gpu(monkeypatch, nvidia_smi_output, reported_type)
    assert Hardware.choose().device.type == "cpu"
    assert remedy in warnings.pop()

    assert Hardware.choose("cpu").device.type == "cpu"
    assert not warnings

    with pytest.raises(UserError, match=remedy):
        Hardware.choose(reported_type or "cuda")


def test_machine_without_gpu_logs_no_warning(monkeypatch):
    warnings = mock_unusable_gpu(monkeypatch, nvidia_smi_output=None, reported_type=None)
    assert Hardware.choose().device.type == "cpu"
    assert not warnings
