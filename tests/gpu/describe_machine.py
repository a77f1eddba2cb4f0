"""Prints the versions and hardware that a bug report needs, and fails unless the first GPU has kernels."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import psutil
import torch

from layerline_shard.backends import _native
from layerline_shard.backends.selection import why_no_kernels

_COMMANDS = {
    "commit": "git describe --always --dirty",
    "NVIDIA's driver": "nvidia-smi --query-gpu=driver_version,power.limit,memory.used --format=csv,noheader",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="do not fail without a GPU")
    rehearsal = parser.parse_args().rehearse
    for name, command in _COMMANDS.items():
        if shutil.which(command.split()[0]):
            print(f"{name}: {subprocess.run(command.split(), capture_output=True, text=True).stdout.strip()}")
    # Triton's package has another name under ROCm.
    packages = {f"{one.name} {one.version}" for one in distributions() if "triton" in one.name}
    print(f"Python {platform.python_version()}, torch {torch.__version__}", *packages, sep=", ")
    print(f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores with {_native.instruction_sets()[0]}")
    print(f"memory: {psutil.virtual_memory().total >> 30} GiB")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        kind = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
        print(f"{card.name}: {kind}, {card.multi_processor_count} SMs, {card.total_memory >> 20} MiB")
    if rehearsal:
        print("This is a rehearsal. No card is checked, and its rates mean nothing.")
    elif not torch.cuda.is_available():
        sys.exit("torch finds no GPU. Check the driver, and that torch is a CUDA or ROCm build.")
    elif problem := why_no_kernels(torch.device("cuda:0")):
        sys.exit(f"The first GPU cannot run the kernels: {problem.message}.")


if __name__ == "__main__":
    main()
