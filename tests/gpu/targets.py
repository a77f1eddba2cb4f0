"""The kinds of card that the kernels are compiled for, and what a compiled kernel takes of one."""

import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

from layerline_shard.backends.cuda.launcher import Architecture, launcher_for


class Target(NamedTuple):
    gpu: GPUTarget
    shared_kib: int  # the most that a block may have, from NVIDIA's CUDA guide and AMD's ISA guides


def _nvidia(capability, shared_kib):
    return {f"sm_{capability}": Target(GPUTarget("cuda", capability, 32), shared_kib)}


TARGETS = {
    **_nvidia(75, 64),
    **_nvidia(80, 163),
    **_nvidia(86, 99),
    **_nvidia(89, 99),
    **_nvidia(90, 227),
    **_nvidia(100, 227),
    **_nvidia(120, 99),
    **_nvidia(121, 99),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64),
    "gfx1100": Target(GPUTarget("hip", "gfx1100", 32), 64),
}


def add_this_card():
    """Makes this machine's first GPU a target, and returns its name."""
    card = launcher_for(torch.device("cuda:0")).architecture
    TARGETS[card.name] = Target(triton.runtime.driver.active.get_current_target(), card.shared_bytes >> 10)
    return card.name


def architecture_of(name):
    return Architecture(name, TARGETS[name].shared_kib << 10, TARGETS[name].gpu.warp_size)


class Usage(NamedTuple):
    shared_kib: float
    registers: int  # of each thread
    spilled_bytes: int


def compiled(launch, name):
    """Compiles a launch's variant for the target of that name, with no such card at hand."""
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[name].gpu,
        get_current_device=lambda: name,  # which keeps their compiled kernels apart
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    return launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.constants)


def usage_of(kernel):
    registers, spilled = _amd_usage(kernel) if "amdgcn" in kernel.asm else _nvidia_usage(kernel)
    return Usage(kernel.metadata.shared / 1024, registers, spilled)


def _amd_usage(kernel):
    assembly = kernel.asm["amdgcn"]
    return _number(r"\.vgpr_count: +(\d+)", assembly), 4 * _number(r"\.vgpr_spill_count: +(\d+)", assembly)


def _nvidia_usage(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin, ptx = Path(folder, "k.cubin"), Path(folder, "k.ptx")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = _output(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin)
        registers = _number(r"REG:(\d+)", usage)
        if not _number(r"STACK:(\d+)", usage):
            return registers, 0
        # A stack may also be for a call, as to the sine of a large angle. Only the assembler tells which.
        ptx.write_text(kernel.asm["ptx"])
        capability = kernel.metadata.target.arch
        options = ["-v", "--regAllocOptLevel=2", f"--fmad={str(kernel.metadata.enable_fp_fusion).lower()}"]
        options.append(f"--gpu-name={sm_arch_from_capability(capability)}")
        log = _output(get_ptxas(capability).path, *options, ptx, "-o", cubin)
        return registers, _number(r"(\d+) bytes spill stores", log)


def _output(*command):
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def _number(pattern, text):
    return max(map(int, re.findall(pattern, text)))
