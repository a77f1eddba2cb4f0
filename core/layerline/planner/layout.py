"""Chooses the context, the split, the steps and the pools, in that order, or says why nothing fits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from layerline.errors import LayerlineError
from layerline.models.profile import ModelProfile
from layerline.planner.cache_pools import (
    ample,
    between,
    for_sequences,
    grades_between,
    without_idle_window_pool,
)
from layerline.planner.candidate import DEFAULT_SEQUENCES, UNKNOWN_CAPACITY, Candidate, Limits
from layerline.planner.contexts import (
    USEFUL_CONTEXT,
    acceptable_contexts,
    largest,
    least_sizing,
    longest_cheap_context,
    longest_with_large_steps,
)
from layerline.planner.disk_room import lack_room_for_tables, no_disk_error
from layerline.planner.host_experts import can_host_experts, with_hosts, without_hosts
from layerline.planner.layer_split import Splitter
from layerline.planner.pinned_layers import arrange
from layerline.planner.refusals import memory_to_add, no_memory_error
from layerline.planner.split_search import Ranges
from layerline.planner.step_sizes import step_token_choices, with_larger_steps, with_room_for_steps
from layerline.protocol.plan import (
    DEFAULT_STEP_ROWS,
    PAGE_TOKENS,
    LayerRange,
    MemoryEstimate,
    Sizing,
    pages_for,
)

_DEFAULT_POOL_CONTEXTS = 4
# Where a step has more than the default rows, the KV pool may grow to so many tokens for each.
_POOL_TOKENS_PER_ROW = 2048
_HOST_ADVICE_GRAIN = 64 << 20


@dataclass(frozen=True)
class Placement:
    """The layers that one shard is given, if any, and what they cost it in memory and time."""

    shard: Candidate
    layers: LayerRange | None
    memory: MemoryEstimate | None
    seconds: float = 0.0  # for a step of one token
    disk_bytes: int = 0  # of the layers' n-gram tables
    host_experts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Layout:
    """The planner's result. The control loop turns it into a `Plan` by adding the model and the addresses."""

    sizing: Sizing
    placements: tuple[Placement, ...]  # in the pipeline's order
    costs: tuple[int, ...]  # what the objective minimises, the most important cost first
    moved_bytes: int
    context_given_up: int = 0  # for larger steps

    @property
    def has_host_experts(self) -> bool:
        return any(placed.host_experts for placed in self.placements)

    @property
    def uses_cpu_shard(self) -> bool:
        return any(placed.layers and placed.shard.device == "cpu" for placed in self.placements)


def plan_layout(
    profile: ModelProfile,
    candidates: Sequence[Candidate],
    limits: Limits,
    choose: Callable[[Splitter], Ranges] = Splitter.best,
    most_pages: int | None = None,
    slack: float = 0.0,
) -> Layout:
    """Lays the model out with the largest context that fits, and then the largest pools that its split holds.

    A context that the limits leave open must have room for several sequences' windows and recurrent state.
    Any MTP head is left out if it does not fit beside those, or would cost too much of the context. On GPUs
    such a context gives a little way to larger steps.
    `choose` picks the split, and `most_pages` caps a pool whose size the limits leave open. Raises
    `ModelDoesNotFit`, or `InvalidSpec` or `InvalidLayers` if the limits or the pinned layers are at fault.

    Experts go to host memory only if nothing else fits, or if that beats giving whole layers to a CPU. Within
    the share `slack` of each other's cost, the way that moves fewer bytes wins.
    """
    if not candidates:
        raise LayerlineError("ModelDoesNotFit", "there is no shard to run the model")
    lay_out = partial(_lay_out, profile, choose=choose, most_pages=most_pages, urgent=slack == math.inf)
    plain = without_hosts(candidates)
    if not can_host_experts(profile, candidates):
        return lay_out(plain, limits)
    hosted = with_hosts(candidates)
    try:
        whole = lay_out(plain, limits)
    except LayerlineError as refusal:
        if refusal.reason != "ModelDoesNotFit":
            raise
        if _fits(profile, hosted, limits):
            return lay_out(hosted, limits)
        raise LayerlineError(refusal.reason, f"{refusal}{_host_advice(profile, hosted, limits)}") from None

    def of_context(layout: Layout) -> Limits:
        return limits.model_copy(update={"context": layout.sizing.context})

    cards = [replace(shard, capacity=0) if shard.device == "cpu" else shard for shard in plain]
    if not whole.uses_cpu_shard or _fits(profile, cards, of_context(whole)):
        return whole
    if limits.context is None and _fits(profile, hosted, limits):
        # Whole layers on a CPU may allow a context whose KV no card holds, which must not rule experts out.
        alone = lay_out(hosted, limits)
        useful = alone.sizing.context >= min(whole.sizing.context, USEFUL_CONTEXT)
        if useful and not alone.uses_cpu_shard and _beats(alone, whole, slack):
            if not _fits(profile, plain, of_context(alone)):
                return alone
            whole = lay_out(plain, of_context(alone))
    if not _fits(profile, hosted, of_context(whole)):
        return whole
    rival = lay_out(hosted, of_context(whole))
    return rival if _beats(rival, whole, slack) else whole


