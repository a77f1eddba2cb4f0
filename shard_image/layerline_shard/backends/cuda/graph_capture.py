"""Captures a step's kernel launches as a CUDA graph, which a later step starts with a single call."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Graph(NamedTuple):
    """A captured sequence of launches, and the tensor that it writes its result to."""

    replay: Callable[[], None]
    result: Tensor  # valid until any graph that shares its memory is replayed


Capture = Callable[[Callable[[], Tensor]], Graph]


class CudaGraphs:
    """A `Capture` for CUDA. Its graphs share their scratch memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The first graph is kept because a memory pool cannot be used again once it has no graph.
        self._first: torch.cuda.CUDAGraph | None = None

    def __call__(self, body: Callable[[], Tensor]) -> Graph:
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        stream, steps = _capturing_stream(self._device), torch.cuda.current_stream(self._device)
        torch.cuda.empty_cache()  # torch cannot do this during a capture, if memory runs short
        stream.wait_stream(steps)
        with torch.cuda.stream(stream):
            # In the default mode, a load or a health check in another thread would break the capture.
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
    """Returns the stream that captures run on.

    Torch hands out each priority's streams in turn, so a priority of its own keeps this one apart from the
    stream for transfers.
    """
    return torch.cuda.Stream(device, priority=-1)
