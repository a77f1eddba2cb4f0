"""Copies between the host and a device. With CUDA the copies go through torch's cached pinned memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device, into: Tensor | None = None) -> Tensor:
    """Copies `array` to `device`, or `into` a tensor that is there.

    It returns before a GPU has the data, but the caller may reuse `array` at once. On the CPU the result may
    be a view of `array`.
    """
    source, pinned = torch.from_numpy(array), device.type == "cuda"
    if pinned:
        staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        staged.numpy()[...] = array  # torch's own copy would wake its pool of threads
        source = staged
    return source.to(device, non_blocking=pinned) if into is None else into.copy_(source, non_blocking=pinned)


def row_index(numbers: list[int], device: torch.device) -> Tensor:
    """Returns an index for a tensor on `device`. Indexing by the list itself would wait for a GPU."""
    return to_device(np.array(numbers, np.int64), device)


def as_rows(tensor: Tensor) -> NDArray[Any] | Tensor:
    """Returns a CPU tensor as an array, and leaves any other tensor on its device."""
    return tensor.numpy() if tensor.is_cpu else tensor


def to_host(tensor: NDArray[Any] | Tensor) -> NDArray[Any]:
    if not isinstance(tensor, Tensor):
        return tensor
    if not tensor.is_cuda:
        return tensor.cpu().numpy()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor).numpy()


def start_download(tensor: NDArray[Any] | Tensor) -> NDArray[Any]:
    """Queues a copy of `tensor` to the host, and returns the array that it will fill.

    On a GPU, the array may be read only after a wait for the work that has been queued so far. Later work may
    overwrite `tensor`.
    """
    if not isinstance(tensor, Tensor):
        return tensor.copy()
    target = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return target.copy_(tensor, non_blocking=True).numpy()


def make_current(device: torch.device) -> None:
    """Makes `device` this thread's current device.

    Triton and CUDA's events use the current device, and a new thread starts on the first one. A device
    without an index is the current one already, and torch would refuse it.
    """
    if _type_of(device) == "cuda" and (index := device.index) is not None:
        torch.cuda.set_device(index)


def wait_for(device: torch.device) -> None:
    """Waits for the work queued on this thread's stream.

    Waiting for a whole CUDA device would break another thread's graph capture.
    """
    if (kind := _type_of(device)) == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif kind in ("xpu", "mps"):
        torch.accelerator.synchronize()


class Moment:
    """The moment at which the work that is queued on this thread's stream will be done."""

    def __init__(self, device: torch.device) -> None:
        self._event, self._seconds = None, 0.0
        if _type_of(device) == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))
        else:
            wait_for(device)
            self._seconds = time.perf_counter()

    def wait(self) -> None:
        """Returns once the moment has come. Any thread may call it, and later work does not delay it."""
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """Returns the time between two moments that have both come."""
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._seconds - earlier._seconds


@contextmanager
def on_side_stream(device: torch.device, *, after_steps: bool = True) -> Iterator[None]:
    """Runs the block's CUDA work on a second stream, and waits for that work when the block ends.

    The work overlaps later steps. Without `after_steps` it also overlaps those that are queued already, of
    which a busy device always has some.
    """
    if device.type != "cuda":
        yield
        return
    # Otherwise leaving the stream would open a needless context on the first GPU.
    make_current(device)
    stream = _side_stream(device)
    if after_steps:
        stream.wait_stream(torch.cuda.default_stream(device))
    with torch.cuda.stream(stream):
        try:
            yield
        finally:
            stream.synchronize()


@cache
def _type_of(device: torch.device) -> str:
    """Torch formats this name anew at each read, which takes 15 microseconds when the caches are cold."""
    return device.type


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
