"""Measures each client's share of the KV pool, and orders sequences so that clients take turns.

A client is an API key. Clients are treated as equals, and so are the requests of one client.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from layerline_coordinator.sequence.sequence import Sequence

Weigh = Callable[[Sequence], int]  # Returns the room that a sequence takes, in pages.


class Usage:
    """Sums up how much room the running sequences of each client and of each request take."""

    def __init__(self, running: Iterable[Sequence], weigh: Weigh) -> None:
        self.of_client: Counter[str] = Counter()
        self.of_request: Counter[Hashable] = Counter()
        self._weigh = weigh
        for sequence in running:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        weight = self._weigh(sequence)
        self.of_client[sequence.client] += weight
        self.of_request[sequence.request] += weight


def interleave(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Takes a sequence of each client in turn, and within a client one of each request.

    Otherwise the sequences keep their order.
    """
    return round_robin(
        [round_robin(list(requests.values())) for requests in group_by_client(sequences).values()]
    )


def group_by_client(sequences: Iterable[Sequence]) -> dict[str, dict[Hashable, list[Sequence]]]:
    """Groups sequences by client and then by request, and keeps their order."""
    clients: dict[str, dict[Hashable, list[Sequence]]] = defaultdict(lambda: defaultdict(list))
    for sequence in sequences:
        clients[sequence.client][sequence.request].append(sequence)
    return clients


def round_robin(groups: list[list[Sequence]]) -> list[Sequence]:
    """Returns the first sequence of each group, then the second of each, and so on."""
    if len(groups) == 1:
        return groups[0]
    rounds: list[list[Sequence]] = [[] for _ in range(max(map(len, groups), default=0))]
    for group in groups:
        for members, sequence in zip(rounds, group, strict=False):
            members.append(sequence)
    return [sequence for members in rounds for sequence in members]
