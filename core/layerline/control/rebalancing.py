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
from layerline.planner.host_experts import added_seconds
from layerline.planner.replanning import ranges_in, splitter_for
from layerline.protocol.coordinator_state import CoordinatorState, StageTiming
from layerline.protocol.plan import Plan

# Each check costs a planning, which takes seconds where dozens of shards work and others stand by.
_CHECKS = 4  # the number of checks in the course of `min_samples` steps
_CHECKS_PER_COOLDOWN = 8
_FEWEST_SAMPLES = 20  # Even a request needs so many, since a plan's first steps run on cold caches.


class ImbalanceDetector:
    """Watches the step times under one plan, and says when its split has been too slow for long enough."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Forgets what has been seen, and starts the cool-down anew at the next call of `judge`."""
        self._calm_since: float | None = None
        self._next_check = -math.inf
        # Both count the steps that have been timed under this plan.
        self._judged_at: int | None = None
        self._skewed_since: int | None = None

    def judge(
        self,
        observed: ObservedState,
        plan: Plan,
        limits: Limits,
        timings: Mapping[str, StageTiming],
        time: float,
    ) -> tuple[ObservedState, float] | None:
        """Returns None unless layers should move.

        If they should, it returns the observation with speeds as measured, and the share by which `plan`
        lags.
        """
        policy = observed.desired.rebalancing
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
        measured = _as_measured(observed, plan, timings)
        lag = _lag(measured, plan, limits)
        if lag <= policy.threshold:
            self._skewed_since = None
            return None
        self._skewed_since = samples if self._skewed_since is None else min(self._skewed_since, samples)
        if samples - self._skewed_since < policy.min_samples:
            return None
        self.restart()
        return measured, lag


def rebalance_on_request(
    observed: ObservedState, last: Decision, coordinator: CoordinatorState
) -> Decision | None:
    """Returns the decision on the user's open request for a rebalance, or None if none can be made now."""
    request, plan, timings = observed.desired.rebalancing.request, last.target, coordinator.timings
    if request in (0, last.rebalanced.request) or last.incoming or coordinator.upgrade:
        return None
    edited = last.intent != observed.desired.intent and not last.refusal
    if edited or not (is_settled(last, coordinator) and runs_on(plan, observed.staying)):
        return None
    decision, leaders = last, [stage.leader.name for stage in plan.stages]
    outcome: RebalanceOutcome = "NotMeasured"
    if all(name in timings and timings[name].samples >= _FEWEST_SAMPLES for name in leaders):
        decision = decide(_as_measured(observed, plan, timings), last, plan, serving=True, rebalance=True)
        before, after = (
            [(s.names, s.layers, s.host_experts) for s in one.stages] for one in (plan, decision.target)
        )
        outcome = "Unchanged" if before == after else "Moved"
    return decision.model_copy(update={"rebalanced": Rebalanced(request=request, outcome=outcome)})


def _as_measured(observed: ObservedState, plan: Plan, timings: Mapping[str, StageTiming]) -> ObservedState:
    return replace(observed, slowdowns={**observed.slowdowns, **_slowdowns(observed, plan, timings)})


def _slowdowns(observed: ObservedState, plan: Plan, timings: Mapping[str, StageTiming]) -> dict[str, float]:
    """Returns how many times slower than its probe each shard runs, taking the least slowed stage as 1."""
    unadjusted = replace(observed, slowdowns={}).candidates
    ratios = {}
    for stage in plan.stages:
        shard = unadjusted[stage.names]
        # A stage reports the mean of its own layers, which may cost far more or less than the model's.
        layers = {index: observed.profile.layers[index] for index in stage.layer_range.indices}
        promised = fmean(
            p.read_bytes / shard.bytes_per_second
            + p.macs / shard.macs_per_second
            + (index in stage.host_experts) * added_seconds(p, shard)
            for index, p in layers.items()
        )
        ratios[stage.names] = max(timings[stage.leader.name].seconds_per_layer, 1e-9) / promised
    return {rank: ratio / min(ratios.values()) for names, ratio in ratios.items() for rank in names}


def _lag(observed: ObservedState, plan: Plan, limits: Limits) -> float:
    """Returns the share by which `plan` is slower than the best split, by the objective's own measure."""

    def costs(of: Plan) -> tuple[int, ...]:
        shards = [observed.candidates[stage.names] for stage in of.stages]
        return splitter_for(observed.profile, of, shards, limits.objective).costs(ranges_in(of, shards))

    try:
        best = respread(observed, plan, observed.workers(plan), limits)
    except LayerlineError:
        return 0.0
    return max(own / least for own, least in zip(costs(plan), costs(best), strict=True)) - 1
