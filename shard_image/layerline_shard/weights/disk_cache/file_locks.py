"""File locks between threads, processes and pods. The kernel releases one however its holder dies."""

import fcntl
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

POLL_SECONDS = 0.02
STALL_SECONDS = 10.0


class OpenFile:
    """Owns a file's descriptor, which stays open for as long as any thread has this object."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


@contextmanager
def opened(path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> Iterator[int]:
    file = os.open(path, flags | os.O_NOFOLLOW, 0o666)
    try:
        yield file
    finally:
        os.close(file)


def try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_named(file: int, path: Path) -> bool:
    """Tells whether `path` still names the open `file`, which may have been unlinked or replaced."""
    try:
        return os.path.samestat(os.fstat(file), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def locked(path: Path, check: Callable[[], None]) -> Iterator[int]:
    """Opens and locks `path`, waiting for as long as the current holder keeps writing or touching the file.

    If the holder stalls, the file is unlinked and a new one is locked, so the holder is left writing to a
    nameless file. `check` may raise to end the wait.
    """
    while True:
        with opened(path) as file:
            seen, since = None, 0.0
            while not try_lock(file) and is_named(file, path):
                check()
                info = os.fstat(file)
                if seen != (seen := (info.st_size, info.st_mtime_ns)):
                    since = time.monotonic()
                if time.monotonic() - since > STALL_SECONDS:
                    path.unlink(missing_ok=True)
                time.sleep(POLL_SECONDS)
            if is_named(file, path):
                yield file
                return
