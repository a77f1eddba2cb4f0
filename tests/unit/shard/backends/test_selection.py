"""Tests which backend a device gets, and the reason that is given when it has no kernels."""

import pytest
import torch

from layerline.errors import LayerlineError
from layerline_shard.backends import selection


@pytest.mark.parametrize(
    ("device", "hip", "capability", "compiler", "reason"),
    [
        ("cuda", None, (7, 5), "gcc", "GPUTooOld"),
        ("cuda", "7.0", (9, 4), "gcc", "NoKernels"),
        ("cuda", None, (8, 0), None, "NoCompiler"),
        ("xpu", None, None, "gcc", "NoKernels"),
        ("mps", None, None, "gcc", "NoKernels"),
    ],
)
def test_other_gpus_get_the_reference_and_a_reason(monkeypatch, device, hip, capability, compiler, reason):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(selection.shutil, "which", lambda _: compiler)
    assert selection.why_no_kernels(torch.device(device)).reason == reason
    assert selection.open_backend(torch.device(device), None).name == "reference"


def test_a_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(LayerlineError, match="TRITON_INTERPRET=1"):
        selection.open_backend(torch.device("cpu"), "triton")
