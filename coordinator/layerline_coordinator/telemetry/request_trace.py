"""What became of one sampled request, as plain data. Its answers share it, and it grows with no token."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

from layerline.protocol.plan import Assignment

Attributes = dict[str, str | int | float | list[str]]
Phase = Literal["prefill", "decode", "rebuild"]
MAX_INTERVALS = 32  # or a ring that keeps breaking would make a trace of any size


@dataclass
class Interval:
    """Its times are `time.perf_counter`'s."""

    name: str
    start: float
    end: float | None = None  # None: it lasted to the request's end
    attributes: Attributes = field(default_factory=dict)


@dataclass(kw_only=True)
class StepsInterval(Interval):
    """All the steps of one phase on one ring."""

    epoch: int
    stages: Sequence[Assignment]
    arrivals: list[float]  # the earliest that the first step can have reached each stage
    busy: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # by stage
    steps: int = 0
    tokens: int = 0


class RequestTrace:
    def __init__(self, headers: dict[str, str]) -> None:
        self.headers = headers  # with which another coordinator joins the trace
        self.attributes: Attributes = {}
        self.error = ""  # a reason, and never its message, which may quote the request
        self.intervals: list[Interval] = []
        self.num_dropped_intervals = 0
        self.stages: Callable[[], Sequence[Assignment]] = tuple  # of the ring that serves it now
        self._queue: Interval | None = None
        self._hold: Interval | None = None
        self._work: dict[tuple[int, Phase], StepsInterval] = {}

    @contextmanager
    def during(self, name: str) -> Iterator[None]:
        interval = self._keep(Interval(name, time.perf_counter()))
        try:
            yield
        finally:
            _finish(interval)

    def enqueue(self) -> None:
        self._queue = self._queue or self._keep(Interval("queue", time.perf_counter()))

    def dequeue(self) -> None:
        _finish(self._queue)
        self._queue = None

    def hold(self, reason: str) -> None:
        attributes: Attributes = {"layerline.reason": reason}
        if not (self._hold and self._hold.attributes == attributes):
            self.resume()
            self._hold = self._keep(Interval("hold", time.perf_counter(), attributes=attributes))

    def resume(self) -> None:
        _finish(self._hold)
        self._hold = None

    def add_step(self, epoch: int, phase: Phase, tokens: int, sent: float, seconds: Sequence[float]) -> None:
        """One that has just come back, with each stage's time."""
        if not (work := self._work.get((epoch, phase))):
            arrivals = list(accumulate(seconds, initial=sent))
            work = StepsInterval(phase, sent, epoch=epoch, stages=self.stages(), arrivals=arrivals)
            self._keep(self._work.setdefault((epoch, phase), work))
        work.steps += 1
        work.tokens += tokens
        for stage, busy in enumerate(seconds):
            work.busy[stage] += busy
        _finish(work)

    def _keep(self, interval: Interval) -> Interval:
        if len(self.intervals) < MAX_INTERVALS:
            self.intervals.append(interval)
        else:
            self.num_dropped_intervals += 1
        return interval


# The API sets this for each request while tracing is on, so a trace need not cross the `EngineClient`.
CURRENT_TRACE = ContextVar[RequestTrace | None]("CURRENT_TRACE", default=None)


def _finish(interval: Interval | None) -> None:
    if interval:
        interval.end = time.perf_counter()