def _beats(hosted: Layout, whole: Layout, slack: float) -> bool:
    """Whether a layout has experts in host memory, and is better than one with whole layers."""
    close = all(max(pair) <= (1 + slack) * min(pair) for pair in zip(hosted.costs, whole.costs, strict=True))
    own, other = ((close * layout.moved_bytes, layout.costs) for layout in (hosted, whole))
    return hosted.has_host_experts and own < other


def _host_advice(profile: ModelProfile, hosted: Sequence[Candidate], limits: Limits) -> str:
    """Returns a sentence on the host memory that would make the model fit, or nothing if none would."""

    def suffices(more: int) -> bool:
        hosts = (s.host and replace(s.host, capacity=s.host.capacity + more) for s in hosted)
        return _fits(profile, [replace(s, host=host) for s, host in zip(hosted, hosts, strict=True)], limits)

    if not suffices(UNKNOWN_CAPACITY):
        return ""
    most = 2 * sum(layer.host_bytes for layer in profile.layers) + (8 << 30)
    sizes = range(_HOST_ADVICE_GRAIN, most, _HOST_ADVICE_GRAIN)
    more = sizes[min(bisect_left(sizes, True, key=suffices), len(sizes) - 1)]
    return (
        f". With routed experts in host memory, it would fit with {memory_to_add(more)} more of that for "
        "each GPU, which in a pod comes from its memory request"
    )


