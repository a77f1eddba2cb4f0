"""Builds the body of `/v1/cluster`."""

from typing import Any

from layerline.errors import SHARD_LOST, Problem
from layerline.models.cache_spec import CacheGroup
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.plan import PAGE_TOKENS, Assignment, ShardRef
from layerline.protocol.progress import Progress
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.served_model import ServedModel

# Each pool has a field, which counts so much for each of its pages or slots.
_POOL_FIELDS = {
    CacheGroup.FULL: ("cache_tokens", PAGE_TOKENS),
    CacheGroup.WINDOW: ("window_cache_tokens", PAGE_TOKENS),
    CacheGroup.STATE: ("state_slots", 1),
}


def describe_cluster(coordinator: Coordinator) -> dict[str, Any]:
    """Describes the revision that takes new requests: its phase, pools, shards and any problem."""
    served = coordinator.served
    state = served.supervisor.describe() if served and not coordinator.successor else coordinator.describe()
    upgrade = coordinator.describe().upgrade
    summary = state.model_dump(include={"phase", "epoch", "problem", "counters"})
    summary["upgrade"] = upgrade and upgrade.model_dump(include={"step", "problem"})
    if served is None:
        return summary | {"model": None, "progress": None, "shards": []}
    shards = _describe_shards(served, state, coordinator.failed_shards)
    problem = _problem(served, state, [shard["name"] for shard in shards if shard["lost"]])
    sizes: dict[str, int] = {}
    for group, (name, unit) in _POOL_FIELDS.items():
        pool = served.engine.scheduler.pools.get(group)
        sizes |= {name: unit * pool.size if pool else 0, f"free_{name}": unit * pool.num_free if pool else 0}
    return summary | {
        "problem": problem and problem.model_dump(),
        "model": {"name": served.model.name, "revision": served.model.revision},
        "default_sampling": dict(served.model.sampling_defaults),
        "context": served.context,
        **served.engine.scheduler.sizing.model_dump(include={"step_tokens", "step_rows"}),
        **sizes,
        "requests": len(coordinator.handles),
        "progress": _load_progress(served, state),
        "shards": shards,
    }


def _describe_shards(
    served: ServedModel, state: CoordinatorState, failed: dict[str, str]
) -> list[dict[str, Any]]:
    """Lists the plan's shards, and then the lost ones that the plan does without."""
    monitor, engine = served.supervisor.monitor, served.engine
    plan, lost = state.plan or served.supervisor.directive.plan, failed | monitor.lost
    # Before the first plan serves, a shard that is silent may only be starting.
    unreachable = state.unreachable if state.plan else ()

    def row(assignment: Assignment, rank: int, timing: dict[str, Any] | None) -> dict[str, Any]:
        shard = assignment.ranks[rank]
        seen = monitor.state_of(shard)
        return (
            {"name": shard.name, "rank": rank, "address": shard.address}
            | assignment.model_dump(include={"layers", "threads", "memory", "host_experts", "host_threads"})
            | {"lost": not seen and (shard.name in lost or shard.address in unreachable)}
            | {"timing": timing, "state": seen and seen.model_dump()}
        )

    rows = []
    for index, assignment in enumerate(plan.assignments):
        timing = None
        if timed := state.timings.get(assignment.leader.name):
            work = {"steps": engine.stage_steps[index], "busy_seconds": engine.stage_seconds[index]}
            timing = timed.model_dump() | work
        rows += [row(assignment, rank, timing) for rank in range(len(assignment.ranks))]
    for name in sorted(lost.keys() - {listed["name"] for listed in rows}):
        shard = ShardRef(name=name, address=lost[name])
        rows.append(row(Assignment(ranks=(shard,), threads=0, layers=None, memory=None), 0, None))
    return rows


def _load_progress(served: ServedModel, state: CoordinatorState) -> dict[str, Any] | None:
    """Returns the bytes, rate and time left of the load or prefetch that the shards have under way."""
    supervisor = served.supervisor
    stages = (*(state.plan.assignments if state.plan else ()), *supervisor.directive.plan.assignments)
    states = {seen.incarnation: seen for seen in supervisor.monitor.states_of(stages)}.values()
    progress = Progress.together(seen.progress for seen in states)
    return progress.model_dump() if progress.done < progress.total else None


def _problem(served: ServedModel, state: CoordinatorState, lost: list[str]) -> Problem | None:
    """Returns what is wrong. The state only reports failed plan changes, so a survived loss is added here."""
    if state.problem:
        return state.problem
    if lost:
        what = f"shard {lost[0]} does" if len(lost) == 1 else f"shards {', '.join(lost)} do"
        outcome = "the others serve the model" if state.phase == "Serving" else "requests wait for a new plan"
        return Problem(reason=SHARD_LOST, message=f"{what} not answer; {outcome}")
    return served.engine.outage if state.phase == "Interrupted" else None
