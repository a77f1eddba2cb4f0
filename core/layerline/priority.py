"""Lowers a thread's CPU priority, so that moving weights does not stall the steps on the same cores."""

import os
import sys

# This gives about a quarter of a contested core, enough for a drain to end within its grace period.
_NICENESS = 5


def lower_thread_priority() -> None:
    """Lowers the priority of this thread for good, and of the threads that it starts.

    It does nothing outside Linux, where a niceness would apply to the whole process.
    """
    if sys.platform == "linux":
        os.nice(_NICENESS)
