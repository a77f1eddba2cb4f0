"""Moving weights must not stall the steps that run on the same cores."""

import os
import sys

# About a quarter of a contested core: enough that a drain still ends within its grace period.
_NICENESS = 5


def lower_thread_priority() -> None:
    """For good, and for the threads that it starts. Only Linux keeps a niceness for each thread."""
    if sys.platform == "linux":
        os.nice(_NICENESS)
