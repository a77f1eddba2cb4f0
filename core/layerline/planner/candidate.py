"""Defines the planner's inputs: the shards that may be given layers, and the user's limits."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.links import Link
from layerline.protocol.plan import LayerRange, display_name
from layerline.protocol.shard_state import BackendName
from layerline.record import Record

Objective = Literal["throughput", "latency"]
# This is the capacity of a device that has not been probed yet, and so might hold anything.
UNKNOWN_CAPACITY = 1 << 50
DEFAULT_SEQUENCES = 8
_TYPICAL_SEQUENCE_TOKENS = 4096


@dataclass(frozen=True)
class Host:
    """One GPU's share of its host, for the routed experts that do not fit on the card."""

    capacity: int  # in bytes, beyond what the GPU's process takes for itself
    cores: float
    threads: int
    bytes_per_second: float
    macs_per_second: float
    streamed_bytes_per_second: float
    pool: Hashable  # equal to the `memory_pool` of CPU shards in the same memory
    pool_room: int  # what those shards and all its GPUs' experts may take together, beside their processes
    core_pool: Hashable = None


@dataclass(frozen=True)
class Candidate:
    """A shard, or a tensor-parallel group of shards, that may be given layers."""

    name: str  # for a group, that of its rank 0
    capacity: int  # the most bytes that it may take, `process` included
    process: int
    bytes_per_second: float
    macs_per_second: float
    backend: BackendName = "native"
    threads: int = 1
    pin: LayerRange | None = None  # shards with equal pins divide that range between them
    holds: frozenset[int] = frozenset()  # the layers that it has already, which need not move
    holds_on_host: frozenset[int] = frozenset()  # those of them whose experts are in host memory
    host: Host | None = None  # None unless it is a GPU that can keep experts there
    large_steps: bool = False  # whether it is a GPU that may be given more than the default rows and tokens
    integrated: bool = False  # whether it is a GPU whose memory is its host's
    core_pool: Hashable = None  # equal for shards that run on the same cores
    memory_pool: Hashable = None  # equal for shards whose capacities are shares of the same memory
    disk: int = UNKNOWN_CAPACITY  # the most bytes of n-gram tables that it may keep
    disk_held: int = 0  # the part of those that it keeps now
    disk_pool: Hashable = None  # equal for shards that write to the same disk
    links: Mapping[str, Link] = field(default_factory=dict, compare=False)  # by their other end, where known
    # Tensor-parallel groups are formed by the next three fields.
    device: str = "cpu"  # the kind of device, without its number
    likeness: str = ""  # equal for shards of about the same make and size
    machine: str = ""
    group_link: Link = field(default_factory=Link, compare=False)  # the slowest between a group's ranks
    followers: tuple[str, ...] = ()  # the names of a group's other ranks, in order

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all ranks, by which a candidate is matched with a stage of a plan."""
        return self.name, *self.followers

    @property
    def display_name(self) -> str:
        return display_name(self.names)

    def slowed(self, factor: float) -> Self:
        """Returns the shard as if it, and any host of its experts, took `factor` times as long."""
        return replace(
            self,
            bytes_per_second=self.bytes_per_second / factor,
            macs_per_second=self.macs_per_second / factor,
            host=self.host
            and replace(
                self.host,
                bytes_per_second=self.host.bytes_per_second / factor,
                macs_per_second=self.host.macs_per_second / factor,
            ),
        )

    def with_share_of_memory(self, share: float) -> Self:
        """Returns the shard with only a part of its capacity, and of its host's."""
        host = self.host and replace(self.host, capacity=int(self.host.capacity * share))
        return replace(self, capacity=int(self.capacity * share), host=host)


class Limits(Record):
    """The sizes and the objective that the user asked for. The planner chooses whatever is None."""

    context: int | None = None
    cache_tokens: int | None = None
    step_tokens: int | None = None
    threads: int | None = None
    objective: Objective = "throughput"
    sequences: int = DEFAULT_SEQUENCES  # how many should have window pages and state slots at once
    batch_size: int | None = None  # If it is None, a plan with more rows provides for more sequences.

    def with_batch_limits(self, api: ApiSettings) -> Self:
        """Returns the limits with the number of sequences that the user's settings let run together."""
        tokens = min(filter(None, (self.cache_tokens, api.batch_tokens)), default=0)
        implied = max(DEFAULT_SEQUENCES, tokens // (self.context or _TYPICAL_SEQUENCE_TOKENS))
        return self.model_copy(update={"sequences": api.batch_size or implied, "batch_size": api.batch_size})
