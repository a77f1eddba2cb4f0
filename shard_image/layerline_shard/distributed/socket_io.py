"""Moves bytes over the sockets between ranks, plain or under TLS. None of the sockets may block."""

import select
import socket
import ssl
from collections.abc import Iterable

Transfer = tuple[socket.socket, bool, memoryview]  # the line, whether to send on it, and the bytes


def move(line: socket.socket, sending: bool, data: memoryview) -> int:
    """Sends or receives what it can at once, and returns how many bytes that was."""
    try:
        moved = line.send(data) if sending else line.recv_into(data)
    except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
        return 0
    except OSError as error:  # a timeout, a lost route and a forged record are no `ConnectionError`
        raise ConnectionError(str(error)) from None
    if not moved:
        raise ConnectionError("another rank has gone")
    return moved


def complete(transfers: Iterable[Transfer]) -> None:
    """Runs all at once, or two ranks that send more than their sockets hold would wait for each other."""
    left = list(transfers)
    while left := [transfer for transfer in left if transfer[2]]:
        moved = [move(*transfer) for transfer in left]
        if not any(moved):
            _sleep_until_ready(left)
        left = [
            (line, sending, data[count:]) for (line, sending, data), count in zip(left, moved, strict=True)
        ]


def _sleep_until_ready(transfers: Iterable[Transfer]) -> None:
    events: dict[socket.socket, int] = {}
    for line, sending, _ in transfers:
        events[line] = events.get(line, 0) | (select.POLLOUT if sending else select.POLLIN)
    awaited = select.poll()
    for line, mask in events.items():
        awaited.register(line, mask)
    awaited.poll()
