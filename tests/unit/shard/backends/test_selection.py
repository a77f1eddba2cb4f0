"""Tests which backend a device gets, and the reason that is given when it has no kernels."""

from types import SimpleNamespace

import pytest
import torch

from layerline.errors import LayerlineError
from layerline_shard.backends import selection


def pretend(monkeypatch, card, compiler="gcc"):
    """`card` is a compute capability, or the name that ROCm gives an architecture."""
    monkeypatch.setattr(torch.version, "hip", "7.2" if isinstance(card, str) else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=card))
    monkeypatch.setattr(selection.shutil, "which", lambda _: compiler)


@pytest.mark.parametrize(
    ("device", "card", "compiler", "reason"),
    [
        ("cuda", (7, 0), "gcc", "GPUTooOld"),
        ("cuda", "gfx1030", "gcc", "GPUTooOld"),
        ("cuda", "gfx906:sramecc+:xnack-", "gcc", "GPUTooOld"),
        ("cuda", (8, 0), None, "NoCompiler"),
        ("cuda", "gfx1100", None, "NoCompiler"),
        ("xpu", None, "gcc", "NoKernels"),
        ("mps", None, "gcc", "NoKernels"),
    ],
)
def test_other_gpus_get_the_reference_and_a_reason(monkeypatch, device, card, compiler, reason):
    pretend(monkeypatch, card, compiler)
    assert selection.why_no_kernels(torch.device(device)).reason == reason
    assert selection.open_backend(torch.device(device), None).name == "reference"


@pytest.mark.parametrize("card", [(7, 5), (9, 0), (12, 1), "gfx942:sramecc+:xnack-", "gfx1100"], ids=str)
def test_the_cards_that_the_kernels_compile_for_get_them(monkeypatch, card):
    pretend(monkeypatch, card)
    assert selection.why_no_kernels(torch.device("cuda")) is None


def test_a_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(LayerlineError, match="TRITON_INTERPRET=1"):
        selection.open_backend(torch.device("cpu"), "triton")
