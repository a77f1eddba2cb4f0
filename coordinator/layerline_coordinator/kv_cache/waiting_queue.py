"""Queues the sequences that wait for KV pages, and decides which is admitted next."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator

from layerline_coordinator.kv_cache.fair_share import Usage
from layerline_coordinator.sequence.sequence import Sequence

Eligible = Callable[[Sequence], bool]


class WaitingQueue:
    """Keeps a queue for each request, and makes clients and their requests take turns."""

    def __init__(self) -> None:
        self._clients: OrderedDict[str, OrderedDict[Hashable, deque[Sequence]]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return (s for requests in self._clients.values() for queue in requests.values() for s in queue)

    def append(self, sequence: Sequence) -> None:
        self._queue_for(sequence).append(sequence)
        self._length += 1

    def put_first(self, sequence: Sequence) -> None:
        """Puts a preempted sequence at the head of its request, and that request and its client first."""
        self._queue_for(sequence).appendleft(sequence)
        self._length += 1
        self._move(sequence, to_end=False)

    def take(self, sequence: Sequence) -> None:
        """Removes a sequence that has had its turn, and sends its request and its client to the back."""
        self._move(sequence, to_end=True)
        self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        requests = self._clients[sequence.client]
        requests[sequence.request].remove(sequence)
        self._length -= 1
        if not requests[sequence.request]:
            del requests[sequence.request]
        if not requests:
            del self._clients[sequence.client]

    def next(self, usage: Usage, eligible: Eligible) -> Sequence | None:
        """Returns the sequence to admit next, without removing it.

        It comes from the client that takes the least room, and from that client's request that takes the
        least.
        """
        for client in sorted(self._clients, key=usage.of_client.__getitem__):
            firsts = []
            for first in self._firsts(client, eligible):
                if first.request not in usage.of_request:
                    return first
                firsts.append(first)
            if firsts:
                return min(firsts, key=lambda first: usage.of_request[first.request])
        return None

    def firsts(self, eligible: Eligible) -> Iterator[Sequence]:
        """Yields the first eligible sequence of each request."""
        return (first for client in self._clients for first in self._firsts(client, eligible))

    def _firsts(self, client: str, eligible: Eligible) -> Iterator[Sequence]:
        for queue in self._clients[client].values():
            for sequence in queue:
                if eligible(sequence):
                    yield sequence
                    break

    def _queue_for(self, sequence: Sequence) -> deque[Sequence]:
        return self._clients.setdefault(sequence.client, OrderedDict()).setdefault(sequence.request, deque())

    def _move(self, sequence: Sequence, *, to_end: bool) -> None:
        self._clients.move_to_end(sequence.client, last=to_end)
        self._clients[sequence.client].move_to_end(sequence.request, last=to_end)
