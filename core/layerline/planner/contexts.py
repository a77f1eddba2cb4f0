"""Lists the contexts that a plan may have, and shortens an open one where its last tokens cost too much."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

from layerline.errors import LayerlineError
from layerline.models.profile import ModelProfile
from layerline.planner.cache_pools import for_sequences
from layerline.planner.candidate import Limits
from layerline.planner.layer_split import Splitter
from layerline.planner.step_sizes import AMPLE_STEP_TOKENS, STEPS_SHARE_OF_KV
from layerline.protocol.plan import DEFAULT_STEP_TOKENS, MAX_STEP_ACTIVATION_BYTES, Sizing, pages_for

MIN_DEFAULT_CONTEXT = 4096
# The MTP head may cost an open context up to half its length, but may not take it below this.
USEFUL_CONTEXT = 32768
_SHORTEST_FOR_STEPS = 16384  # Larger steps take no context below this.
_CONTEXT_GRAIN = 256
# Beyond a useful context, KV that pushes experts off the cards may add only this share to a token's time.
_LONG_CONTEXT_TOLERANCE = 0.15


def least_sizing(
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
    most = max(1, MAX_STEP_ACTIVATION_BYTES // (profile.wire_bytes or 1))
    step_tokens = min(limits.step_tokens or DEFAULT_STEP_TOKENS, most)
    sizing = Sizing(context=context, pages=pages, step_tokens=step_tokens, mtp=mtp)
    return for_sequences(profile, sizing, sequences)


def acceptable_contexts(profile: ModelProfile, limits: Limits) -> Sequence[int]:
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


def largest(values: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Returns the last of the rising `values` that fits, given that all smaller ones fit too."""
    fitting = bisect_left(values, True, key=lambda value: not fits(value))
    return values[fitting - 1] if fitting else None


def longest_cheap_context(
    contexts: Sequence[int], step_tokens: Sequence[int], least: Callable[[int, int], Splitter]
) -> int:
    """Returns the longest of these contexts, which all fit, that is about as fast as the first.

    It leaves room for the largest step that the first has room for, since a prompt's speed depends on that.
    """
    step = largest(step_tokens, lambda tokens: least(contexts[0], tokens).fits()) or step_tokens[0]

    def cost(context: int) -> float:
        splitter = least(context, step)
        return splitter.costs(splitter.best())[0] if splitter.fits() else math.inf

    tolerable = (1 + _LONG_CONTEXT_TOLERANCE) * cost(contexts[0])
    return largest(contexts, lambda context: cost(context) <= tolerable) or contexts[0]


def longest_with_large_steps(contexts: Sequence[int], sizing: Callable[[int], Sizing]) -> int:
    """Returns the last of these contexts, which all fit, or a slightly shorter one that gets larger steps.

    `sizing` gives the steps for a context.
    """
    longest = contexts[-1]
    floor = max(_SHORTEST_FOR_STEPS, (1 - STEPS_SHARE_OF_KV) * longest)
    shorter = [context for context in contexts if context >= floor] or [longest]

    def steps(context: int) -> tuple[int, int]:
        own = sizing(context)
        return own.step_rows, min(own.step_tokens, AMPLE_STEP_TOKENS)

    if steps(longest) >= (best := steps(shorter[0])):
        return longest
    return largest(shorter, lambda context: steps(context) >= best) or shorter[0]
