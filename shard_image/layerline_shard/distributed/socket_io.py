"""Moves bytes over the sockets between ranks, plain or under TLS. None of the sockets may block."""

import select
import socket
import ssl
from collections.abc import Iterable

Transfer = tuple[socket.socket, bool, memoryview]  # the line, whether to send on it, and the bytes


def transfer_some(sock: socket.socket, sending: bool, data: memoryview) -> int:
    """Sends or receives what it can at once, and returns how many bytes that was."""
    try:
        moved = sock.send(data) if sending else sock.recv_into(data)
    except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
        return 0
    except OSError as error:  # a timeout, a lost route and a forged record are no `ConnectionError`
        raise ConnectionError(str(error)) from None
    if not moved:
        raise ConnectionError("another rank has gone")
    return moved


def transfer_all(transfers: Iterable[Transfer]) -> None:
    """Runs all at once, or two ranks that send more than their sockets hold would wait for each other."""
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
