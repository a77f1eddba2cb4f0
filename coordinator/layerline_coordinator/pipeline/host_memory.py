"""Tells what a change of plan does to host memory, which a pod's CPU worker and its GPUs' experts share."""

from collections.abc import Callable

from layerline.protocol.plan import Plan, ShardRef, shards_in
from layerline.protocol.shard_state import Memory, ShardState


def moves_experts(old: Plan, plan: Plan) -> bool:
    """Returns whether a stage of both plans changes which experts it has on the host, or their threads."""
    before = {stage.names: (stage.host_experts, stage.host_threads) for stage in old.stages}
    after = {stage.names: (stage.host_experts, stage.host_threads) for stage in plan.stages}
    return any(before[names] != after[names] for names in before.keys() & after.keys())


def shards_to_empty(
    plan: Plan, old: Plan | None, state_of: Callable[[ShardRef], ShardState | None]
) -> list[ShardRef]:
    """Returns the shards without layers in either plan whose host memory a stage of `plan` may be given.

    The planner counts that as free only between a GPU and another worker of its host.
    """
    working = shards_in([*plan.stages, *(old.stages if old else ())])
    addresses = {shard.address for shard in working}  # A new pod may have a lost one's address.
    loading = [
        state
        for stage in plan.stages
        for state in filter(None, map(state_of, stage.ranks))
        if stage.host_experts or _has_layers_on_host(state)
    ]
    return [
        shard
        for shard in shards_in(plan.assignments)
        if shard.address not in addresses
        and (state := state_of(shard))
        and (_has_layers_on_host(state) or any(held.host_experts for held in state.holdings))
        and any(_share_a_gpus_host(state.memory, other.memory) for other in loading)
    ]


def _has_layers_on_host(state: ShardState) -> bool:
    return not state.memory.host or state.memory.is_integrated


def _share_a_gpus_host(one: Memory, other: Memory) -> bool:
    return bool(one.host or other.host) and (one.host or one).pool == (other.host or other).pool
