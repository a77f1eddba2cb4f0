"""Decides where later requests should be able to resume a prompt, and which prompts wait for another's work.

With full attention alone, a hit may end at any page. With a window pool or recurrent state it may end only
where the window's pages or a checkpoint were kept, which the groups do at a sequence's `resume_points`.
"""

from collections.abc import Iterable
from itertools import islice

from layerline.protocol.plan import PAGE_TOKENS
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.sequence.sequence import Awaited, Sequence

# A chat's next turn renders the generation prompt differently, so it may not share this many last tokens.
_UNSTABLE_TOKENS = 8
# A checkpoint may cost a step of its own, so it must spare this many tokens: of a prefix that is known to be
# shared, and of a prompt that only may be continued.
_MIN_SHARED_TOKENS = 32
_MIN_PROMPT_TOKENS = 64
_MAX_WAITING_COMPARED = 64


def plan_prompt(
    sequence: Sequence,
    num_matched_pages: int,
    earlier: Iterable[Sequence],
    waiting: Iterable[Sequence],
    *,
    recurrent: bool,
) -> None:
    """Makes a prompt that has had no chunk wait for one of `earlier`, or else sets its resume points.

    `num_matched_pages` of its full pages are in the prefix cache, which may be more than it could skip.
    Those `waiting` for admission may have room only if they can share its start.
    """
    sequence.awaited, start = None, sequence.num_scheduled_tokens
    if not sequence.uses_prefix_cache:
        return
    limit = _stable_length(len(sequence.tokens))
    branch, shared = min(limit, num_matched_pages * PAGE_TOKENS), start + _MIN_SHARED_TOKENS - PAGE_TOKENS
    for other in earlier:
        if position := _shared_length(sequence, other, shared):
            branch = max(branch, position)
            if sequence.may_skip_cached and _will_keep(other, position, recurrent=recurrent):
                sequence.awaited, shared = Awaited(other, other.page_generation, position), position
    if sequence.awaited:
        sequence.awaited.sequence.resume_points.add(shared)
        return
    if start:
        sequence.resume_points.add(start)
    branches = {_shared_length(sequence, other, shared) for other in islice(waiting, _MAX_WAITING_COMPARED)}
    for position in sorted({branch, *branches}):
        if position - start >= _MIN_SHARED_TOKENS:
            sequence.resume_points.add(start := position)
    if (end := _stable_length(sequence.num_prompt_tokens)) - start >= _MIN_PROMPT_TOKENS:
        sequence.resume_points.add(end)


def must_wait(awaited: Awaited, *, recurrent: bool) -> bool:
    """Returns whether the sequence that is waited for is still on its way to the position."""
    other, page_generation, position = awaited
    return other.page_generation == page_generation and not _has_passed(other, position, recurrent=recurrent)


def _shared_length(sequence: Sequence, other: Sequence, above: int) -> int:
    """Returns how many tokens two prompts could share, or 0 if that is no more than `above`."""
    limit = _stable_length(min(len(sequence.tokens), len(other.tokens)))
    if limit <= above or not other.uses_prefix_cache:
        return 0
    return prefix_cache.common_pages(sequence, other, above, limit) * PAGE_TOKENS


def _will_keep(sequence: Sequence, position: int, *, recurrent: bool) -> bool:
    """Returns whether the prefix cache has yet to get that position from the sequence, and still can."""
    in_time = not recurrent or sequence.num_scheduled_tokens <= position or position in sequence.resume_points
    return in_time and not _has_passed(sequence, position, recurrent=recurrent)


def _has_passed(sequence: Sequence, position: int, *, recurrent: bool) -> bool:
    # A slot becomes a checkpoint only when the chunk after it has been given another.
    return sequence.num_computed_tokens >= position and sequence.num_scheduled_tokens >= position + recurrent


def _stable_length(length: int) -> int:
    return max(0, length - _UNSTABLE_TOKENS) // PAGE_TOKENS * PAGE_TOKENS
