"""Makes plans that start from a running one: after a loss, for a better balance, and the steps between."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from layerline.errors import LayerlineError
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import Candidate, Limits, Objective
from layerline.planner.disk_room import has_disk_for_move
from layerline.planner.host_experts import can_host_experts, with_hosts, without_hosts
from layerline.planner.layer_split import Splitter
from layerline.planner.layout import Layout, layout_of, plan_layout
from layerline.planner.memory_model import MemoryModel
from layerline.planner.pinned_layers import arrange
from layerline.planner.split_search import Ranges
from layerline.planner.step_sizes import takes_larger_steps, with_default_steps
from layerline.protocol.plan import DEFAULT_STEP_TOKENS, Plan, Sizing

# A split this close to the best is not worth moving layers for: speeds are not measured more exactly.
_SLACK = 0.08

HostExperts = Mapping[tuple[str, ...], frozenset[int]]  # by the names of each stage


def ranges_in(plan: Plan, shards: Sequence[Candidate]) -> Ranges:
    """Returns the layers that each of the shards has in `plan`."""
    return tuple(
        layers.indices if (layers := plan.layers_of_stage(shard.names)) else range(0) for shard in shards
    )


def host_experts_in(plan: Plan) -> HostExperts:
    return {stage.names: frozenset(stage.host_experts) for stage in plan.stages}


def splitter_for(
    profile: ModelProfile, plan: Plan, shards: Sequence[Candidate], objective: Objective = "throughput"
) -> Splitter:
    """Returns a splitter that judges splits under the plan's sizing, and with its experts in host memory."""
    return _judge(profile, plan.sizing, shards, host_experts_in(plan), objective)


def _judge(
    profile: ModelProfile,
    sizing: Sizing,
    shards: Sequence[Candidate],
    host_experts: HostExperts,
    objective: Objective = "throughput",
) -> Splitter:
    anywhere = [(shard, range(len(profile.layers))) for shard in shards]
    return Splitter(profile, sizing, anywhere, objective, host_experts)


def replace_lost(
    profile: ModelProfile,
    plan: Plan,
    remaining: Sequence[Candidate],
    limits: Limits = Limits(),  # noqa: B008
) -> Layout:
    """Gives the layers of stages that are not in `remaining` to idle shards, or else to the survivors.

    The context stays, and the pools shrink only if no split holds all of them. Pools and steps give way
    before a plan gains experts in host memory. The context and the pool in `limits` do not count. Raises if
    nothing fits.
    """
    by_names = {shard.names: shard for shard in _with_held_layers(plan, remaining)}
    idle = [shard for shard in by_names.values() if not plan.layers_of_stage(shard.names)]
    lost = [stage.names for stage in plan.stages if stage.names not in by_names]
    order: list[Candidate] = []
    for stage in plan.stages:
        if stage.names in by_names:
            order.append(by_names[stage.names])
        else:
            order += idle[lost.index(stage.names) :: len(lost)]
    choose = partial(Splitter.least_disruptive, busy={stage.names for stage in plan.stages})
    order = order if lost else order + idle
    sizing = plan.sizing if profile.window else plan.sizing.model_copy(update={"window_pages": 0})
    hosting = plan.has_host_experts and can_host_experts(profile, order)
    shards, modest = (with_hosts if hosting else without_hosts)(order), with_default_steps(sizing, limits)
    for steps in dict.fromkeys((sizing, modest)) if order else ():
        if (whole := Splitter(profile, steps, arrange(shards, profile), limits.objective)).fits():
            ranges = choose(whole)
            if steps == modest or takes_larger_steps(whole, ranges):
                return layout_of(whole, ranges)
    layout = plan_layout(profile, order, limits_of(plan, limits), choose, sizing.pages, slack=math.inf)
    return _with_numbering_of(plan, profile, layout)


