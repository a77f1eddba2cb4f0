"""The process's limit on open files, which many systems set to 1,024 and every connection counts against."""

import contextlib
import resource

_MAX_DESCRIPTORS = 1 << 20


def raise_open_file_limit() -> int:
    """Raises the soft limit as far as it may go, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):  # A sandbox may forbid it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    return soft
