"""Limits how long requests are held while there is no pipeline."""

import asyncio
from collections.abc import Callable


class HoldTimer:
    """Calls `on_expiry` once an outage has lasted for the hold time, and stays `expired` until stopped."""

    def __init__(self, on_expiry: Callable[[], None]) -> None:
        self.expired = False
        self._on_expiry = on_expiry
        self._timer: asyncio.TimerHandle | None = None

    def start(self, seconds: float) -> None:
        """Starts counting, unless it is counting or has expired. So one outage has one deadline."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self.expired = None, False

    def _expire(self) -> None:
        self.expired = True
        self._on_expiry()
