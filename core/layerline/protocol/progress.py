"""How far a download or a load is, how fast it goes, and how long it will yet take."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from layerline.quantity import format_bytes
from layerline.record import Record

_RATE_SECONDS = 20.0
_SAMPLE_SECONDS = 0.5


class Progress(Record):
    """How many bytes of a load have been done. The last two fields are unset unless it is under way."""

    done: int = 0
    total: int = 0
    bytes_per_second: int | None = None
    seconds_left: int | None = None

    @property
    def percent(self) -> int:
        return 100 * self.done // self.total if self.total else 0

    @classmethod
    def together(cls, parts: Iterable["Progress"]) -> "Progress":
        """Adds up loads that run side by side. They end with the slowest, if it is known when that does."""
        parts = list(parts)
        rates = [part.bytes_per_second for part in parts if part.bytes_per_second is not None]
        left = [part.seconds_left for part in parts if part.done < part.total]
        return cls(
            done=sum(part.done for part in parts),
            total=sum(part.total for part in parts),
            bytes_per_second=sum(rates) if rates else None,
            seconds_left=None if None in left else max(filter(None, left), default=None),
        )

    def describe(self) -> str:
        """Returns a text such as `37% (148.0 GiB of 400.0 GiB, 210.3 MiB/s, 20 min left)`."""
        facts = [f"{format_bytes(self.done)} of {format_bytes(self.total)}", self.pace()]
        return f"{self.percent}% ({', '.join(filter(None, facts))})"

    def pace(self) -> str:
        """Returns the rate and the time left, as far as they are known."""
        rate = "" if self.bytes_per_second is None else f"{format_bytes(self.bytes_per_second)}/s"
        return rate + (f", {_format_seconds(self.seconds_left)} left" if self.seconds_left else "")


class RateMeter:
    """Gives a job's progress with the rate of its last 20 seconds. One thread may use it at a time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._samples = deque[tuple[float, int]]()
        self._activity = ""

    def measure(self, done: int, total: int, activity: str = "") -> Progress:
        """Notes that `done` bytes are done now. Fewer than before, or another `activity`, start a new job."""
        now, samples = self._clock(), self._samples
        if activity != self._activity or (samples and done < samples[-1][1]):
            samples.clear()
            self._activity = activity
        if not samples or now - samples[-1][0] >= _SAMPLE_SECONDS:
            samples.append((now, done))
        while len(samples) > 1 and now - samples[1][0] >= _RATE_SECONDS:
            samples.popleft()
        then, done_then = samples[0]
        if now - then < _SAMPLE_SECONDS or done == total:
            return Progress(done=done, total=total)
        rate = (done - done_then) / (now - then)
        left = math.ceil((total - done) / rate) if rate and done < total else None
        return Progress(done=done, total=total, bytes_per_second=round(rate), seconds_left=left)


def _format_seconds(seconds: int) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{seconds} s" if seconds < 100 else f"{hours} h {minutes} min" if hours else f"{minutes} min"
