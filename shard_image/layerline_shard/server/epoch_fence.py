"""Decides whose requests a shard heeds: those of the latest epoch that it has seen, one at a time."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from layerline.errors import SHARD_BUSY, STALE_ORDER, LayerlineError
from layerline.protocol.shard_requests import FencedRequest

# A coordinator asks for the shard's state at least once a second, so one that is silent this long has gone.
_ABANDONED_SECONDS = 4.0


class EpochFence:
    """The latest epoch, and the coordinator that issued it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # guards the epoch, and which coordinator is attached
        self.coordinator, self.epoch = "", 0
        self._heard_at = -math.inf
        self._request_lock = threading.Lock()  # held for the whole of each fenced request

    @property
    def in_touch(self) -> bool:
        """Whether a coordinator has called lately."""
        return time.monotonic() - self._heard_at < _ABANDONED_SECONDS

    def note_call(self) -> None:
        self._heard_at = time.monotonic()

    def close(self) -> None:
        """Cancels any load or prefetch."""
        self.epoch = -1

    @contextmanager
    def admitting(self, request: FencedRequest, attached: Callable[[], Iterable[str]]) -> Iterator[None]:
        """Adopts the request's epoch, and runs the block once earlier requests have finished.

        Raises `SHARD_BUSY` while another coordinator is among those `attached`, and `STALE_ORDER` if the
        epoch is over or belongs to another coordinator.
        """
        with self.lock:
            if any(coordinator not in ("", request.coordinator) for coordinator in attached()):
                raise LayerlineError(SHARD_BUSY, "this shard is serving another coordinator")
            rival = request.epoch == self.epoch and request.coordinator != self.coordinator
            if request.epoch < self.epoch or rival:
                raise LayerlineError(STALE_ORDER, f"epoch {request.epoch} is over; this is {self.epoch}")
            self.coordinator, self.epoch = request.coordinator, request.epoch
            self.note_call()
        with self._request_lock:
            if request.epoch != self.epoch:
                raise LayerlineError(STALE_ORDER, f"epoch {request.epoch} ended while this request waited")
            yield

    def check_wanted(self, request: FencedRequest, still_wanted: Callable[[], bool]) -> None:
        """Cancels a long request whose epoch is over or whose caller has gone.

        Later requests wait behind it, so it would otherwise delay a recovery.
        """
        if request.epoch != self.epoch or not still_wanted():
            raise LayerlineError(STALE_ORDER, "the request was called off")
