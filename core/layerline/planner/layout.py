"""Chooses the context, the split and the pools, in that order, or says why nothing fits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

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
from layerline.planner.disk_room import lack_room_for_tables, no_disk_error
from layerline.planner.layer_split import Splitter
from layerline.planner.memory_model import headroom
from layerline.planner.pinned_layers import arrange
from layerline.planner.split_search import Ranges
from layerline.protocol.plan import (
    MAX_STEP_ACTIVATION_BYTES,
    PAGE_TOKENS,
    LayerRange,
    MemoryEstimate,
    Sizing,
    pages_for,
)
from layerline.quantity import format_bytes

MIN_DEFAULT_CONTEXT = 4096
# The MTP head may cost an open context up to half its length, but may not take it below this.
USEFUL_CONTEXT = 32768
_CONTEXT_GRAIN = 256
_DEFAULT_POOL_CONTEXTS = 4


@dataclass(frozen=True)
class Placement:
    """The layers that one shard is given, if any, and what they cost it in memory and time."""

    shard: Candidate
    layers: LayerRange | None
    memory: MemoryEstimate | None
    seconds: float = 0.0  # for a step of one token
    disk_bytes: int = 0  # of the layers' n-gram tables


@dataclass(frozen=True)
class Layout:
    """The planner's result. The control loop turns it into a `Plan` by adding the model and the addresses."""

    sizing: Sizing
    placements: tuple[Placement, ...]  # in the pipeline's order
    costs: tuple[int, ...]  # what the objective minimises, the most important cost first
    moved_bytes: int


