"""Chooses the context, the split and the KV pool, in that order, or says why nothing fits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from layerline.errors import LayerlineError
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate, Limits
from layerline.planner.layer_split import Splitter
from layerline.planner.memory_model import headroom
from layerline.planner.pinned_layers import arrange
from layerline.planner.split_search import Ranges
from layerline.protocol.plan import PAGE_TOKENS, LayerRange, MemoryEstimate, Sizing, pages_for
from layerline.quantity import format_bytes

MIN_DEFAULT_CONTEXT = 4096
_CONTEXT_GRAIN = 256
_DEFAULT_POOL_CONTEXTS = 4


@dataclass(frozen=True)
class Placement:
    """The layers that one shard is given, if any, and what they cost it in memory and time."""

    shard: Candidate
    layers: LayerRange | None
    memory: MemoryEstimate | None
    seconds: float = 0.0  # for a step of one token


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
    """Lays the model out with the largest context that fits, and then the largest pool that its split holds.

    `choose` picks the split, and `most_pages` caps a pool whose size the limits leave open. Raises
    `ModelDoesNotFit`, or `InvalidSpec` or `InvalidLayers` if the limits or the pinned layers are at fault.
    """
    if not candidates:
        raise LayerlineError("ModelDoesNotFit", "there is no shard to run the model")
    arranged = arrange(candidates, len(profile.layers))

    def splitter(context: int, pages: int | None = None) -> Splitter:
        pages = pages or pages_for(limits.cache_tokens or context)
        sizing = Sizing(context=context, pages=pages, step_tokens=limits.step_tokens)
        return Splitter(profile, sizing, arranged, limits.objective)

    contexts = _contexts(profile, limits)
    context = _largest(contexts, lambda tokens: splitter(tokens).fits())
    if context is None:
        smaller = range(PAGE_TOKENS, limits.cache_tokens or contexts[0], PAGE_TOKENS)
        possible = _largest(smaller, lambda size: splitter(min(size, contexts[0]), pages_for(size)).fits())
        raise _refusal(splitter(contexts[0]), candidates, possible)

    tightest = splitter(context)
    ranges = choose(tightest)
    least = tightest.sizing.pages
    most = least if limits.cache_tokens else max(least, most_pages or _DEFAULT_POOL_CONTEXTS * least)
    pages = _largest(range(least, most + 1), lambda count: splitter(context, count).holds(ranges))
    return layout_of(splitter(context, pages), ranges)


def fits(profile: ModelProfile, candidates: Sequence[Candidate], limits: Limits) -> bool:
    """Whether `plan_layout` would find room, at a fraction of its cost. Raises for any other refusal."""
    arranged, context = arrange(candidates, len(profile.layers)), _contexts(profile, limits)[0]
    pages = pages_for(limits.cache_tokens or context)
    return Splitter(
        profile, Sizing(context=context, pages=pages, step_tokens=limits.step_tokens), arranged
    ).fits()


def layout_of(splitter: Splitter, ranges: Ranges) -> Layout:
    """Returns the layout for a split that has been chosen."""
    placements = tuple(
        Placement(
            shard, LayerRange(start=r.start, end=r.stop), splitter.estimate(shard, r.start, r.stop), seconds
        )
        if r
        else Placement(shard, None, None)
        for shard, r, seconds in zip(splitter.shards, ranges, splitter.seconds(ranges), strict=True)
    )
    return Layout(splitter.sizing, placements, splitter.costs(ranges), splitter.moved_bytes(ranges))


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


def _refusal(splitter: Splitter, shards: Sequence[Candidate], possible: int | None) -> LayerlineError:
    """Returns an error that says what would make the model fit.

    `possible` is the largest KV cache, in tokens, that the shards have room for.
    """
    missing, ranges = splitter.closest()
    used, tokens = splitter.stages(ranges), splitter.sizing.pages * PAGE_TOKENS
    needed = sum(splitter.estimate(*stage).total for stage in used)
    additions = " and ".join(
        f"{_memory_to_add(excess)} more on {stage[0].display_name}"
        for stage in used
        if (excess := splitter.excess(*stage))
    )
    # A shard whose size is not known counts with what it is given.
    available = sum(max(0, shard.capacity) for shard in shards if shard.capacity < UNKNOWN_CAPACITY)
    available += sum(splitter.estimate(*s).total for s in used if s[0].capacity >= UNKNOWN_CAPACITY)
    smaller = "a KV cache" if possible and possible > splitter.sizing.context else "a context and KV cache"
    return LayerlineError(
        "ModelDoesNotFit",
        f"the model does not fit: with {tokens:,} tokens of KV cache it needs {format_bytes(needed)}, "
        f"the shards have {format_bytes(available)} available, "
        f"and in whole layers {format_bytes(missing)} are missing. It would fit with {additions}"
        + (f", or with {smaller} of {possible:,} tokens" if possible else ""),
    )


def _memory_to_add(excess: int) -> str:
    """Formats what a user must add to a memory limit. It allows for headroom, and is rounded up."""
    count = excess + headroom(2 * excess) - headroom(0) + 1
    tenth = 1024 ** ((count.bit_length() - 1) // 10) / 10
    return format_bytes(math.ceil(math.ceil(count / tenth) * tenth))
