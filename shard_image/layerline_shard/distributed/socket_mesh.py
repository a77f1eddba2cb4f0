"""A socket from each rank of a team to every other. Rank 0 leads: it hands each step to the others."""

import contextlib
import socket
import ssl
import struct
import sys
import threading
from collections.abc import Callable, Sequence

from layerline_shard.distributed.socket_io import complete

_LENGTH = struct.Struct("<I")
_DONE = b"\1"


class Mesh:
    """One rank's lines to the others. One thread at a time may use them, and any may cut them."""

    def __init__(self, rank: int, others: list[socket.socket], patience: float, *, needs_gloo: bool) -> None:
        """A line breaks once the other machine has not acknowledged anything for `patience` seconds."""
        self.rank = rank
        self.others = others  # in the order of their ranks
        self.needs_gloo = needs_gloo  # a rank of the release before sums torch's tensors in no other way
        self.encrypted = isinstance(others[0], ssl.SSLSocket)
        self.is_cut = False
        self._on_cut: list[Callable[[], None]] = []
        for line in others:
            line.setblocking(False)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if sys.platform == "linux":
                line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
                line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * patience))

    def __del__(self) -> None:
        # Only now, since a step may be using the descriptors when the mesh is cut.
        for line in self.others:
            line.close()

    def cut(self) -> None:
        """From any thread. It wakes whoever waits on the mesh, here and on the other ranks."""
        self.is_cut = True
        for line in self.others:
            with contextlib.suppress(OSError):
                # A TLS socket's own method first drops the encryption, and a step may be sending.
                socket.socket.shutdown(line, socket.SHUT_RDWR)
        actions, self._on_cut = self._on_cut, []
        for action in actions:
            threading.Thread(target=action, daemon=True).start()

    def on_cut(self, action: Callable[[], None]) -> None:
        self._on_cut.append(action)

    def announce(self, message: bytes) -> None:
        framed = memoryview(_LENGTH.pack(len(message)) + message)
        complete((line, True, framed) for line in self.others)

    def hear(self) -> bytes:
        """What the leader announces next."""
        (length,) = _LENGTH.unpack(_receive(self.others[0], _LENGTH.size))
        return _receive(self.others[0], length)

    def report_done(self) -> None:
        complete([(self.others[0], True, memoryview(_DONE))])

    def await_done(self) -> None:
        for line in self.others:
            _receive(line, len(_DONE))

    def gather(self, parts: Sequence[memoryview]) -> None:
        """Sends this rank's part to all, and fills each other part with that rank's."""
        theirs = [*parts[: self.rank], *parts[self.rank + 1 :]]
        sent = [(line, True, parts[self.rank]) for line in self.others]
        complete(sent + [(line, False, part) for line, part in zip(self.others, theirs, strict=True)])


def _receive(line: socket.socket, count: int) -> bytes:
    data = bytearray(count)
    complete([(line, False, memoryview(data))])
    return bytes(data)