def limits_of(plan: Plan, limits: Limits) -> Limits:
    """Returns the limits that keep a plan's context and any chosen step, and leave its pool's size open."""
    tokens: int | None = with_default_steps(plan.sizing, limits).step_tokens
    if tokens == DEFAULT_STEP_TOKENS and not limits.step_tokens:
        tokens = None
    return limits.model_copy(
        update={"context": plan.sizing.context, "step_tokens": tokens, "cache_tokens": None}
    )


def spread(
    profile: ModelProfile,
    plan: Plan,
    shards: Sequence[Candidate],
    limits: Limits,
    most_pages: int | None = None,
) -> Layout:
    """Returns the best split that keeps the pipeline's order, with the newcomers where they disturb least.

    Raises if the model fits in no such order.
    """
    by_names = {shard.names: shard for shard in _with_held_layers(plan, shards)}
    pipeline = [by_names.pop(stage.names) for stage in plan.stages if stage.names in by_names]
    newcomers = list(by_names.values())
    choose = partial(Splitter.best, slack=_SLACK)
    layouts, refusals = [], []
    for position in reversed(range(len(pipeline) + 1)) if newcomers else [0]:
        order = [*pipeline[:position], *newcomers, *pipeline[position:]]
        try:
            layout = plan_layout(profile, order, limits, choose, most_pages, _SLACK)
            layouts.append(_with_numbering_of(plan, profile, layout))
        except LayerlineError as refusal:
            refusals.append(refusal)
    if not layouts:
        raise refusals[0]
    if any(not (layout.has_host_experts or layout.uses_cpu_shard) for layout in layouts):
        # An order in which the cards hold everything is never given up for a context that needs their hosts.
        layouts = [layout for layout in layouts if not layout.has_host_experts]
    # A layout has the MTP head only if that is worth what it costs of the context.
    reaches = [(one.sizing.mtp, one.sizing.context + one.context_given_up) for one in layouts]
    layouts = [layout for layout, reach in zip(layouts, reaches, strict=True) if reach == max(reaches)]
    for rank in range(len(layouts[0].costs)):
        good_enough = min(layout.costs[rank] for layout in layouts) * (1 + _SLACK)
        layouts = [layout for layout in layouts if layout.costs[rank] <= good_enough]
    if limits.objective == "latency":
        return min(layouts, key=lambda one: (sum(bool(p.layers) for p in one.placements), one.moved_bytes))
    return min(layouts, key=lambda one: one.moved_bytes)


def step_towards(
    profile: ModelProfile, plan: Plan, target: Plan, shards: Sequence[Candidate]
) -> Layout | None:
    """Returns the split nearest to `target` for which each shard has room beside its layers in `plan`.

    Returns None if not even one layer can move while `plan` serves.
    """
    by_names = {shard.names: shard for shard in shards}
    order = [by_names[name] for name in _merged_order(plan, target)]
    old, wanted_ranges = ranges_in(plan, order), ranges_in(target, order)
    pools = target.sizing.within(plan.sizing)
    before, after = (
        {s.names: host_experts_in(p).get(s.names, frozenset()) for s in order} for p in (plan, target)
    )
    # On the way, experts only leave the cards, which makes room there. They come back in the last step.
    meanwhile = {names: before[names] | after[names] for names in before}
    if bool(plan.sizing.window_pages) != bool(pools.window_pages):
        # KV cannot be copied between two numberings of its pages, so those change before any layer moves.
        in_place = _judge(profile, _interim(pools, plan), order, before)
        return layout_of(in_place, old) if in_place.holds(old) else None
    memory = MemoryModel(profile, pools)

    def has_room(new: Ranges, on_host: HostExperts = meanwhile) -> bool:
        in_memory = _has_room(memory, order, (old, before), (new, on_host))
        return in_memory and has_disk_for_move(profile, order, old, new)

    if has_room(wanted_ranges, after):
        return layout_of(splitter_for(profile, target, order), wanted_ranges)

    owners, wanted_owners = (
        [i for i, layers in enumerate(ranges) for _ in layers] for ranges in (old, wanted_ranges)
    )
    if any(a.stop > b.start for a, b in pairwise(filter(None, wanted_ranges))):
        return None  # the stages change places
    earlier = None
    while owners != earlier:
        earlier = owners
        for start, end in [(a, b) for a, b in pairwise(profile.cuts) if owners[a] != wanted_owners[a]]:
            moved = [*owners[:start], *wanted_owners[start:end], *owners[end:]]
            if moved == sorted(moved) and has_room(_ranges_of(moved, len(order))):
                owners = moved
    ranges = _ranges_of(owners, len(order))
    if ranges == old:
        return None
    return layout_of(_judge(profile, _interim(pools, plan), order, meanwhile), ranges)


