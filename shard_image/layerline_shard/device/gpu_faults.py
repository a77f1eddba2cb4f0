"""A GPU that has faulted cannot be used again by its process, so the process ends and the ring recovers."""

import logging
import os

import torch

from layerline.errors import DEVICE_FAULT_EXIT, DEVICE_FULL_EXIT

log = logging.getLogger(__name__)


def end_if_device_failed(error: Exception, device: torch.device) -> None:
    """Torch, Triton and NCCL all raise RuntimeError. A bad step or order raises something else."""
    if device.type != "cpu" and isinstance(error, RuntimeError):
        log.critical("%s has failed", device, exc_info=error)
        os._exit(DEVICE_FULL_EXIT if isinstance(error, torch.OutOfMemoryError) else DEVICE_FAULT_EXIT)
