"""A CPU limit holds a shard back only while it is busy. With few layers it would seem able to take many."""

import math
import time

from layerline_shard.device.cgroups import Cgroups, CpuQuota

_REREAD_SECONDS = 1.0  # a pod can be resized in place
_AVERAGED_STEPS = 64


class CpuThrottle:
    def __init__(self, cgroups: Cgroups | None = None) -> None:
        self._cgroups = cgroups or Cgroups()
        self._quota: CpuQuota | None = None
        self._read_at = -math.inf
        self._usual_seconds = self._usual_allowed = 0.0

    def stretch(self, seconds: float, cpu_seconds: float) -> float:
        """What to multiply a step's times by, for the pace that the shard could keep up."""
        if (now := time.monotonic()) - self._read_at >= _REREAD_SECONDS:
            self._quota, self._read_at = self._cgroups.cpu(), now
        if not (self._quota and cpu_seconds):
            return 1.0
        allowed = cpu_seconds / self._quota.cores
        # Compared over many steps, since a stall falls on one and pays for those before it.
        self._usual_seconds += (seconds - self._usual_seconds) / _AVERAGED_STEPS
        self._usual_allowed += (allowed - self._usual_allowed) / _AVERAGED_STEPS
        return allowed / seconds * max(1.0, self._usual_seconds / self._usual_allowed)
