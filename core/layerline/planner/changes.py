"""Plans that start from a running one: after a loss, for a better balance, and the steps in between."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

from layerline.errors import LayerlineError
from layerline.memory import MemoryModel
from layerline.plan import Plan, pages_for
from layerline.planner.candidate import Candidate, Limits
from layerline.planner.layout import Layout, layout_of, plan_layout
from layerline.planner.split import Ranges, Splitter
from layerline.profile import ModelProfile

# A split this close to the best is not worth moving layers for: speeds are not measured more exactly.
_SLACK = 0.08


def ranges_in(plan: Plan, shards: Sequence[Candidate]) -> Ranges:
    return tuple(layers.indices if (layers := plan.layers_of(shard.name)) else range(0) for shard in shards)


def splitter_for(profile: ModelProfile, plan: Plan, shards: Sequence[Candidate]) -> Splitter:
    return Splitter(profile, plan.sizing, [(shard, range(len(profile.layers))) for shard in shards])


def replace_lost(profile: ModelProfile, plan: Plan, remaining: Sequence[Candidate]) -> Layout:
    """Gives the layers of stages that are not in `remaining` to idle shards, else to the survivors.

    The context stays, and the pool shrinks as far as it must.
    """
    by_name = {shard.name: shard for shard in _holding(plan, remaining)}
    idle = [shard for shard in by_name.values() if not plan.layers_of(shard.name)]
    lost = [stage.shard for stage in plan.stages if stage.shard not in by_name]
    order: list[Candidate] = []
    for stage in plan.stages:
        if stage.shard in by_name:
            order.append(by_name[stage.shard])
        else:
            order += idle[lost.index(stage.shard) :: len(lost)]
    limits = Limits(context=plan.sizing.context, step_tokens=plan.sizing.step_tokens)
    choose = partial(Splitter.gentlest, busy={stage.shard for stage in plan.stages})
    return plan_layout(profile, order if lost else order + idle, limits, choose, plan.sizing.pages)


def spread(profile: ModelProfile, plan: Plan, shards: Sequence[Candidate], limits: Limits) -> Layout:
    """The best split that keeps the ring's order, with the newcomers wherever they disturb least."""
    by_name = {shard.name: shard for shard in _holding(plan, shards)}
    ring = [by_name.pop(stage.shard) for stage in plan.stages if stage.shard in by_name]
    newcomers = list(by_name.values())
    layouts, refusals = [], []
    for position in reversed(range(len(ring) + 1)) if newcomers else [0]:
        order = [*ring[:position], *newcomers, *ring[position:]]
        try:
            layouts.append(plan_layout(profile, order, limits, partial(Splitter.fastest, slack=_SLACK)))
        except LayerlineError as refusal:
            refusals.append(refusal)
    if not layouts:
        raise refusals[0]
    context = max(layout.sizing.context for layout in layouts)
    layouts = [layout for layout in layouts if layout.sizing.context == context]
    good_enough = min(layout.bottleneck for layout in layouts) * (1 + _SLACK)
    return min((one for one in layouts if one.bottleneck <= good_enough), key=lambda one: one.moved_bytes)


def step_towards(
    profile: ModelProfile, plan: Plan, target: Plan, shards: Sequence[Candidate]
) -> Layout | None:
    """The split nearest to `target` for which each shard has room beside its layers in `plan`.

    None if not even one layer can move while `plan` serves.
    """
    by_name = {shard.name: shard for shard in shards}
    order = [by_name[name] for name in _merged_order(plan, target)]
    old, goal = ranges_in(plan, order), ranges_in(target, order)
    sizing = target.sizing.model_copy(update={"pages": min(plan.sizing.pages, target.sizing.pages)})
    memory, layer_count = MemoryModel(profile, sizing), len(profile.layers)

    def has_room(ranges: Ranges) -> bool:
        return all(
            all(layer in before for layer in after)
            or shard.process
            + memory.overlap(before, after)
            + memory.workspace(max(before.stop, after.stop), shard.backend, shard.threads)
            <= shard.capacity
            for shard, before, after in zip(order, old, ranges, strict=True)
        )

    if has_room(goal):
        return layout_of(splitter_for(profile, target, order), goal)
    cuts, wanted = ([0, *accumulate(map(len, ranges))] for ranges in (old, goal))
    if _between(wanted) != goal:
        return None  # the stages change places
    progress = True
    while progress:
        progress = False
        for i in range(1, len(order)):
            moved = [*cuts[:i], cuts[i] + (wanted[i] > cuts[i]) - (wanted[i] < cuts[i]), *cuts[i + 1 :]]
            if moved != cuts and moved == sorted(moved) and has_room(_between(moved)):
                cuts, progress = moved, True
    if _between(cuts) == old or sizing.pages < pages_for(sizing.context):
        return None
    return layout_of(
        Splitter(profile, sizing, [(shard, range(layer_count)) for shard in order]), _between(cuts)
    )


def _between(cuts: Sequence[int]) -> Ranges:
    return tuple(range(start, end) if start < end else range(0) for start, end in pairwise(cuts))


def _merged_order(plan: Plan, target: Plan) -> list[str]:
    """The running order, with each stage that only `target` has placed after its predecessor there."""
    order = [stage.shard for stage in plan.stages]
    position = 0
    for stage in target.stages:
        if stage.shard not in order:
            order.insert(position, stage.shard)
        position = order.index(stage.shard) + 1
    return order


def _holding(plan: Plan, shards: Sequence[Candidate]) -> list[Candidate]:
    """As they will be once `plan` runs."""
    return [
        replace(shard, holds=frozenset(layers))
        for shard, layers in zip(shards, ranges_in(plan, shards), strict=True)
    ]
