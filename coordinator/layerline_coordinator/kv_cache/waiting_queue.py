"""The sequences that wait for KV pages."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator

from layerline_coordinator.kv_cache.fair_share import Usage
from layerline_coordinator.sequence.sequence import Sequence

Eligible = Callable[[Sequence], bool]


class WaitingQueue:
    """Keeps a line for each request, and has keys and their requests take turns."""

    def __init__(self) -> None:
        self._clients: OrderedDict[str, OrderedDict[Hashable, deque[Sequence]]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return (s for requests in self._clients.values() for line in requests.values() for s in line)

    def append(self, sequence: Sequence) -> None:
        self._line_for(sequence).append(sequence)
        self._length += 1

    def put_first(self, sequence: Sequence) -> None:
        self._line_for(sequence).appendleft(sequence)
        self._length += 1
        self._move(sequence, to_end=False)

    def take(self, sequence: Sequence) -> None:
        """Removes one that has had its turn, which sends its request and its key to the back."""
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

    def next(self, shares: Usage, eligible: Eligible) -> Sequence | None:
        """Returns one from the key that takes the least room, and from its request that takes the least."""
        for client in sorted(self._clients, key=shares.of_client.__getitem__):
            firsts = []
            for first in self._firsts(client, eligible):
                if first.request not in shares.of_request:
                    return first
                firsts.append(first)
            if firsts:
                return min(firsts, key=lambda first: shares.of_request[first.request])
        return None

    def firsts(self, eligible: Eligible) -> Iterator[Sequence]:
        """Yields the next of each request."""
        return (first for client in self._clients for first in self._firsts(client, eligible))

    def _firsts(self, client: str, eligible: Eligible) -> Iterator[Sequence]:
        for line in self._clients[client].values():
            for sequence in line:
                if eligible(sequence):
                    yield sequence
                    break

    def _line_for(self, sequence: Sequence) -> deque[Sequence]:
        return self._clients.setdefault(sequence.client, OrderedDict()).setdefault(sequence.request, deque())

    def _move(self, sequence: Sequence, *, to_end: bool) -> None:
        self._clients.move_to_end(sequence.client, last=to_end)
        self._clients[sequence.client].move_to_end(sequence.request, last=to_end)
