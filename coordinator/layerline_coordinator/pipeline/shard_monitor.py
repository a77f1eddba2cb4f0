"""Sends heartbeats to every shard that a plan names, and notices when one falls silent or restarts."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from layerline.errors import LayerlineError
from layerline.protocol.plan import Assignment, ShardRef, shards_in
from layerline.protocol.shard_requests import Caller
from layerline.protocol.shard_state import ShardState
from layerline_coordinator.pipeline.shard_link import ShardLink

_ABSENT_SECONDS = 0.2  # A silent shard is polled this often, so that its return is noticed soon.


@dataclass
class MonitoredShard:
    """Holds the link to one shard, and what its heartbeats have found."""

    name: str
    address: str
    link: ShardLink
    state: ShardState | None = None  # It is None while the shard does not answer.
    has_answered: bool = False
    num_polls: int = 0
    last_finished_poll: int = 0  # It numbers the latest poll to be answered or given up on.
    heartbeat: "asyncio.Task[None]" = field(init=False)


class ShardMonitor:
    """Keeps a link to each shard that it follows, and polls the shard's state.

    `on_change` is called with True for a shard that was lost or has restarted, and with False for one that
    has come.
    """

    def __init__(
        self,
        caller: Caller,
        connect: Callable[[str], ShardLink],
        on_change: Callable[[MonitoredShard, bool], None],
    ) -> None:
        self.detection_seconds = 5.0
        # This maps names to addresses, oldest first, for the shards that fell silent unannounced while they
        # had layers. A shard stays here, whatever the plans say, until it answers again or a new one comes in
        # its place.
        self.lost: dict[str, str] = {}
        self._caller = caller
        self._connect = connect
        self._on_change = on_change
        self._shards: dict[tuple[str, str], MonitoredShard] = {}

    def __getitem__(self, shard: ShardRef) -> MonitoredShard:
        return self._shards[shard.name, shard.address]

    def state_of(self, shard: ShardRef) -> ShardState | None:
        """Returns the shard's latest state, or None if it is silent or not followed."""
        watched = self._shards.get((shard.name, shard.address))
        return watched.state if watched else None

    def states_of(self, assignments: Iterable[Assignment]) -> list[ShardState]:
        """Returns the state of every rank that answers."""
        return list(filter(None, map(self.state_of, shards_in(assignments))))

    def silent(self, assignments: Iterable[Assignment]) -> list[str]:
        """Returns the name of every rank that does not answer."""
        return [shard.name for shard in shards_in(assignments) if not self.state_of(shard)]

    def holders(self, revision: str, layers: range) -> list[str]:
        """Returns the addresses of the shards that had any of those layers when last polled."""
        return [
            address
            for (_, address), watched in self._shards.items()
            for holding in (watched.state.holdings if watched.state else ())
            if holding.revision == revision and any(layer in layers for layer in holding.layers)
        ]

    @property
    def unreachable(self) -> tuple[str, ...]:
        """The addresses of the shards whose latest poll failed."""
        return tuple(
            address
            for (_, address), watched in self._shards.items()
            if watched.last_finished_poll and not watched.state
        )

    async def follow(self, assignments: Iterable[Assignment]) -> None:
        """Monitors exactly these shards from now on, and closes the links to all others."""
        wanted = dict.fromkeys((shard.name, shard.address) for shard in shards_in(assignments))
        for name, address in [key for key in wanted if key not in self._shards]:
            watched = self._shards[name, address] = MonitoredShard(name, address, self._connect(address))
            watched.heartbeat = asyncio.create_task(self._heartbeat(watched))
        if not wanted:
            self.lost.clear()
        dropped = [self._shards.pop(key) for key in list(self._shards) if key not in wanted]
        for watched in dropped:
            watched.heartbeat.cancel()
        if dropped:
            await asyncio.shield(asyncio.gather(*(watched.link.close() for watched in dropped)))

    async def refresh(self, assignments: Iterable[Assignment], timeout: float | None = None) -> None:
        """Polls these shards now. Those that are known to be silent are left to their heartbeat."""
        named = map(self.__getitem__, shards_in(assignments))
        monitored = {
            id(watched): watched for watched in named if watched.state or not watched.last_finished_poll
        }
        await asyncio.gather(
            *(self._poll(watched, timeout or self._timeout) for watched in monitored.values())
        )

    @property
    def _interval(self) -> float:
        return min(1.0, self.detection_seconds / 5)

    @property
    def _timeout(self) -> float:
        return self.detection_seconds - self._interval

    async def _heartbeat(self, watched: MonitoredShard) -> None:
        # A shard answers from a thread that is not computing, so a long step is no silence.
        while True:
            await self._poll(watched, self._timeout)
            await asyncio.sleep(self._interval if watched.state else _ABSENT_SECONDS)

    async def _poll(self, watched: MonitoredShard, timeout: float) -> None:
        poll = watched.num_polls = watched.num_polls + 1
        try:
            state = await watched.link.describe(self._caller, timeout)
        except LayerlineError:
            state = None
        if poll < watched.last_finished_poll:
            return  # A later poll has finished already, so this result is out of date.
        before, watched.state, watched.last_finished_poll = watched.state, state, poll
        if (before and before.incarnation) != (state and state.incarnation):
            self._keep_track_of_losses(watched, before)
            self._on_change(watched, before is not None)

    def _keep_track_of_losses(self, watched: MonitoredShard, before: ShardState | None) -> None:
        if watched.state:
            if watched.name in self.lost:
                del self.lost[watched.name]
            elif self.lost and not watched.has_answered:  # A replacement pod has another name.
                del self.lost[next(iter(self.lost))]
            watched.has_answered = True
        elif before and before.holdings and not before.stopping:
            self.lost[watched.name] = watched.address
