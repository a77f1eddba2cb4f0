"""Finds room for a new model on shards that go on serving an old one."""

from collections.abc import Sequence
from dataclasses import replace

from layerline.models.profile import ModelProfile
from layerline.planner.cache_pools import between, for_sequences
from layerline.planner.candidate import Candidate, Objective
from layerline.planner.disk_room import bytes_on_each_disk, disk_of
from layerline.planner.layer_split import Splitter
from layerline.planner.layout import MIN_DEFAULT_CONTEXT, Layout, layout_of
from layerline.planner.memory_model import MemoryModel
from layerline.planner.pinned_layers import arrange
from layerline.planner.replanning import ranges_in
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
    heads are left out meanwhile if there is no other way.
    """
    old_least = _least(old_profile, old.sizing, old.sizing.context)
    new_least = _least(new_profile, new.sizing, min(new.sizing.context, MIN_DEFAULT_CONTEXT))
    position = {stage.names: index for index, stage in enumerate(new.stages)}
    pipeline = sorted(shards, key=lambda shard: position.get(shard.names, len(position)))
    on_disk = bytes_on_each_disk(old_profile, pipeline, ranges_in(old, pipeline))

    def at(grade: int) -> tuple[Sizing, Splitter]:
        old_sizing = between(old_least, old.sizing, grade, _GRADES)
        memory = MemoryModel(old_profile, old_sizing)
        left = [
            replace(_without(shard, memory, layers), disk=max(0, shard.disk - on_disk[disk_of(shard)]))
            for shard, layers in zip(pipeline, ranges_in(old, pipeline), strict=True)
        ]
        sizing = between(new_least, new.sizing, grade, _GRADES)
        return old_sizing, Splitter(new_profile, sizing, arrange(left, new_profile), objective)

    for grade in range(_GRADES, -1, -1):
        kept, splitter = at(grade)
        if splitter.holds(ranges := ranges_in(new, splitter.shards)):
            return kept, layout_of(splitter, ranges)
    if splitter.fits():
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


def _without(shard: Candidate, memory: MemoryModel, layers: range) -> Candidate:
    """Returns the shard with the capacity that is left while it holds these layers of the old model."""
    if not layers:
        return shard
    taken = memory.estimate(layers.start, layers.stop, 0, shard.backend, shard.threads).total
    return replace(shard, capacity=shard.capacity - taken)
