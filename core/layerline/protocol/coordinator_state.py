"""Defines what a coordinator reports about itself, and how it is told to pass requests on."""

from typing import Literal

from layerline.errors import Problem
from layerline.protocol.directive import Directive
from layerline.protocol.plan import Plan
from layerline.record import Record


class TrafficShare(Record):
    """The percentage of its requests that a coordinator passes to one other replica."""

    address: str  # of another replica's control port
    percent: int


class Routing(Record):
    """Says which requests a coordinator passes to other replicas. A request is never passed on twice."""

    open: bool = True  # If False, it turns unready, closes connections and prefers the fallbacks.
    shares: tuple[TrafficShare, ...] = ()  # It serves the rest of its requests itself.
    fallbacks: tuple[str, ...] = ()  # control ports, for the requests that would otherwise be held


class Successor(Record):
    """The coordinator to which a stopping one hands over its requests."""

    address: str  # of its control port


class StageTiming(Record):
    """How fast a stage has run under the current plan."""

    samples: int  # the number of steps that were timed
    seconds_per_layer: float  # the mean over recent steps


class Counters(Record):
    """A coordinator's totals for one revision. `/v1/cluster` shows them under these names."""

    recoveries: int = 0
    moves: int = 0
    recomputed_tokens: int = 0  # after a preemption or a loss
    copied_pages: int = 0  # counted once for each layer
    cached_tokens: int = 0  # that the prefix cache gave to requests which have ended
    guessed_tokens: int = 0  # the draft tokens that were proposed
    accepted_tokens: int = 0  # the draft tokens that the model sampled too


# A swap goes through Staging (the prefetch), Draining, Swapping and Checking. Side by side, an upgrade goes
# through Loading, Checking and Finishing, in which the old model's streams end.
UpgradeStep = Literal["Staging", "Loading", "Draining", "Swapping", "Checking", "Finishing"]


class UpgradeState(Record):
    """How far a coordinator has come with a model upgrade."""

    id: str
    step: UpgradeStep | Literal["Failed", "Interrupted"]  # The last two put the old model back.
    problem: Problem | None = None


class CoordinatorState(Record):
    """What a coordinator replies to `Describe`, and so all that the control loop knows of it."""

    phase: Literal["Idle", "Serving", "Interrupted", "Asleep", "HandedOver"]
    epoch: int
    directive: Directive | None  # the last that it was given
    plan: Plan | None  # the last that it switched to, which may be a standby
    changing_to: Plan | None  # set while a change of plan is under way
    problem: Problem | None  # why it is not serving the directive's plan
    unreachable: tuple[str, ...] = ()  # addresses of the shards that it cannot reach
    timings: dict[str, StageTiming] = {}  # by the name of each stage's rank 0
    counters: Counters = Counters()
    incarnation: str = ""  # new with every process
    upgrade: UpgradeState | None = None  # Until it is over, the fields above describe the old model.
    routing: Routing = Routing()
    requests: int = 0  # running, waiting or passed on
    idle_seconds: float = 0.0  # since it last had a request
    key_problem: Problem | None = None  # why it refuses every request that needs a key
    source_tls: bool = False  # whether it can read from a source under mutual TLS
    cache_groups: bool = False  # whether it can give sliding windows a pool of their own, and use an MTP head
    device_plans: bool = False  # whether it heeds a plan's `step_rows` and `host_experts`
    certificates: str = ""  # the fingerprint of its current certificates
