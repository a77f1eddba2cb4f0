"""Bounds a connection's receive buffer, which the kernel would grow and charge to the container."""

import contextlib
import functools
import socket
import sys

RECEIVE_BUFFER_BYTES = 2 << 20  # At least half of it holds data, and the rest the kernel's own records.
_SO_BUF_LOCK, _RECEIVE_BUFFER_LOCK = (
    72,
    2,
)  # Linux has had these since 5.14, and Python has no names for them.
_HALF = RECEIVE_BUFFER_BYTES // 2  # Linux doubles what it is asked for.

Option = tuple[int, int, int]
_WAYS: tuple[list[Option], ...] = (
    [(socket.SOL_SOCKET, socket.SO_RCVBUF, _HALF)],
    # Most hosts cap that option at 208 KiB, too little for a distant server. A low-water mark grows the
    # buffer past the cap, and the lock then keeps it at that size.
    [
        (socket.SOL_SOCKET, socket.SO_RCVLOWAT, _HALF),
        (socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1),
        (socket.SOL_SOCKET, _SO_BUF_LOCK, _RECEIVE_BUFFER_LOCK),
    ],
)


@functools.cache
def bounding_options() -> list[Option]:
    """Returns the options to set before a socket connects, or none if this kernel has no way to bound it."""
    for options in _WAYS if sys.platform == "linux" else ():
        with socket.socket() as trial, contextlib.suppress(OSError):
            for option in options:
                trial.setsockopt(*option)
            if _HALF <= trial.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) <= RECEIVE_BUFFER_BYTES:
                return options
    return []