def _interim(pools: Sizing, plan: Plan) -> Sizing:
    """Returns the sizing for a step on the way from `plan`, which asks for no more than that does."""
    return pools.model_copy(update={"context": min(plan.sizing.context, pools.context)})


def _with_numbering_of(plan: Plan, profile: ModelProfile, layout: Layout) -> Layout:
    """Keeps the window pool of `plan` even where it saves nothing, since giving it up costs a recompute."""
    sizing = layout.sizing
    if sizing.window_pages or not (plan.sizing.window_pages and profile.window):
        return layout
    return replace(layout, sizing=sizing.model_copy(update={"window_pages": sizing.pages}))


def _has_room(
    memory: MemoryModel,
    shards: Sequence[Candidate],
    old: tuple[Ranges, HostExperts],
    new: tuple[Ranges, HostExperts],
) -> bool:
    """Whether the shards can hold their old and new layers at once.

    A shard that only sheds layers needs no room, but what it holds may fill memory that it shares. Experts
    that change sides leave the card before others come to it, so only the host has both.
    """
    # A host's room is all that its GPUs' experts and its CPU shards have, so it replaces their shares.
    hosts = {s.host.pool: s.host.pool_room for s in shards if s.host and (old[1][s.names] or new[1][s.names])}
    spare: Counter[Hashable] = Counter(hosts)
    growing = set()
    for shard, before, after in zip(shards, old[0], new[0], strict=True):
        pool = shard.memory_pool or shard.name
        was, will_be = old[1][shard.names].intersection(before), new[1][shard.names].intersection(after)
        workspace = memory.workspace(max(before.stop, after.stop), shard.backend, shard.threads)
        taken = memory.overlap(before, after) - memory.off_card(will_be | was.difference(after)) + workspace
        spare[pool] += (pool not in hosts) * (shard.capacity - shard.process) - taken
        if (after and (after.start < before.start or after.stop > before.stop)) or (was - will_be) & {*after}:
            growing.add(pool)
        if shard.host and (was or will_be):
            spare[shard.host.pool] -= memory.on_host(was | will_be, shard.host.threads)
            if will_be - was:
                growing.add(shard.host.pool)
    return all(spare[pool] >= 0 for pool in growing)


def _ranges_of(owners: Sequence[int], shards: int) -> Ranges:
    """Turns the index of each layer's shard into each shard's range of layers."""
    return tuple(range(bisect_left(owners, i), bisect_right(owners, i)) or range(0) for i in range(shards))


def _merged_order(plan: Plan, target: Plan) -> list[tuple[str, ...]]:
    """Returns the running order, with each stage that only `target` has put after its predecessor there."""
    order = [stage.names for stage in plan.stages]
    position = 0
    for stage in target.stages:
        if stage.names not in order:
            order.insert(position, stage.names)
        position = order.index(stage.names) + 1
    return order


def _with_held_layers(plan: Plan, shards: Sequence[Candidate]) -> list[Candidate]:
    """Returns the shards with `holds` set to what they will hold once `plan` runs."""
    on_host = host_experts_in(plan)
    return [
        replace(shard, holds=frozenset(layers), holds_on_host=on_host.get(shard.names, frozenset()))
        for shard, layers in zip(shards, ranges_in(plan, shards), strict=True)
    ]
