"""Who goes first and who gives way: API keys are equals, and so are the requests of one key."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import count

from layerline_coordinator.sequence.sequence import Sequence

Weigh = Callable[[Sequence], int]


class Usage:
    """Sums up how much room the running sequences of each key and of each request take."""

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


class PrefillOrder:
    """Decides in which order prompts get the room for chunks in a step.

    The key that has had the fewest tokens goes first. Its prompts are read one after another, which gets
    each its first token sooner than reading all at once, and a request queues again after each of them.
    """

    def __init__(self) -> None:
        self._turns = count(1)
        self._tokens: dict[str, int] = {}  # of the keys that are ahead of `_level`
        self._level = 0  # where a key starts, so that none saves up credit while it is idle

    def order(self, prompts: list[Sequence]) -> list[Sequence]:
        """Takes them oldest first, and returns each key's together."""
        ordered: list[Sequence] = []
        for _, requests in sorted(
            group_by_client(prompts).items(), key=lambda item: self._tokens.get(item[0], 0)
        ):
            for line in requests.values():
                line[0].prefill_turn = line[0].prefill_turn or next(self._turns)
            ordered += round_robin(sorted(requests.values(), key=lambda line: line[0].prefill_turn))
        return ordered

    def charge(self, lengths: Mapping[Sequence, int]) -> None:
        """Records the chunks of one step, which must be in the order that `order` gave."""
        if first := next(iter(lengths), None):
            self._level = self._tokens.get(first.client, self._level)
            for sequence, length in lengths.items():
                self._tokens[sequence.client] = self._tokens.get(sequence.client, self._level) + length
            self._tokens = {client: tokens for client, tokens in self._tokens.items() if tokens > self._level}


def interleave(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Takes one of each key in turn, and within a key one of each request. Otherwise the order stays."""
    return round_robin(
        [round_robin(list(requests.values())) for requests in group_by_client(sequences).values()]
    )


def preemption_victims(
    running: list[Sequence], weigh: Weigh, newcomer: Sequence | None = None
) -> Iterator[Sequence]:
    """Yields the sequences that may be preempted, those of the key that takes the most room first.

    For a `newcomer` they come only from keys, and then from its own key's requests, that take more room
    than its own will. No key loses its oldest sequence, so each gets to the end of its work.
    """
    shares, clients = Usage(running, weigh), group_by_client(running)
    own_requests = clients.pop(newcomer.client, {}) if newcomer else {}
    if newcomer:
        shares.add(newcomer)
    lines: dict[Hashable, list[Sequence]] = {
        client: round_robin(list(requests.values())) for client, requests in clients.items()
    }
    yield from _from_the_largest(lines, weigh, shares.of_client[newcomer.client] if newcomer else 0)
    if newcomer:
        yield from _from_the_largest(own_requests, weigh, shares.of_request[newcomer.request])


def _from_the_largest(lines: dict[Hashable, list[Sequence]], weigh: Weigh, floor: int) -> Iterator[Sequence]:
    """Takes from the end of the heaviest line, for as long as that weighs more than `floor`."""
    weights = {name: sum(map(weigh, line)) for name, line in lines.items() if len(line) > 1}
    while weights and weights[name := max(weights, key=weights.__getitem__)] > floor:
        yield (sequence := lines[name].pop())
        weights[name] -= weigh(sequence)
        if len(lines[name]) == 1:
            del weights[name]


def group_by_client(sequences: Iterable[Sequence]) -> dict[str, dict[Hashable, list[Sequence]]]:
    clients: dict[str, dict[Hashable, list[Sequence]]] = defaultdict(lambda: defaultdict(list))
    for sequence in sequences:
        clients[sequence.client][sequence.request].append(sequence)
    return clients


def round_robin(lines: list[list[Sequence]]) -> list[Sequence]:
    if len(lines) == 1:
        return lines[0]
    rounds: list[list[Sequence]] = [[] for _ in range(max(map(len, lines), default=0))]
    for line in lines:
        for places, sequence in zip(rounds, line, strict=False):
            places.append(sequence)
    return [sequence for places in rounds for sequence in places]
