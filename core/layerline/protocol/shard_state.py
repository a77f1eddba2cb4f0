"""What shards and the coordinator say about themselves, and the orders that shards take."""

from typing import Literal

from layerline.errors import Problem
from layerline.record import Record

BackendName = Literal["native", "triton", "reference"]


class Gpu(Record):
    name: str
    total_bytes: int
    free_bytes: int


class Memory(Record):
    """Of the device that holds the layers."""

    pool: str  # equal for shards that draw on the same memory
    limit: int
    free: int  # page cache counts as free
    process: int  # what this shard takes with nothing loaded
    held: int  # what it takes beyond that, and would give back for a new plan
    # Only for a GPU: what its process takes of the host's memory, and how much more it may yet take.
    host_used: int = 0
    host_reserved: int = 0


class Capabilities(Record):
    device: str
    backend: BackendName
    instruction_set: str
    gpus: tuple[Gpu, ...]
    core_pool: str  # MACHINE/CORES: equal for shards that run on the same cores
    cores: float
    threads: int  # with which the speeds were measured
    bytes_per_second: float
    macs_per_second: float
    fallback: Problem | None = None  # why a GPU runs the reference back end

    @property
    def machine(self) -> str:
        return self.core_pool.partition("/")[0]


class Progress(Record):
    done: int = 0
    total: int = 0

    @property
    def percent(self) -> int:
        return 100 * self.done // self.total if self.total else 0


class LoadedLayers(Record):
    revision: str
    layers: tuple[int, ...]
    draft: bool = False


class ShardState(Record):
    incarnation: str  # new with every process
    capabilities: Capabilities
    memory: Memory
    coordinator: str  # whose order it last took
    epoch: int  # of that order
    phase: Literal["Empty", "Loading", "Loaded", "Serving", "Standby"]
    stopping: bool
    holdings: tuple[LoadedLayers, ...]
    progress: Progress
    # Of tensors, since the process started: from the source, from it once more, and from elsewhere.
    fetched_bytes: int
    refetched_bytes: int
    neighbour_bytes: int = 0
    disk_bytes: int = 0
    load_seconds: float = 0.0  # of the last load that fetched anything
    disk_problem: Problem | None = None  # why its last load was not cached
    companions: tuple[int, ...] = ()  # the ports of the processes for its other devices
    team_tls: bool = False  # whether it can join a team under mutual TLS
    source_tls: bool = False  # whether it can read from a source under mutual TLS
    certificates: str = ""  # the fingerprint of those that it has now
