"""Moves bytes over the sockets between ranks, with or without TLS. The sockets must be non-blocking."""

import select
import socket
import ssl
from collections.abc import Iterable

Transfer = tuple[socket.socket, bool, memoryview]  # the socket, whether to send on it, and the bytes


def transfer_some(sock: socket.socket, sending: bool, data: memoryview) -> int:
    """Sends or receives what it can without blocking, and returns the number of bytes.

    Every failure is raised as `ConnectionError`.
    """
    try:
        moved = sock.send(data) if sending else sock.recv_into(data)
    except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
        return 0
    except OSError as error:  # a timeout, a lost route or a forged record is not a `ConnectionError`
        raise ConnectionError(str(error)) from None
    if not moved:
        raise ConnectionError("another rank has gone")
    return moved


def transfer_all(transfers: Iterable[Transfer]) -> None:
    """Completes all the transfers concurrently.

    Run in turn, two ranks that each send more than their sockets can buffer would wait for each other for
    ever.
    """
    left = list(transfers)
    while left := [transfer for transfer in left if transfer[2]]:
        moved = [transfer_some(*transfer) for transfer in left]
        if not any(moved):
            _sleep_until_ready(left)
        left = [
            (sock, sending, data[count:]) for (sock, sending, data), count in zip(left, moved, strict=True)
        ]


def _sleep_until_ready(transfers: Iterable[Transfer]) -> None:
    events: dict[socket.socket, int] = {}
    for sock, sending, _ in transfers:
        events[sock] = events.get(sock, 0) | (select.POLLOUT if sending else select.POLLIN)
    awaited = select.poll()
    for sock, mask in events.items():
        awaited.register(sock, mask)
    awaited.poll()
