"""A socket from each rank of a tensor-parallel group to every other. Rank 0 broadcasts each step."""

import contextlib
import socket
import ssl
import struct
import sys
import threading
from collections.abc import Callable, Sequence

from layerline_shard.distributed.socket_io import transfer_all

_LENGTH = struct.Struct("<I")
_DONE = b"\1"


class SocketMesh:
    """One rank's sockets to the other ranks. One thread at a time may use them, and any may cut them.

    A transfer raises `ConnectionError` once the mesh is cut or a rank has gone.
    """

    def __init__(
        self, rank: int, others: list[socket.socket], timeout_seconds: float, *, needs_gloo: bool
    ) -> None:
        """A connection breaks once its peer has acknowledged nothing for `timeout_seconds`."""
        self.rank = rank
        self.sockets = others  # in the order of their ranks
        self.needs_gloo = needs_gloo  # a rank of the previous release can sum torch's tensors only by gloo
        self.encrypted = isinstance(others[0], ssl.SSLSocket)
        self.is_cut = False
        self._on_cut: list[Callable[[], None]] = []
        for sock in others:
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if sys.platform == "linux":
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * timeout_seconds))

    def __del__(self) -> None:
        # The sockets close only now, because a step may still be using their descriptors when the mesh is
        # cut.
        for sock in self.sockets:
            sock.close()

    def cut(self) -> None:
        """Shuts the sockets down, which wakes whoever waits on the mesh, here and on the other ranks."""
        self.is_cut = True
        for sock in self.sockets:
            with contextlib.suppress(OSError):
                # A TLS socket's own `shutdown` drops the encryption first, and a step may be sending.
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
        actions, self._on_cut = self._on_cut, []
        for action in actions:
            threading.Thread(target=action, daemon=True).start()

    def on_cut(self, action: Callable[[], None]) -> None:
        """Has `action` run in a new thread when the mesh is cut."""
        self._on_cut.append(action)

    def broadcast(self, message: bytes) -> None:
        framed = memoryview(_LENGTH.pack(len(message)) + message)
        transfer_all((sock, True, framed) for sock in self.sockets)

    def receive_broadcast(self) -> bytes:
        """Waits for rank 0's next broadcast, and returns it."""
        (length,) = _LENGTH.unpack(_receive(self.sockets[0], _LENGTH.size))
        return _receive(self.sockets[0], length)

    def report_done(self) -> None:
        """Tells rank 0 that this rank has finished the step."""
        transfer_all([(self.sockets[0], True, memoryview(_DONE))])

    def await_done(self) -> None:
        """Waits, on rank 0, until every other rank has finished the step."""
        for sock in self.sockets:
            _receive(sock, len(_DONE))

    def all_gather(self, parts: Sequence[memoryview]) -> None:
        """Sends this rank's part to every other rank, and fills each other part from its rank."""
        theirs = [*parts[: self.rank], *parts[self.rank + 1 :]]
        sent = [(sock, True, parts[self.rank]) for sock in self.sockets]
        transfer_all(sent + [(sock, False, part) for sock, part in zip(self.sockets, theirs, strict=True)])


def _receive(sock: socket.socket, count: int) -> bytes:
    data = bytearray(count)
    transfer_all([(sock, False, memoryview(data))])
    return bytes(data)
