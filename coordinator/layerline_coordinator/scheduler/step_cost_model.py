"""Measures what steps cost on this pipeline, and derives the best sizes of step from that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from layerline.protocol.plan import DEFAULT_STEP_ROWS, PAGE_TOKENS

_SMALL_STEP_TOKENS = 8
_UNMEASURED_OVERHEAD = 6
# With a lower floor, one slow prompt could rule out the very steps that would correct the estimate.
_MIN_OVERHEAD = 2
_MAX_OVERHEAD = 4096
_MIN_CHUNK_TOKENS = 32
_TOLERABLE_STALL_SECONDS = 0.1
_SPARE_STEPS_IN_FLIGHT = 2


class StepCost(NamedTuple):
    """Models a step's time: `token_seconds` for each token, plus a fixed part worth `overhead` tokens."""

    overhead: float
    token_seconds: float

    def seconds(self, tokens: float) -> float:
        return (self.overhead + tokens) * self.token_seconds


class _LinearFit:
    """Fits a `StepCost` through two running means: that of the small steps, and that of the others."""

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
    """Learns the costs of steps from their timings, and sizes decode groups and prefill chunks by them."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.max_in_flight = stages + _SPARE_STEPS_IN_FLIGHT
        self._slowest, self._trip = _LinearFit(), _LinearFit()
        self._transit = 0.0  # A trip spends this many seconds on no stage.

    def record(self, tokens: int, stage_seconds: Sequence[float], trip_seconds: float | None) -> None:
        """Learns from one step. `trip_seconds` is known only for a step that waited behind no other."""
        if (working := sum(stage_seconds)) <= 0:
            return
        if trip_seconds is not None:
            transit = max(0.0, trip_seconds - working)
            # The estimate falls quickly and rises slowly, since whatever else delays a step only adds to its
            # time.
            rising = self._trip.cost and transit > self._transit
            self._transit = min(transit, 1.25 * self._transit + 1e-4) if rising else transit
        self._slowest.add(tokens, max(stage_seconds))
        self._trip.add(tokens, working)

    @property
    def stage(self) -> StepCost:
        """The cost of a step on the slowest stage."""
        return self._slowest.cost or StepCost(_UNMEASURED_OVERHEAD, 1e-9)

    @property
    def trip(self) -> StepCost:
        """The cost of a step through the whole pipeline and back, links included."""
        overhead, token_seconds = self._trip.cost or StepCost(_UNMEASURED_OVERHEAD, 1e-9 * self.stages)
        return StepCost(overhead + self._transit / token_seconds, token_seconds)

    def groups(self, num_decoding: int, step_rows: int = DEFAULT_STEP_ROWS) -> int:
        """Returns over how many steps to divide the decoding sequences, for all to have a token soonest."""
        stage, trip = self.stage, self.trip

        def turn_seconds(groups: int) -> float:
            size = -(-num_decoding // groups)
            return max(trip.seconds(size), groups * stage.seconds(size))

        limit = min(max(1, num_decoding), self.max_in_flight)
        return min(range(min(-(-num_decoding // step_rows), limit) or 1, limit + 1), key=turn_seconds)

    def steps_in_flight(self, tokens: int) -> int:
        """Returns how many steps of this size keep the slowest stage at work."""
        needed = math.ceil(self.trip.seconds(tokens) / self.stage.seconds(tokens) - 0.05)
        return min(max(needed, self.stages), self.max_in_flight)

    def chunk(self, num_prompt_tokens: int, limit: int, num_decoding_beside: int = 0) -> int:
        """Returns how many of a prompt's tokens go into one step, up to `limit`.

        `num_decoding_beside` is the size of the group of decoding sequences that shares the step.
        """
        overhead, token_seconds = self.stage
        size = float(limit)
        if self.stages > 1:
            # Each chunk pays the overhead, and stages stand idle for a chunk each at the start and the end.
            size = min(size, math.sqrt(num_prompt_tokens * overhead / (self.stages - 1)))
        if num_decoding_beside:
            # The decoding sequences wait for the chunk. At this size a fifth of its time is still overhead.
            size = min(size, max(4 * overhead, _TOLERABLE_STALL_SECONDS / token_seconds, num_decoding_beside))
        return (
            min(limit, max(_MIN_CHUNK_TOKENS, PAGE_TOKENS * round(size / PAGE_TOKENS)))
            if size < limit
            else limit
        )
