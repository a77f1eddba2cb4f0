"""Captures a step's kernel launches as CUDA graphs, which a later step starts with a single call each.

A pass is one graph, unless the host has work to do in the middle of it. It is then cut into segments there.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, Protocol

import torch

from layerline_shard.backends.cuda.launcher import KernelLaunch, Launcher

# This takes the number of the step's rows, without its padding.
HostWork = Callable[[int], None]
Segment = Callable[[], None]


class Graph(NamedTuple):
    """Captured launches, with the host's work between them."""

    segments: list[Segment]
    host_work: list[HostWork]  # what follows each segment but the last

    def replay(self, rows: int) -> None:
        """Runs the pass for a step that has `rows` rows before its padding."""
        for segment, work in zip(self.segments, self.host_work, strict=False):
            segment()
            work(rows)
        self.segments[-1]()


Capture = Callable[[Callable[[], object]], Graph]
# Like CUDA's own capture, this concerns only the thread that captures.
_cut = ContextVar[Callable[[HostWork], None] | None]("cut", default=None)


def run_on_host(work: HostWork, rows: int) -> None:
    """Calls `work`. During a capture it ends the segment instead, and each replay calls `work` there."""
    if cut := _cut.get():
        cut(work)
    else:
        work(rows)


def _capture(body: Callable[[], object], new_segment: Callable[[], AbstractContextManager[Segment]]) -> Graph:
    segments: list[Segment] = []
    host_work: list[HostWork] = []
    with ExitStack() as capturing:

        def cut(work: HostWork) -> None:
            capturing.close()
            host_work.append(work)
            segments.append(capturing.enter_context(new_segment()))

        segments.append(capturing.enter_context(new_segment()))
        outside = _cut.set(cut)
        try:
            body()
        finally:
            _cut.reset(outside)
    return Graph(segments, host_work)


class CudaGraphs:
    """A `Capture` for CUDA. Its graphs share their scratch memory, so only one may run at a time.

    A tensor may pass from one segment to the next, since those are replayed in the order of their capture.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The first graph is kept because a memory pool cannot be used again once it has no graph.
        self._first: torch.cuda.CUDAGraph | None = None

    def __call__(self, body: Callable[[], object]) -> Graph:
        stream, steps = _capturing_stream(self._device), torch.cuda.current_stream(self._device)
        torch.cuda.empty_cache()  # torch cannot do this during a capture, if memory runs short
        stream.wait_stream(steps)
        with torch.cuda.stream(stream):
            graph = _capture(body, self._segment)
        steps.wait_stream(stream)
        return graph

    @contextmanager
    def _segment(self) -> Iterator[Segment]:
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        # In the default mode, a load or a health check in another thread would break the capture.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield graph.replay
        finally:
            graph.capture_end()
        self._first = self._first or graph


class _HasLauncher(Protocol):
    launch: Launcher


class RecordedLaunches:
    """A `Capture` for Triton's interpreter, which replays the backend's launches with the same arguments."""

    def __init__(self, backend: _HasLauncher) -> None:
        self._backend = backend

    def __call__(self, body: Callable[[], object]) -> Graph:
        return _capture(body, self._segment)

    @contextmanager
    def _segment(self) -> Iterator[Segment]:
        launches: list[KernelLaunch] = []
        direct = self._backend.launch
        self._backend.launch = replace(direct, start=launches.append)
        try:
            yield partial(_start_all, direct, launches)
        finally:
            self._backend.launch = direct


def _start_all(launcher: Launcher, launches: list[KernelLaunch]) -> None:
    for launch in launches:
        launcher.start(launch)


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the stream that captures run on.

    Torch hands out each priority's streams in turn, so a priority of its own keeps this one apart from the
    stream for transfers.
    """
    return torch.cuda.Stream(device, priority=-1)
