"""Runs transfers on several connections at once, since servers limit the rate of each connection."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from layerline.sources.http_client.transport import Unavailable

JobT = TypeVar("JobT")
CONNECTIONS = 16
MIN_REQUEST_BYTES = 4 << 20
_MAX_REQUEST_BYTES = 256 << 20
_POLL_SECONDS = 0.05


class RequestSizer:
    """Chooses the sizes of one transfer's requests, which are large because hubs count them."""

    def __init__(self) -> None:
        self._total = 0

    def next_size(self, unrequested: int) -> int:
        """Returns how much to ask for next, when so many bytes have yet to be asked for."""
        self._total = max(self._total, unrequested)
        # Nothing can be repacked before the first round of requests has ended, so there are at least six.
        # They shrink towards the end, so that all connections stay busy until then.
        size = min(self._total // (6 * CONNECTIONS), 2 * unrequested // (3 * CONNECTIONS))
        return max(MIN_REQUEST_BYTES, min(_MAX_REQUEST_BYTES, size))


class ConnectionPool(Generic[JobT]):
    """Gives each job a thread of its own, up to `connections` at a time. No thread is kept while idle.

    `take` returns the next job, or None if there is none for now, and is never called twice at once.
    `transfer` carries a job out, and yields whenever bytes have arrived. If it raises `Unavailable` while
    other connections still get bytes, the server is taken to limit their number. The pool then makes do with
    one less, and calls `transfer` again, which must go on where it stopped. Any other error stops the pool.
    """

    def __init__(
        self,
        take: Callable[[], JobT | None],
        transfer: Callable[[JobT], Iterator[object]],
        connections: int = CONNECTIONS,
        initializer: Callable[[], None] = lambda: None,
    ) -> None:
        self._take, self._transfer, self._initializer = take, transfer, initializer
        self._limit = connections
        self._taking = threading.Lock()
        self._changed = threading.Condition()
        self._returned = deque[JobT]()
        self._threads = self._wakes = self._arrivals = 0
        self._failure: BaseException | None = None
        self.stopped = False

    def wake(self) -> None:
        """Says that `take` may have a job now."""
        with self._changed:
            self._wakes += 1
            if self._threads < self._limit and not self.stopped:
                self._threads += 1
                threading.Thread(target=self._work, daemon=True).start()

    def wait(self, is_done: Callable[[], object], check: Callable[[], None] = lambda: None) -> None:
        """Waits until a job's end makes `is_done` true. It raises a job's error, or whatever `check` does."""
        while True:
            check()
            with self._changed:
                if is_done():
                    return
                if self._failure:
                    raise self._failure
                self._changed.wait(_POLL_SECONDS)

    def stop(self) -> None:
        """Starts no more jobs, and returns at once. A transfer ends when it next yields."""
        self.stopped = True

    def _work(self) -> None:
        try:
            self._initializer()
            while (job := self._next_job()) is not None:
                self._run(job)
                with self._changed:
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._failure, self.stopped = self._failure or error, True
                self._changed.notify_all()

    def _next_job(self) -> JobT | None:
        """Returns a job for this thread, or None once the thread has been counted out."""
        while True:
            wakes, job = self._wakes, None
            with self._taking:
                if has_looked := not self.stopped and self._threads <= self._limit:
                    job = self._returned.popleft() if self._returned else self._take()
            if job is not None:
                self.wake()
                return job
            with self._changed:
                self._changed.notify_all()  # `take` may have found that there was nothing left to fetch.
                # A thread that was one too many may be the last by now, and must then look for a job.
                if self._threads > self._limit or self.stopped or (has_looked and wakes == self._wakes):
                    self._threads -= 1
                    return None

    def _run(self, job: JobT) -> None:
        seen = self._arrivals
        try:
            for _ in self._transfer(job):
                self._arrivals = seen = self._arrivals + 1
                if self.stopped:
                    return
        except Unavailable:
            if self._arrivals == seen:
                raise
            with self._changed:
                self._limit = max(1, self._limit - 1)
                self._returned.append(job)
                self._wakes += 1
