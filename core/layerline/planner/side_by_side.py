"""Finds room for a new model on shards that go on serving an old one."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from layerline.models.profile import ModelProfile
from layerline.planner.cache_pools import between, for_sequences
from layerline.planner.candidate import Candidate, Limits, Objective
from layerline.planner.contexts import MIN_DEFAULT_CONTEXT
from layerline.planner.disk_room import bytes_on_each_disk, disk_of
from layerline.planner.host_experts import with_hosts, without_hosts
from layerline.planner.layer_split import Splitter
from layerline.planner.layout import Layout, layout_of
from layerline.planner.pinned_layers import arrange
from layerline.planner.replanning import host_experts_in, ranges_in, splitter_for
from layerline.planner.step_sizes import with_default_steps
from layerline.protocol.plan import Plan, Sizing, pages_for

# Both models' pools shrink together, in this many steps from their planned sizes to their least.
_GRADES = 16


def plan_side_by_side(
    old_profile: ModelProfile,
    old: Plan,
    new_profile: ModelProfile,
    new: Plan,
    shards: Sequence[Candidate],
    objective: Objective = "throughput",
) -> tuple[Sizing, Layout] | None:
    """Returns the sizing left to `old` and a layout for the new model, or None if the two cannot both fit.

    The layout has the split of `new` if the pools can shrink enough for that. The old pool keeps a whole
    context, so that its streams can end. The new one need not, since it grows as soon as they have. MTP
    heads are left out meanwhile if there is no other way, and the new model has large steps only if no pool
    has to shrink.
    """
    old_least = _least(old_profile, old.sizing, old.sizing.context)
    new_least = _least(new_profile, new.sizing, min(new.sizing.context, MIN_DEFAULT_CONTEXT))
    position = {stage.names: index for index, stage in enumerate(new.stages)}
    pipeline = sorted(shards, key=lambda shard: position.get(shard.names, len(position)))
    on_disk = bytes_on_each_disk(old_profile, pipeline, ranges_in(old, pipeline))

    modest = with_default_steps(new.sizing, Limits()) if new.needs_device_plans else new.sizing

    def at(grade: int) -> tuple[Sizing, Sizing, list[tuple[Candidate, range]]]:
        old_sizing = between(old_least, old.sizing, grade, _GRADES)
        left = [
            replace(shard, disk=max(0, shard.disk - on_disk[disk_of(shard)]))
            for shard in beside(old_profile, old.model_copy(update={"sizing": old_sizing}), pipeline)
        ]
        left = with_hosts(left) if new.has_host_experts else without_hosts(left)
        sizing = between(new_least, modest, grade, _GRADES) if grade < _GRADES else new.sizing
        return old_sizing, sizing, arrange(left, new_profile)

    for grade in range(_GRADES, -1, -1):
        kept, sizing, arranged = at(grade)
        splitter = Splitter(new_profile, sizing, arranged, objective, host_experts_in(new))
        if splitter.holds(ranges := ranges_in(new, splitter.shards)):
            return kept, layout_of(splitter, ranges)
    if (splitter := Splitter(new_profile, sizing, arranged, objective)).fits():
        return kept, layout_of(splitter, splitter.best())
    if old.sizing.mtp or new.sizing.mtp:
        return plan_side_by_side(
            old_profile, _without_mtp(old), new_profile, _without_mtp(new), shards, objective
        )
    return None


def _without_mtp(plan: Plan) -> Plan:
    return plan.model_copy(update={"sizing": plan.sizing.model_copy(update={"mtp": False})})


def _least(profile: ModelProfile, planned: Sizing, tokens: int) -> Sizing:
    """Returns `planned` with its pools cut down to one sequence of so many tokens."""
    return planned.within(for_sequences(profile, planned.model_copy(update={"pages": pages_for(tokens)}), 1))


def beside(profile: ModelProfile, old: Plan, shards: Sequence[Candidate]) -> list[Candidate]:
    """Returns the shards with the capacity that is left, on their hosts too, while they run `old`."""
    splitter = splitter_for(profile, old, shards)
    taken = {stage[0].names: splitter.estimate(*stage) for stage in splitter.stages(ranges_in(old, shards))}
    experts: Counter[Hashable] = Counter()
    layers: Counter[Hashable] = Counter()
    for shard in shards:
        if memory := taken.get(shard.names):
            layers[shard.memory_pool] += memory.total - memory.process
            if shard.host:
                experts[shard.host.pool] += memory.host
    cpus, gpus = Counter(s.memory_pool for s in shards), Counter(s.host.pool for s in shards if s.host)

    def left(shard: Candidate) -> Candidate:
        memory, host, pool = taken.get(shard.names), shard.host, shard.memory_pool
        own = memory.total - memory.process if memory else 0
        if host:
            used = (memory.host if memory else 0) + layers[host.pool] // gpus[host.pool]
            room = host.pool_room - experts[host.pool] - layers[host.pool]
            host = replace(host, capacity=host.capacity - used, pool_room=room)
        return replace(shard, capacity=shard.capacity - own - experts[pool] // cpus[pool], host=host)

    return list(map(left, shards))
