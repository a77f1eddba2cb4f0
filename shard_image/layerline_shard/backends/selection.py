"""Chooses the backend for a device."""

import os
import shutil
from importlib.util import find_spec
from typing import Any

import torch

from layerline.errors import LayerlineError, Problem
from layerline.protocol.shard_state import BackendName
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.interface import Backend
from layerline_shard.backends.reference.backend import ReferenceBackend

_MIN_CAPABILITY = (7, 5)
# These are the prefixes of AMD's architectures that have matrix cores: CDNA 2, RDNA 3, and later ones.
_AMD_ARCHITECTURES = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


def open_backend(device: torch.device, name: BackendName | None) -> Backend[Any]:
    """Returns the backend `name`, or by default the fastest. A GPU without kernels gets `reference`."""
    if name == "native" and device.type != "cpu":
        raise LayerlineError("InvalidSpec", f"--backend native runs only on a CPU, and not on {device}")
    if name == "reference" or why_no_kernels(device):
        return ReferenceBackend(device)
    if device.type == "cpu" and name != "triton":
        return NativeBackend()
    if device.type == "cpu" and not (os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton")):
        raise LayerlineError("InvalidSpec", "on a CPU, --backend triton needs Triton and TRITON_INTERPRET=1")
    # This import is deferred because it needs Triton, which is optional and slow to import.
    from layerline_shard.backends.cuda.backend import TritonBackend

    return TritonBackend(device)


def why_no_kernels(device: torch.device) -> Problem | None:
    """Returns the reason that `device` can run only the reference backend, or None if it has kernels."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":  # which is also ROCm's name for its devices
        return Problem(reason="NoKernels", message="only NVIDIA's and AMD's GPUs have kernels")
    if message := _why_too_old(device):
        return Problem(reason="GPUTooOld", message=message)
    if not (find_spec("triton") and any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))):
        return Problem(reason="NoCompiler", message="the kernels need Triton and a C compiler")
    return None


def _why_too_old(device: torch.device) -> str | None:
    if torch.version.hip:
        architecture = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        if not architecture.startswith(_AMD_ARCHITECTURES):
            return f"it is a {architecture}, and the kernels need CDNA 2 or RDNA 3 at least"
    elif (capability := torch.cuda.get_device_capability(device)) < _MIN_CAPABILITY:
        message = "its compute capability is {}.{}, and the kernels need {}.{}"
        return message.format(*capability, *_MIN_CAPABILITY)
    return None
