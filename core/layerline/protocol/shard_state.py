"""What shards and the coordinator say about themselves, and the orders that shards take."""

from typing import Literal

from layerline.errors import Problem
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Directive, LayerRange, Plan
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


class Holding(Record):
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
    holdings: tuple[Holding, ...]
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


class Caller(Record):
    coordinator: str = ""  # empty for anyone else


class Order(Caller):
    epoch: int
    revision: str


class LoadOrder(Order):
    model: ModelLocation
    layers: LayerRange
    pages: int
    neighbours: tuple[str, ...] = ()  # addresses of shards that may have some of the tensors
    rank: int = 0


class ReleaseOrder(Order):
    """Drops everything but `keep` of this revision, and resizes the KV pool of what is kept."""

    keep: tuple[LayerRange, ...]
    beside: tuple[str, ...] = ()  # other revisions that are left alone
    pages: int


class PullOrder(Order):
    """Copies KV pages of loaded layers from the shard that ran them so far."""

    source_address: str
    layers: tuple[int, ...]
    pages: tuple[int, ...]


class RowsOrder(Record):
    """Reads the KV of the first tokens of some pages. It changes nothing, so it has no epoch."""

    revision: str
    layer: int
    pages: tuple[int, ...]
    tokens: int


class Door(Record):
    """Where a rank waits for the higher ones of its team."""

    host: str = ""  # which the rank itself does not know
    port: int
    key: str


class Seating(Record):
    rank: int
    doors: tuple[Door, ...]


class ActivateOrder(Order):
    """Makes loaded layers a stage of the ring, or with no `layers` makes the shard stand by."""

    name: str
    layers: LayerRange | None
    threads: int
    next_address: str | None
    detection_seconds: float
    team: Seating | None = None  # of a team, only rank 0 takes steps from the ring and passes them on


class StageOrder(Record):
    """Fetches the tensors of some layers to disk. It touches nothing that serves, so it has no epoch."""

    model: ModelLocation
    layers: LayerRange
    rank: int = 0


class Share(Record):
    address: str  # of another replica's control port
    percent: int


class Routing(Record):
    """Which requests a coordinator passes to other replicas. One that was passed to it always stays."""

    open: bool = True  # False: it turns unready, closes connections, and prefers the fallbacks
    shares: tuple[Share, ...] = ()  # of all its requests; the rest stay
    fallbacks: tuple[str, ...] = ()  # control ports, for the requests that would otherwise be held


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
    cached_tokens: int = 0  # that the prefix cache gave to requests which have ended
    guessed_tokens: int = 0
    accepted_tokens: int = 0  # guesses that were right


# Staging, Draining, Swapping, Checking; or side by side Loading, Checking, and Finishing the old streams.
UpgradeStep = Literal["Staging", "Loading", "Draining", "Swapping", "Checking", "Finishing"]


class UpgradeState(Record):
    id: str
    step: UpgradeStep | Literal["Failed", "Interrupted"]  # after these two, the old model is put back
    problem: Problem | None = None


class CoordinatorState(Record):
    phase: Literal["Idle", "Serving", "Interrupted", "Asleep", "HandedOver"]
    epoch: int
    directive: Directive | None  # the last that it was given
    plan: Plan | None  # the last that it switched to, which may be a standby
    changing_to: Plan | None  # while a transition is under way
    problem: Problem | None  # why it is not serving the directive's plan
    unreachable: tuple[str, ...] = ()  # addresses of the shards that do not answer it
    timings: dict[str, StageTiming] = {}
    counters: Counters = Counters()
    incarnation: str = ""  # new with every process
    upgrade: UpgradeState | None = None  # until it is over, the fields above are the old model's
    routing: Routing = Routing()
    requests: int = 0  # running, waiting or passed on
    idle_seconds: float = 0.0  # since it last had one
    key_problem: Problem | None = None  # why it refuses every request that needs a key
    source_tls: bool = False  # whether it can read from a source under mutual TLS
    certificates: str = ""  # the fingerprint of those that it has now