def _lay_out(
    profile: ModelProfile,
    candidates: Sequence[Candidate],
    limits: Limits,
    choose: Callable[[Splitter], Ranges],
    most_pages: int | None,
    urgent: bool,
) -> Layout:
    """Does the work of `plan_layout`, for shards that are either `with_hosts` or `without_hosts`.

    If it is `urgent`, as after a loss, no layer moves for the sake of larger steps.
    """
    splitter = partial(Splitter, profile, arranged=arrange(candidates, profile), objective=limits.objective)

    def least(context: int, sequences: int = 1, tokens: int | None = None, *, mtp: bool = False) -> Splitter:
        return splitter(least_sizing(profile, limits, context, sequences, tokens, mtp=mtp))

    contexts = acceptable_contexts(profile, limits)
    several = min(limits.sequences, DEFAULT_SEQUENCES) if profile.window or profile.recurrent else 1
    sequences = largest(range(1, several + 1), lambda count: least(contexts[0], count).fits())
    if sequences is None and lack_room_for_tables(profile, candidates):
        # This raises the refusal for want of memory, if that is lacking too.
        unbounded = plan_layout(profile, [replace(c, disk=UNKNOWN_CAPACITY) for c in candidates], limits)
        stages = {
            placed.shard.name: placed.layers.indices for placed in unbounded.placements if placed.layers
        }
        raise no_disk_error(profile, candidates, stages)
    if sequences is None:
        smaller = range(PAGE_TOKENS, limits.cache_tokens or contexts[0], PAGE_TOKENS)
        possible = largest(smaller, lambda size: least(min(size, contexts[0]), tokens=size).fits())
        raise no_memory_error(profile, least(contexts[0]), candidates, possible)
    context = largest(contexts[1:], lambda tokens: least(tokens, sequences).fits()) or contexts[0]
    longer = [tokens for tokens in contexts if USEFUL_CONTEXT <= tokens <= context]
    if longer[1:] and any(shard.host for shard in candidates):

        def with_step(context: int, step_tokens: int) -> Splitter:
            stepped = limits.model_copy(update={"step_tokens": step_tokens})
            return splitter(least_sizing(profile, stepped, context, sequences, mtp=False))

        context = longest_cheap_context(
            longer,
            step_token_choices(profile, limits, sum(shard.capacity > 0 for shard in candidates)),
            with_step,
        )
    with_mtp = None
    if profile.mtp:
        shortest = min(context, max(USEFUL_CONTEXT, context // 2))
        acceptable = [tokens for tokens in contexts if shortest <= tokens <= context]
        with_mtp = largest(acceptable, lambda tokens: least(tokens, sequences, mtp=True).fits())

    def resized(sizing: Sizing) -> Splitter:
        return splitter(for_sequences(profile, sizing, sequences))

    @cache
    def split(context: int) -> tuple[Splitter, Ranges]:
        tightest = least(context, sequences, mtp=bool(with_mtp))
        ranges = choose(tightest)
        if not urgent:
            ranges = with_room_for_steps(profile, tightest, ranges, limits, resized, choose)
        return with_larger_steps(profile, tightest, ranges, limits, resized), ranges

    context = longest = with_mtp or context
    # A shorter context frees nothing in a pool of a given size. With hosts, it has left room already.
    if not limits.cache_tokens and any(shard.large_steps and not shard.host for shard in candidates):
        fitting = [tokens for tokens in contexts if tokens <= longest]
        context = longest_with_large_steps(fitting, lambda tokens: split(tokens)[0].sizing)
    stepped, ranges = split(context)
    # The pools take only the room that is left, and push no further experts off the cards.
    host_experts = {stage[0].names: stepped.host_experts(*stage) for stage in stepped.stages(ranges)}
    splitter, low = partial(splitter, host_experts=host_experts), stepped.sizing
    crowd, most = 0, _DEFAULT_POOL_CONTEXTS * low.pages
    if low.step_rows > DEFAULT_STEP_ROWS:
        crowd = min(limits.batch_size or low.step_rows, low.step_rows)
        most = max(most, crowd * pages_for(min(low.context, _POOL_TOKENS_PER_ROW)))
    most = low.pages if limits.cache_tokens else max(low.pages, most_pages or most)
    high = ample(
        profile, low.model_copy(update={"pages": most}), limits.sequences, sum(map(bool, ranges)), crowd
    )
    grades = grades_between(low, high)

    def grown(grade: int) -> Splitter:
        sizing = between(low, high, grade, grades)
        # A small KV pool may have been all that bounded the windows, which must then grow as fast as it does.
        windows = max(sizing.window_pages, for_sequences(profile, sizing, sequences).window_pages)
        return splitter(without_idle_window_pool(sizing.model_copy(update={"window_pages": windows})))

    layout = layout_of(grown(largest(range(grades + 1), lambda n: grown(n).holds(ranges)) or 0), ranges)
    return replace(layout, context_given_up=longest - context)


def fits(
    profile: ModelProfile,
    candidates: Sequence[Candidate],
    limits: Limits,
    sequences: int = 1,
    *,
    mtp: bool = False,
) -> bool:
    """Whether `plan_layout` would find room, at a fraction of its cost. Raises for any other refusal.

    With `sequences`, the room must be enough for so many to run at once, and with `mtp` for any MTP head.
    """
    return _fits(profile, without_hosts(candidates), limits, sequences, mtp=mtp) or (
        can_host_experts(profile, candidates)
        and _fits(profile, with_hosts(candidates), limits, sequences, mtp=mtp)
    )


def _fits(
    profile: ModelProfile,
    candidates: Sequence[Candidate],
    limits: Limits,
    sequences: int = 1,
    *,
    mtp: bool = False,
) -> bool:
    arranged, context = arrange(candidates, profile), acceptable_contexts(profile, limits)[0]
    return Splitter(profile, least_sizing(profile, limits, context, sequences, mtp=mtp), arranged).fits()


def layout_of(splitter: Splitter, ranges: Ranges) -> Layout:
    """Returns the layout for a split that has been chosen."""
    placements = tuple(
        Placement(
            shard,
            LayerRange(start=r.start, end=r.stop),
            splitter.estimate(shard, r.start, r.stop),
            seconds,
            splitter.disk_bytes(r),
            splitter.host_experts(shard, r.start, r.stop),
        )
        if r
        else Placement(shard, None, None)
        for shard, r, seconds in zip(splitter.shards, ranges, splitter.seconds(ranges), strict=True)
    )
    return Layout(splitter.sizing, placements, splitter.costs(ranges), splitter.moved_bytes(ranges))
