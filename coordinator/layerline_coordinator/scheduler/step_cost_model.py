"""What steps cost on this ring, as measured, and the sizes of step that follow from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from layerline.protocol.plan import MAX_STEP_CHUNKS, PAGE_TOKENS

_SMALL_STEP_TOKENS = 8
_UNMEASURED_OVERHEAD = 6
# Never less, or one slow prompt could rule out the very steps that would correct the estimate.
_MIN_OVERHEAD = 2
_MAX_OVERHEAD = 4096
_MIN_CHUNK_TOKENS = 32
_TOLERABLE_STALL_SECONDS = 0.1
_SPARE_STEPS_IN_FLIGHT = 2


class StepCost(NamedTuple):
    """A step takes `token_seconds` for each of its tokens, and as long as `overhead` more would."""

    overhead: float
    token_seconds: float

    def seconds(self, tokens: float) -> float:
        return (self.overhead + tokens) * self.token_seconds


class _LinearFit:
    """Through two running means: that of the small steps, and that of the others."""

    def __init__(self) -> None:
        self.cost: StepCost | None = None
        self._means: dict[bool, tuple[float, float]] = {}

    def add(self, tokens: int, seconds: float) -> None:
        large = tokens > _SMALL_STEP_TOKENS
        size, time = self._means.get(large, (tokens, seconds))
        # A step that something else held up must not count for much.
        seconds = min(seconds, 2 * time * max(1, tokens / size))
        self._means[large] = size, time = size + (tokens - size) / 4, time + (seconds - time) / 4
        overhead: float = _UNMEASURED_OVERHEAD
        if len(self._means) == 2:
            (few, quick), (many, slow) = self._means[False], self._means[True]
            overhead = quick * (many - few) / (slow - quick) - few if slow > quick else _MAX_OVERHEAD
            overhead = min(max(overhead, _MIN_OVERHEAD), _MAX_OVERHEAD)
        self.cost = StepCost(overhead, time / (overhead + size))


class StepCostModel:
    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.max_in_flight = stages + _SPARE_STEPS_IN_FLIGHT
        self._slowest, self._trip = _LinearFit(), _LinearFit()
        self._transit = 0.0  # of a trip, the time spent on no stage

    def record(self, tokens: int, stage_seconds: Sequence[float], trip_seconds: float | None) -> None:
        """`trip_seconds` is known only of a step that waited behind no other."""
        if (working := sum(stage_seconds)) <= 0:
            return
        if trip_seconds is not None:
            transit = max(0.0, trip_seconds - working)
            # Quick to fall and slow to rise, since whatever else delays a step only ever adds to it.
            rising = self._trip.cost and transit > self._transit
            self._transit = min(transit, 1.25 * self._transit + 1e-4) if rising else transit
        self._slowest.add(tokens, max(stage_seconds))
        self._trip.add(tokens, working)

    @property
    def stage(self) -> StepCost:
        """The slowest."""
        return self._slowest.cost or StepCost(_UNMEASURED_OVERHEAD, 1e-9)

    @property
    def trip(self) -> StepCost:
        """Round the whole ring."""
        overhead, token_seconds = self._trip.cost or StepCost(_UNMEASURED_OVERHEAD, 1e-9 * self.stages)
        return StepCost(overhead + self._transit / token_seconds, token_seconds)

    def groups(self, decoding: int) -> int:
        """Into how many steps the decoding sequences are best divided, for all to have a token soonest."""
        stage, trip = self.stage, self.trip

        def turn_seconds(groups: int) -> float:
            size = -(-decoding // groups)
            return max(trip.seconds(size), groups * stage.seconds(size))

        most = min(max(1, decoding), self.max_in_flight)
        return min(range(min(-(-decoding // MAX_STEP_CHUNKS), most) or 1, most + 1), key=turn_seconds)

    def steps_in_flight(self, tokens: int) -> int:
        """How many steps of this size keep the slowest stage at work."""
        needed = math.ceil(self.trip.seconds(tokens) / self.stage.seconds(tokens) - 0.05)
        return min(max(needed, self.stages), self.max_in_flight)

    def chunk(self, prompt: int, most: int, beside: int = 0) -> int:
        """How much of a prompt goes into one step. `beside` is the size of a group of decoding sequences."""
        overhead, token_seconds = self.stage
        size = float(most)
        if self.stages > 1:
            # Each chunk pays the overhead, and stages stand idle for a chunk each at the start and the end.
            size = min(size, math.sqrt(prompt * overhead / (self.stages - 1)))
        if beside:
            # Their tokens wait for the chunk. At this size a fifth of its time is still overhead.
            size = min(size, max(4 * overhead, _TOLERABLE_STALL_SECONDS / token_seconds, beside))
        return (
            min(most, max(_MIN_CHUNK_TOKENS, PAGE_TOKENS * round(size / PAGE_TOKENS)))
            if size < most
            else most
        )