def plan_layout(
    profile: ModelProfile,
    candidates: Sequence[Candidate],
    limits: Limits,
    choose: Callable[[Splitter], Ranges] = Splitter.best,
    most_pages: int | None = None,
) -> Layout:
    """Lays the model out with the largest context that fits, and then the largest pools that its split holds.

    A context that the limits leave open must have room for several sequences' windows and recurrent state.
    Any MTP head is left out if it does not fit beside those, or would cost too much of the context.
    `choose` picks the split, and `most_pages` caps a pool whose size the limits leave open. Raises
    `ModelDoesNotFit`, or `InvalidSpec` or `InvalidLayers` if the limits or the pinned layers are at fault.
    """
    if not candidates:
        raise LayerlineError("ModelDoesNotFit", "there is no shard to run the model")
    splitter = partial(Splitter, profile, arranged=arrange(candidates, profile), objective=limits.objective)

    def least(context: int, sequences: int = 1, tokens: int | None = None, *, mtp: bool = False) -> Splitter:
        return splitter(_least_sizing(profile, limits, context, sequences, tokens, mtp=mtp))

    contexts = _contexts(profile, limits)
    several = min(limits.sequences, DEFAULT_SEQUENCES) if profile.window or profile.recurrent else 1
    sequences = _largest(range(1, several + 1), lambda count: least(contexts[0], count).fits())
    if sequences is None and lack_room_for_tables(profile, candidates):
        # This raises the refusal for want of memory, if that is lacking too.
        unbounded = plan_layout(profile, [replace(c, disk=UNKNOWN_CAPACITY) for c in candidates], limits)
        stages = {
            placed.shard.name: placed.layers.indices for placed in unbounded.placements if placed.layers
        }
        raise no_disk_error(profile, candidates, stages)
    if sequences is None:
        smaller = range(PAGE_TOKENS, limits.cache_tokens or contexts[0], PAGE_TOKENS)
        possible = _largest(smaller, lambda size: least(min(size, contexts[0]), tokens=size).fits())
        raise _refusal(profile, least(contexts[0]), candidates, possible)
    context = _largest(contexts[1:], lambda tokens: least(tokens, sequences).fits()) or contexts[0]
    with_mtp = None
    if profile.mtp:
        shortest = min(context, max(USEFUL_CONTEXT, context // 2))
        acceptable = [tokens for tokens in contexts if shortest <= tokens <= context]
        with_mtp = _largest(acceptable, lambda tokens: least(tokens, sequences, mtp=True).fits())

    tightest = least(with_mtp or context, sequences, mtp=bool(with_mtp))
    ranges, low = choose(tightest), tightest.sizing
    most = (
        low.pages if limits.cache_tokens else max(low.pages, most_pages or _DEFAULT_POOL_CONTEXTS * low.pages)
    )
    high = ample(profile, low.model_copy(update={"pages": most}), limits.sequences, sum(map(bool, ranges)))
    grades = grades_between(low, high)

    def grown(grade: int) -> Splitter:
        sizing = between(low, high, grade, grades)
        # A small KV pool may have been all that bounded the windows, which must then grow as fast as it does.
        windows = max(sizing.window_pages, for_sequences(profile, sizing, sequences).window_pages)
        return splitter(without_idle_window_pool(sizing.model_copy(update={"window_pages": windows})))

    return layout_of(grown(_largest(range(grades + 1), lambda n: grown(n).holds(ranges)) or 0), ranges)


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
    arranged, context = arrange(candidates, profile), _contexts(profile, limits)[0]
    return Splitter(profile, _least_sizing(profile, limits, context, sequences, mtp=mtp), arranged).fits()


def layout_of(splitter: Splitter, ranges: Ranges) -> Layout:
    """Returns the layout for a split that has been chosen."""
    placements = tuple(
        Placement(
            shard,
            LayerRange(start=r.start, end=r.stop),
            splitter.estimate(shard, r.start, r.stop),
            seconds,
            splitter.disk_bytes(r),
        )
        if r
        else Placement(shard, None, None)
        for shard, r, seconds in zip(splitter.shards, ranges, splitter.seconds(ranges), strict=True)
    )
    return Layout(splitter.sizing, placements, splitter.costs(ranges), splitter.moved_bytes(ranges))


def _least_sizing(
    profile: ModelProfile,
    limits: Limits,
    context: int,
    sequences: int,
    tokens: int | None = None,
    *,
    mtp: bool,
) -> Sizing:
    """Returns the smallest pools for a context and so many sequences. `tokens` overrides `cache_tokens`."""
    pages = pages_for(tokens or limits.cache_tokens or context)
    step_tokens = min(limits.step_tokens, max(1, MAX_STEP_ACTIVATION_BYTES // (profile.wire_bytes or 1)))
    sizing = Sizing(context=context, pages=pages, step_tokens=step_tokens, mtp=mtp)
    return for_sequences(profile, sizing, sequences)


def _contexts(profile: ModelProfile, limits: Limits) -> Sequence[int]:
    """Returns the contexts that would be acceptable, smallest first. Raises if the limits contradict."""
    if limits.context is None:
        most = min(profile.context, limits.cache_tokens or profile.context)
        # Huge contexts get a coarser grain, so that the list stays short whatever the file claims.
        grain = _CONTEXT_GRAIN * max(1, most >> 20)
        return [*range(min(most, MIN_DEFAULT_CONTEXT), most, grain), most]
    if limits.context > profile.context:
        raise LayerlineError(
            "InvalidSpec",
            f"a context of {limits.context:,} tokens is more than the model's own {profile.context:,}",
        )
    if limits.cache_tokens and limits.cache_tokens < limits.context:
        raise LayerlineError(
            "InvalidSpec",
            f"a KV pool of {limits.cache_tokens:,} tokens cannot hold a context of {limits.context:,}",
        )
    return [limits.context]


def _largest(values: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Returns the last of the rising `values` that fits, given that all smaller ones fit too."""
    fitting = bisect_left(values, True, key=lambda value: not fits(value))
    return values[fitting - 1] if fitting else None


def _refusal(
    profile: ModelProfile, splitter: Splitter, shards: Sequence[Candidate], possible: int | None
) -> LayerlineError:
    """Returns an error that says what would make the model fit.

    `possible` is the largest KV cache, in tokens, that the shards have room for.
    """
    missing, ranges = splitter.closest()
    used, tokens = splitter.stages(ranges), splitter.sizing.pages * PAGE_TOKENS
    needed = sum(splitter.estimate(*stage).total for stage in used)
    lacking = {stage[0].display_name: excess for stage in used if (excess := splitter.excess(*stage))}
    # Where several shards are full, the closest split heaps the rest on one, which is no use as advice.
    if len(lacking) > 1 and (each := splitter.least_on_each()) < max(lacking.values()):
        lacking = {"each shard": each}
    additions = " and ".join(f"{_memory_to_add(excess)} more on {name}" for name, excess in lacking.items())
    # A shard whose size is not known counts with what it is given.
    available = sum(max(0, shard.capacity) for shard in shards if shard.capacity < UNKNOWN_CAPACITY)
    available += sum(splitter.estimate(*s).total for s in used if s[0].capacity >= UNKNOWN_CAPACITY)
    smaller = "a KV cache" if possible and possible > splitter.sizing.context else "a context and KV cache"
    state = f" and {slots} slots of recurrent state" if (slots := splitter.sizing.state_slots) else ""
    blocks = " and ".join(f"{block.start}-{block.stop - 1}" for block in profile.shared_blocks)
    return LayerlineError(
        "ModelDoesNotFit",
        f"the model does not fit: with {tokens:,} tokens of KV cache{state} it needs {format_bytes(needed)}, "
        f"the shards have {format_bytes(available)} available, "
        f"and in whole layers {format_bytes(missing)} are missing. It would fit with {additions}"
        + (f", or with {smaller} of {possible:,} tokens" if possible else "")
        + (f". Layers {blocks} share a KV cache, and cannot be divided between shards" if blocks else ""),
    )


def _memory_to_add(excess: int) -> str:
    """Formats what a user must add to a memory limit. It allows for headroom, and is rounded up."""
    count = excess + headroom(2 * excess) - headroom(0) + 1
    tenth = 1024 ** ((count.bit_length() - 1) // 10) / 10
    return format_bytes(math.ceil(math.ceil(count / tenth) * tenth))
