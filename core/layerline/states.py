"""What shards and the coordinator say about themselves, and the orders that shards take."""

from typing import Literal

from layerline.errors import Problem
from layerline.plan import Directive, LayerRange, ModelLocation, Plan
from layerline.record import Record

BackendName = Literal["native", "reference"]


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


class Capabilities(Record):
    device: str
    backend: BackendName
    instruction_set: str
    gpus: tuple[Gpu, ...]
    core_pool: str  # equal for shards that run on the same cores
    cores: float
    threads: int  # with which the speeds were measured
    bytes_per_second: float
    macs_per_second: float


class Progress(Record):
    done: int = 0
    total: int = 0

    @property
    def percent(self) -> int:
        return 100 * self.done // self.total if self.total else 0


class Holding(Record):
    revision: str
    layers: tuple[int, ...]


class ShardState(Record):
    incarnation: str  # new with every process
    capabilities: Capabilities
    memory: Memory
    coordinator: str  # whose order it last took
    epoch: int  # of that order
    phase: Literal["Empty", "Loading", "Loaded", "Serving", "Standby"]
    stopping: bool
    holdings: tuple[Holding, ...]
    progress: Progress
    # Of tensors, since the process started: all, and those that it had fetched before.
    fetched_bytes: int
    refetched_bytes: int
    load_seconds: float = 0.0  # of the last load that fetched anything


class Caller(Record):
    coordinator: str = ""  # empty for anyone else


class Order(Caller):
    epoch: int
    revision: str


class LoadOrder(Order):
    model: ModelLocation
    layers: LayerRange
    pages: int


class ReleaseOrder(Order):
    """Drops everything but `keep` of this revision, and resizes the KV pool of what is kept."""

    keep: tuple[LayerRange, ...]
    pages: int


class PullOrder(Order):
    """Copies KV pages of loaded layers from the shard that ran them so far."""

    source_address: str
    layers: tuple[int, ...]
    pages: tuple[int, ...]


class ActivateOrder(Order):
    """Makes loaded layers a stage of the ring, or with no `layers` makes the shard stand by."""

    name: str
    layers: LayerRange | None
    threads: int
    next_address: str | None
    detection_seconds: float


class Successor(Record):
    address: str  # of its control port


class StageTiming(Record):
    samples: int
    seconds_per_layer: float  # the mean over recent steps


class Counters(Record):
    recoveries: int = 0
    moves: int = 0
    recomputed_tokens: int = 0  # after a preemption or a loss
    copied_pages: int = 0  # counted once for each layer


class CoordinatorState(Record):
    phase: Literal["Idle", "Serving", "Interrupted", "HandedOver"]
    epoch: int
    directive: Directive | None  # the last that it was given
    plan: Plan | None  # the last that it switched to, which may be a standby
    changing_to: Plan | None  # while a transition is under way
    problem: Problem | None  # why it is not serving the directive's plan
    unreachable: tuple[str, ...] = ()  # addresses of the shards that do not answer it
    timings: dict[str, StageTiming] = {}
    counters: Counters = Counters()
