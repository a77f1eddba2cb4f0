"""Defines what a shard reports about itself: its hardware, its memory and the layers that it holds."""

from typing import Literal

from layerline.errors import Problem
from layerline.protocol.progress import Progress
from layerline.record import Record

BackendName = Literal["native", "triton", "reference"]


class Gpu(Record):
    """A GPU's model name and memory."""

    name: str
    total_bytes: int
    free_bytes: int


class Memory(Record):
    """The memory, in bytes, of the device that holds a shard's layers."""

    pool: str  # equal for shards that draw on the same memory
    limit: int
    free: int  # page cache counts as free
    process: int  # what this shard takes with nothing loaded
    held: int  # what it takes beyond that, and would give back for a new plan
    # For a GPU, these say how much host memory its process takes, and how much more it may yet take.
    host_used: int = 0
    host_reserved: int = 0
    # For a GPU, the memory of its container or machine. An integrated GPU's own `pool` is the same as this.
    host: "Memory | None" = None

    @property
    def is_integrated(self) -> bool:
        """Whether this is a GPU that shares its host's memory."""
        return self.host is not None and self.host.pool == self.pool


class Disk(Record):
    """The room that a shard has on disk for n-gram tables, counting what it would evict for them."""

    pool: str  # equal for shards that write to the same disk
    room: int
    held: int = 0  # the part of it that its loaded tables take


class HostSpeeds(Record):
    """The speeds that a GPU's probe measured on its host's CPU, and between the two."""

    threads: int  # with which the next two were measured
    bytes_per_second: float
    macs_per_second: float
    upload_bytes_per_second: float  # from host memory to the GPU's


class Capabilities(Record):
    """A shard's device and backend, and the speeds that its probe measured on them."""

    device: str
    backend: BackendName
    instruction_set: str
    gpus: tuple[Gpu, ...]
    core_pool: str  # MACHINE/CORES: equal for shards that run on the same cores
    cores: float
    threads: int  # with which the speeds were measured
    bytes_per_second: float
    macs_per_second: float
    fallback: Problem | None = None  # why a GPU runs the reference backend
    host: HostSpeeds | None = None  # None for a CPU, and for a GPU that cannot keep experts in host memory

    @property
    def machine(self) -> str:
        return self.core_pool.partition("/")[0]


class LoadedLayers(Record):
    """The layers of one revision that a shard has in memory."""

    revision: str
    layers: tuple[int, ...]
    draft: bool = False  # whether it has the draft model or the MTP head too
    host_experts: tuple[int, ...] = ()  # those of the layers whose routed experts are in host memory
    host_bytes: int = 0  # what those experts take there


class ShardState(Record):
    """What a shard replies to `Describe`."""

    incarnation: str  # new with every process
    capabilities: Capabilities
    memory: Memory
    coordinator: str  # the coordinator whose control request it last accepted
    epoch: int  # of that request
    phase: Literal["Empty", "Loading", "Loaded", "Serving", "Standby"]
    stopping: bool
    holdings: tuple[LoadedLayers, ...]
    progress: Progress
    # These count the bytes of tensors that the process has read: from the source, from the source once more,
    # from other shards and from its disk cache.
    fetched_bytes: int
    refetched_bytes: int
    neighbour_bytes: int = 0
    disk_bytes: int = 0
    load_seconds: float = 0.0  # of the last load that fetched anything
    disk_problem: Problem | None = None  # why its last load was not cached
    disk: Disk | None = None  # None if it is not known
    companions: tuple[int, ...] = ()  # the ports of its device workers
    team_tls: bool = False  # whether it can join a tensor-parallel group under mutual TLS
    source_tls: bool = False  # whether it can read from a source under mutual TLS
    cache_groups: bool = False  # whether it can give sliding windows a pool of their own, and use an MTP head
    # Whether it keeps sequence slots, and heeds a request's `step_rows` and `host_experts`.
    sequence_slots: bool = False
    certificates: str = ""  # the fingerprint of its current certificates
