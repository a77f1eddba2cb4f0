"""Keeps a link to every shard that a plan names, and notices when one falls silent or restarts."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from layerline.errors import LayerlineError
from layerline.protocol.plan import Assignment, ShardRef, shards_in
from layerline.protocol.shard_requests import Caller
from layerline.protocol.shard_state import ShardState
from layerline_coordinator.pipeline.shard_link import ShardLink

_ABSENT_SECONDS = 0.2


@dataclass
class MonitoredShard:
    name: str
    address: str
    link: ShardLink
    state: ShardState | None = None  # None while it does not answer
    has_answered: bool = False
    questions: int = 0
    settled: int = 0  # the latest question to be answered or given up on
    heartbeat: "asyncio.Task[None]" = field(init=False)


class ShardMonitor:
    """`on_change` is told of a peer that was lost or restarted (True), or that has come (False)."""

    def __init__(
        self,
        caller: Caller,
        connect: Callable[[str], ShardLink],
        on_change: Callable[[MonitoredShard, bool], None],
    ) -> None:
        self.detection_seconds = 5.0
        # Addresses by name, of shards that fell silent with layers and unannounced, oldest first. One stays
        # here, whatever the plans say, until it answers again or a new shard comes in its place.
        self.lost: dict[str, str] = {}
        self._caller = caller
        self._connect = connect
        self._on_change = on_change
        self._peers: dict[tuple[str, str], MonitoredShard] = {}

    def __getitem__(self, shard: ShardRef) -> MonitoredShard:
        return self._peers[shard.name, shard.address]

    def state_of(self, shard: ShardRef) -> ShardState | None:
        peer = self._peers.get((shard.name, shard.address))
        return peer.state if peer else None

    def states_of(self, assignments: Iterable[Assignment]) -> list[ShardState]:
        """Of every shard and rank that answers."""
        return list(filter(None, map(self.state_of, shards_in(assignments))))

    def silent(self, assignments: Iterable[Assignment]) -> list[str]:
        return [shard.name for shard in shards_in(assignments) if not self.state_of(shard)]

    def holders(self, revision: str, layers: range) -> list[str]:
        """Addresses of the shards that had any of those layers when last asked."""
        return [
            address
            for (_, address), peer in self._peers.items()
            for holding in (peer.state.holdings if peer.state else ())
            if holding.revision == revision and any(layer in layers for layer in holding.layers)
        ]

    @property
    def unreachable(self) -> tuple[str, ...]:
        return tuple(address for (_, address), peer in self._peers.items() if peer.settled and not peer.state)

    async def follow(self, assignments: Iterable[Assignment]) -> None:
        wanted = dict.fromkeys((shard.name, shard.address) for shard in shards_in(assignments))
        for name, address in [key for key in wanted if key not in self._peers]:
            peer = self._peers[name, address] = MonitoredShard(name, address, self._connect(address))
            peer.heartbeat = asyncio.create_task(self._beat(peer))
        if not wanted:
            self.lost.clear()
        dropped = [self._peers.pop(key) for key in list(self._peers) if key not in wanted]
        for peer in dropped:
            peer.heartbeat.cancel()
        if dropped:
            await asyncio.shield(asyncio.gather(*(peer.link.close() for peer in dropped)))

    async def refresh(self, assignments: Iterable[Assignment], timeout: float | None = None) -> None:
        """Asks again now. Those known to be silent are left to their heartbeat."""
        named = map(self.__getitem__, shards_in(assignments))
        peers = {id(peer): peer for peer in named if peer.state or not peer.settled}
        await asyncio.gather(*(self._ask(peer, timeout or self._timeout) for peer in peers.values()))

    @property
    def _interval(self) -> float:
        return min(1.0, self.detection_seconds / 5)

    @property
    def _timeout(self) -> float:
        return self.detection_seconds - self._interval

    async def _beat(self, peer: MonitoredShard) -> None:
        # A shard answers from a thread that is not computing, so a long step is no silence.
        while True:
            await self._ask(peer, self._timeout)
            await asyncio.sleep(self._interval if peer.state else _ABSENT_SECONDS)

    async def _ask(self, peer: MonitoredShard, timeout: float) -> None:
        question = peer.questions = peer.questions + 1
        try:
            state = await peer.link.describe(self._caller, timeout)
        except LayerlineError:
            state = None
        if question < peer.settled:
            return  # a later question has had its answer
        before, peer.state, peer.settled = peer.state, state, question
        if (before and before.incarnation) != (state and state.incarnation):
            self._keep_track_of_losses(peer, before)
            self._on_change(peer, before is not None)

    def _keep_track_of_losses(self, peer: MonitoredShard, before: ShardState | None) -> None:
        if peer.state:
            if peer.name in self.lost:
                del self.lost[peer.name]
            elif self.lost and not peer.has_answered:  # A replacement pod has another name.
                del self.lost[next(iter(self.lost))]
            peer.has_answered = True
        elif before and before.holdings and not before.stopping:
            self.lost[peer.name] = peer.address
