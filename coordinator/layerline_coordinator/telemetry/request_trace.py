"""Records what became of one sampled request, as plain data whose size does not grow with its tokens."""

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
MAX_INTERVALS = 32  # Without a limit, a pipeline that keeps breaking would make a trace of any size.


@dataclass
class Interval:
    """A stretch of a request's life, which becomes a span. Its times are `time.perf_counter`'s."""

    name: str
    start: float
    end: float | None = None  # None means that it lasted to the request's end.
    attributes: Attributes = field(default_factory=dict)


@dataclass(kw_only=True)
class StepsInterval(Interval):
    """All of a request's steps in one phase and one epoch."""

    epoch: int
    stages: Sequence[Assignment]
    arrivals: list[float]  # These are the earliest times at which the first step can have reached each stage.
    # These are seconds, by stage.
    busy: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    steps: int = 0
    tokens: int = 0


class RequestTrace:
    """Collects the intervals and attributes of one request. All its sequences share it."""

    def __init__(self, headers: dict[str, str]) -> None:
        self.headers = headers  # Another coordinator joins the trace with these.
        self.attributes: Attributes = {}
        self.error = ""  # This is a reason and never a message, which may quote the request.
        self.intervals: list[Interval] = []
        self.num_dropped_intervals = 0
        # It returns the stages of the pipeline that serves the request now.
        self.stages: Callable[[], Sequence[Assignment]] = tuple
        self._queue: Interval | None = None
        self._hold: Interval | None = None
        self._steps: dict[tuple[int, Phase], StepsInterval] = {}

    @contextmanager
    def during(self, name: str) -> Iterator[None]:
        interval = self._keep(Interval(name, time.perf_counter()))
        try:
            yield
        finally:
            _finish(interval)

    def enqueue(self) -> None:
        """Starts a wait for admission, unless one is open."""
        self._queue = self._queue or self._keep(Interval("queue", time.perf_counter()))

    def dequeue(self) -> None:
        _finish(self._queue)
        self._queue = None

    def hold(self, reason: str) -> None:
        """Starts a hold with this reason, and ends any that had another."""
        attributes: Attributes = {"layerline.reason": reason}
        if not (self._hold and self._hold.attributes == attributes):
            self.resume()
            self._hold = self._keep(Interval("hold", time.perf_counter(), attributes=attributes))

    def resume(self) -> None:
        _finish(self._hold)
        self._hold = None

    def add_step(self, epoch: int, phase: Phase, tokens: int, sent: float, seconds: Sequence[float]) -> None:
        """Adds a step that has just come back, with the seconds that each stage took."""
        if not (interval := self._steps.get((epoch, phase))):
            arrivals = list(accumulate(seconds, initial=sent))
            interval = StepsInterval(phase, sent, epoch=epoch, stages=self.stages(), arrivals=arrivals)
            self._keep(self._steps.setdefault((epoch, phase), interval))
        interval.steps += 1
        interval.tokens += tokens
        for stage, busy in enumerate(seconds):
            interval.busy[stage] += busy
        _finish(interval)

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
