"""The sockets by which the workers of one pod reach each other, and which nothing else can reach.

The pod's first process makes them and the others inherit them, so they have no name or address.
"""

import secrets
import socket
from collections.abc import Sequence

from layerline.record import Record


class PodMailboxes(Record):
    """One worker's view of the pod's mailboxes, as file descriptors."""

    pod: str  # It is random, and tells this pod's workers from those of any other.
    devices: tuple[str, ...]  # each worker's
    outboxes: tuple[int, ...]  # for writing to each worker
    worker: int
    inbox: int

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.inbox, *self.outboxes


def open_mailboxes(devices: Sequence[str]) -> list[PodMailboxes]:
    """Returns the view of each device's worker. The sockets stay open, so that a worker can be restarted."""
    pod, pairs = secrets.token_hex(8), [socket.socketpair(type=socket.SOCK_DGRAM) for _ in devices]
    outboxes = tuple(writing.detach() for _, writing in pairs)
    return [
        PodMailboxes(
            pod=pod, devices=tuple(devices), outboxes=outboxes, worker=worker, inbox=reading.detach()
        )
        for worker, (reading, _) in enumerate(pairs)
    ]
