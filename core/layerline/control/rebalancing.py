"""Judges from the stages' step times whether another split would be faster by enough, and for long enough."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from layerline.control.decide import decide, respread
from layerline.control.decision import Decision, Rebalanced, RebalanceOutcome
from layerline.control.observed_state import ObservedState, runs_on
from layerline.control.status import is_settled
from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.planner.replanning import ranges_in, splitter_for
from layerline.protocol.coordinator_state import CoordinatorState, StageTiming
from layerline.protocol.plan import Plan

# Each check costs a planning, which takes seconds where dozens of shards work and others stand by.
_CHECKS = 4  # in the course of `min_samples` steps
_CHECKS_PER_COOLDOWN = 8
_FEWEST_SAMPLES = 20  # even on request: a plan's first steps run on cold caches


class ImbalanceDetector:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._calm_since: float | None = None
        self._next_check = -math.inf
        # Both in steps timed under this plan.
        self._judged_at: int | None = None
        self._skewed_since: int | None = None

    def judge(
        self, now: ObservedState, plan: Plan, limits: Limits, timings: Mapping[str, StageTiming], time: float
    ) -> tuple[ObservedState, float] | None:
        """If layers should move: the situation with speeds as measured, and by what share `plan` lags."""
        policy = now.goal.rebalancing
        if self._calm_since is None:
            self._calm_since = time
        timed = all(stage.leader.name in timings for stage in plan.stages)
        if not (policy.enabled and timed and time - self._calm_since >= policy.cooldown_seconds):
            self._skewed_since = None
            return None
        samples = min(timing.samples for timing in timings.values())
        if self._judged_at is not None and 0 <= samples - self._judged_at < policy.min_samples / _CHECKS:
            return None
        if time < self._next_check:
            return None
        self._judged_at, self._next_check = samples, time + policy.cooldown_seconds / _CHECKS_PER_COOLDOWN
        measured = _as_measured(now, plan, timings)
        lag = _lag(measured, plan, limits)
        if lag <= policy.threshold:
            self._skewed_since = None
            return None
        self._skewed_since = samples if self._skewed_since is None else min(self._skewed_since, samples)
        if samples - self._skewed_since < policy.min_samples:
            return None
        self.restart()
        return measured, lag


def on_request(now: ObservedState, last: Decision, coordinator: CoordinatorState) -> Decision | None:
    """The answer to the user's request for a rebalance, if one is open and nothing else is changing."""
    request, plan, timings = now.goal.rebalancing.request, last.target, coordinator.timings
    if request in (0, last.rebalanced.request) or last.incoming or coordinator.upgrade:
        return None
    edited = last.intent != now.goal.intent and not last.refusal
    if edited or not (is_settled(last, coordinator) and runs_on(plan, now.staying)):
        return None
    decision, leaders = last, [stage.leader.name for stage in plan.stages]
    outcome: RebalanceOutcome = "NotMeasured"
    if all(name in timings and timings[name].samples >= _FEWEST_SAMPLES for name in leaders):
        decision = decide(_as_measured(now, plan, timings), last, plan, serving=True, rebalance=True)
        before, after = ([(s.names, s.layers) for s in one.stages] for one in (plan, decision.target))
        outcome = "Unchanged" if before == after else "Moved"
    return decision.model_copy(update={"rebalanced": Rebalanced(request=request, outcome=outcome)})


def _as_measured(now: ObservedState, plan: Plan, timings: Mapping[str, StageTiming]) -> ObservedState:
    return replace(now, slowdowns={**now.slowdowns, **_slowdowns(now, plan, timings)})


def _slowdowns(now: ObservedState, plan: Plan, timings: Mapping[str, StageTiming]) -> dict[str, float]:
    """How much slower than its probe each stage runs, taking the one that keeps its promise best as 1."""
    unadjusted = replace(now, slowdowns={}).candidates
    layer_bytes = fmean(layer.read_bytes for layer in now.profile.layers)
    layer_macs = fmean(layer.macs for layer in now.profile.layers)
    ratios = {}
    for stage in plan.stages:
        shard = unadjusted[stage.names]
        promised = layer_bytes / shard.bytes_per_second + layer_macs / shard.macs_per_second
        ratios[stage.names] = max(timings[stage.leader.name].seconds_per_layer, 1e-9) / promised
    return {rank: ratio / min(ratios.values()) for names, ratio in ratios.items() for rank in names}


def _lag(now: ObservedState, plan: Plan, limits: Limits) -> float:
    """By what share `plan` is slower than the best split, by the objective's own measure."""

    def costs(of: Plan) -> tuple[int, ...]:
        shards = [now.candidates[stage.names] for stage in of.stages]
        return splitter_for(now.profile, of, shards, limits.objective).costs(ranges_in(of, shards))

    try:
        best = respread(now, plan, now.workers(plan), limits)
    except LayerlineError:
        return 0.0
    return max(own / least for own, least in zip(costs(plan), costs(best), strict=True)) - 1
