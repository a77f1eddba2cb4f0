"""Counts a coordinator's requests, and says which of them go to other replicas."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from layerline.protocol.coordinator_state import Routing

_ADMITTING_SECONDS = 300.0


class Traffic:
    """One coordinator's count of requests, and the routing that the operator has given it."""

    def __init__(self) -> None:
        self.routing = Routing()
        self.requests = 0
        self.num_completions = 0  # Admission reserves these, up to the limit `concurrent_requests`.
        self.stopping_since: float | None = None  # It is set when the process is told to stop.
        self._busy_at = time.monotonic()
        self._credit: Counter[str] = Counter()
        self._next_fallback = 0

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self.requests else time.monotonic() - self._busy_at

    @property
    def draining(self) -> bool:
        """Whether something waits for the requests to end."""
        return self.stopping_since is not None or not self.routing.open

    @property
    def overstayed(self) -> bool:
        """Whether new requests have kept a stopping process for so long that it should take no more."""
        since = self.stopping_since
        return since is not None and time.monotonic() - since > _ADMITTING_SECONDS

    @contextmanager
    def request(self) -> Iterator[None]:
        """Counts a request as in progress while the context is open."""
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1
            self._busy_at = time.monotonic()

    def route(self, routing: Routing) -> None:
        self.routing = routing
        self._credit = Counter({share.address: self._credit[share.address] for share in routing.shares})

    def destinations(self, *, would_hold: bool) -> list[str]:
        """Returns the replicas to try in turn before the next request is served here.

        Each call counts as one request towards the replicas' shares.
        """
        # Shares go by credit and not by chance, so that each is exact over any hundred requests.
        self._credit.update({share.address: share.percent for share in self.routing.shares})
        due = [address for address, credit in self._credit.most_common(1) if credit >= 100]
        self._credit.subtract(dict.fromkeys(due, 100))
        fallbacks = self.routing.fallbacks if would_hold or not self.routing.open else ()
        self._next_fallback = (self._next_fallback + 1) % max(1, len(fallbacks))
        return list(
            dict.fromkeys([*due, *fallbacks[self._next_fallback :], *fallbacks[: self._next_fallback]])
        )
