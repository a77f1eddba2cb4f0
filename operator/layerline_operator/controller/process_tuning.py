"""Tunes the process for one busy event loop with a few threads beside it."""

import ctypes
import platform
import sys

# After every system call, the event loop waits this long for a planning thread to yield the interpreter.
_SWITCH_SECONDS = 0.0001
_M_ARENA_MAX = -8


def tune_process() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each of gRPC's threads has a heap of its own, whose free space no other can use.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
