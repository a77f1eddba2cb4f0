"""Corrects a shard's step times for its container's CPU limit.

The limit throttles a shard only while it is busy, so a shard with few layers would seem fast enough for many
more.
"""

import math
import time

from layerline_shard.device.cgroups import Cgroups, CpuQuota

_REREAD_SECONDS = 1.0  # a pod can be resized in place
_AVERAGED_STEPS = 64


class CpuThrottle:
    """Compares each step's CPU time with the cgroup's quota, to estimate the rate that can be sustained."""

    def __init__(self, cgroups: Cgroups | None = None) -> None:
        self._cgroups = cgroups or Cgroups()
        self._quota: CpuQuota | None = None
        self._read_at = -math.inf
        self._usual_seconds = self._usual_allowed = 0.0

    def stretch(self, seconds: float, cpu_seconds: float) -> float:
        """Returns the factor that turns a step's measured time into its time under full load."""
        if (now := time.monotonic()) - self._read_at >= _REREAD_SECONDS:
            self._quota, self._read_at = self._cgroups.cpu(), now
        if not (self._quota and cpu_seconds):
            return 1.0
        allowed = cpu_seconds / self._quota.cores
        # Compare averages over many steps, because the kernel stalls one step for the CPU time of those
        # before it.
        self._usual_seconds += (seconds - self._usual_seconds) / _AVERAGED_STEPS
        self._usual_allowed += (allowed - self._usual_allowed) / _AVERAGED_STEPS
        return allowed / seconds * max(1.0, self._usual_seconds / self._usual_allowed)
