"""Captures the launches of a step, so that a later one starts them all with a single call."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Graph(NamedTuple):
    replay: Callable[[], None]
    result: Tensor  # lasts until any graph that shares its memory is replayed


Capture = Callable[[Callable[[], Tensor]], Graph]


class CudaGraphs:
    """A `Capture`. Its graphs share their scratch memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._first: torch.cuda.CUDAGraph | None = None  # a pool cannot be used again once it has no graph

    def __call__(self, body: Callable[[], Tensor]) -> Graph:
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        stream, steps = _capturing_stream(self._device), torch.cuda.current_stream(self._device)
        torch.cuda.empty_cache()  # which torch cannot do in mid-capture, if it runs short
        stream.wait_stream(steps)
        with torch.cuda.stream(stream):
            # In the default mode, a load or a health check in another thread would spoil the capture.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                result = body()
            finally:
                graph.capture_end()
        steps.wait_stream(stream)
        self._first = self._first or graph
        return Graph(graph.replay, result)


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch hands out each priority's streams in turn, so this one is never that of the transfers."""
    return torch.cuda.Stream(device, priority=-1)
