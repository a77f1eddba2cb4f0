"""Lists the devices that exist, and chooses those that the flags ask for."""

import logging
from collections.abc import Sequence

import torch

from layerline.errors import LayerlineError

log = logging.getLogger(__name__)


def visible_gpus() -> list[str]:
    """Returns the GPUs of whichever kind torch was built for. ROCm's are named cuda too."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    return [f"{kind.type}:{index}" for index in range(torch.accelerator.device_count())] if kind else []


def chosen_devices(gpu: bool, named: Sequence[str]) -> list[str]:
    """Returns every GPU if `gpu` is set, and then the named devices, or the CPU if that leaves none.

    A device may be named more than once.
    """
    gpus = visible_gpus() if gpu or set(named) - {"cpu"} else []
    if unknown := [name for name in named if name not in ("cpu", *gpus)]:
        raise LayerlineError(
            "InvalidSpec", f"there is no device {unknown[0]!r}, only {', '.join([*gpus, 'cpu'])}"
        )
    if gpu and not gpus:
        log.warning("no GPU was found, so the CPU is used")
    return [*(gpus if gpu else ()), *named] or ["cpu"]
