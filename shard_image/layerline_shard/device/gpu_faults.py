"""Ends the process when its GPU faults, since it can never use that GPU again. The pipeline recovers."""

import logging
import os

import torch

from layerline.errors import DEVICE_FAULT_EXIT, DEVICE_FULL_EXIT

log = logging.getLogger(__name__)


def end_if_device_failed(error: Exception, device: torch.device) -> None:
    """Exits the process if `error` means that a GPU has failed or is out of memory.

    Torch, Triton and NCCL all raise RuntimeError for that, whereas a bad step or request raises something
    else.
    """
    if device.type != "cpu" and isinstance(error, RuntimeError):
        log.critical("%s has failed", device, exc_info=error)
        os._exit(DEVICE_FULL_EXIT if isinstance(error, torch.OutOfMemoryError) else DEVICE_FAULT_EXIT)
