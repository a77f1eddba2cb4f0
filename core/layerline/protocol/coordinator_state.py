"""What a coordinator reports about itself, and how it is told to pass requests on."""

from typing import Literal

from layerline.errors import Problem
from layerline.protocol.directive import Directive
from layerline.protocol.plan import Plan
from layerline.record import Record


class TrafficShare(Record):
    address: str  # of another replica's control port
    percent: int


class Routing(Record):
    """Which requests a coordinator passes to other replicas. One that was passed to it always stays."""

    open: bool = True  # False: it turns unready, closes connections, and prefers the fallbacks
    shares: tuple[TrafficShare, ...] = ()  # of all its requests; the rest stay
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
    timings: dict[str, StageTiming] = {}  # by the name of each stage's rank 0
    counters: Counters = Counters()
    incarnation: str = ""  # new with every process
    upgrade: UpgradeState | None = None  # until it is over, the fields above are the old model's
    routing: Routing = Routing()
    requests: int = 0  # running, waiting or passed on
    idle_seconds: float = 0.0  # since it last had one
    key_problem: Problem | None = None  # why it refuses every request that needs a key
    source_tls: bool = False  # whether it can read from a source under mutual TLS
    certificates: str = ""  # the fingerprint of those that it has now
