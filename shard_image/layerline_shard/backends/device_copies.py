"""Copies between the host and a device. With CUDA they go through pinned memory, from torch's cache of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device, into: Tensor | None = None) -> Tensor:
    """Returns before a GPU has it, yet `array` is free at once. On the CPU the result may be a view."""
    source, pinned = torch.from_numpy(array), device.type == "cuda"
    if pinned:
        staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        staged.numpy()[...] = array  # torch's own copy would wake its pool of threads
        source = staged
    return source.to(device, non_blocking=pinned) if into is None else into.copy_(source, non_blocking=pinned)


def as_rows(tensor: Tensor) -> NDArray[Any] | Tensor:
    """It stays on its device, and on the host it becomes an array."""
    return tensor.numpy() if tensor.is_cpu else tensor


def to_host(tensor: NDArray[Any] | Tensor) -> NDArray[Any]:
    if not isinstance(tensor, Tensor):
        return tensor
    if not tensor.is_cuda:
        return tensor.cpu().numpy()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor).numpy()


def make_current(device: torch.device) -> None:
    """Triton and CUDA's events go by the thread's device, and a new thread starts on the first."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def wait_for(device: torch.device) -> None:
    """For this thread's stream. To wait for all of a CUDA device would spoil another thread's capture."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type in ("xpu", "mps"):
        torch.accelerator.synchronize()


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """Its work overlaps later steps, follows all earlier ones, and is done when it ends."""
    if device.type != "cuda":
        yield
        return
    make_current(device)  # or leaving the stream would open a needless context on the first GPU
    stream = _side_stream(device)
    stream.wait_stream(torch.cuda.default_stream(device))
    with torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
