"""Sizes the pools of window pages and state slots that go with a pool of full KV pages.

Those two grow with the number of sequences, and not with their length. While it is being planned, a sizing
has window pages whenever the profile has a window. `without_idle_window_pool` takes them out at the end.
"""

from layerline.models.profile import ModelProfile
from layerline.planner.candidate import DEFAULT_SEQUENCES
from layerline.protocol.plan import PAGE_TOKENS, Sizing
from layerline.protocol.pool_sizes import (
    SLOTS_FOR_ONE_CONVERSATION,
    SLOTS_PER_FURTHER_CONVERSATION,
    window_pool_pages,
)

# However many sequences the limits allow, a pool is planned for no more than one in so many of its tokens.
_SHORTEST_SEQUENCE_TOKENS = 256
# Where memory is spare, even a short window gets this for each sequence, for prefixes and chunks in flight.
_AMPLE_WINDOW_TOKENS = 1024
# Spare window pages add at most this share to the bytes of the whole contexts that the pool holds.
_SPARE_WINDOW_SHARE = 1 / 12
# Spare slots take at most this share of the KV pool's bytes.
_SPARE_SLOT_SHARE = 1 / 2
_MOST_SPARE_SLOTS = 256
_SLOTS_IN_A_CROWD = 2  # for each sequence: its state, and one checkpoint
_POOLS = ("pages", "window_pages", "state_slots")


def for_sequences(profile: ModelProfile, sizing: Sizing, sequences: int) -> Sizing:
    """Returns `sizing` with the fewest window pages and slots in which so many sequences run at once."""
    sequences = _plausible(sizing, sequences)
    windows = window_pool_pages(profile.window, sizing.step_tokens, sequences)
    return _with_pools(profile, sizing, windows, SLOTS_FOR_ONE_CONVERSATION + sequences - 1)


def ample(profile: ModelProfile, sizing: Sizing, sequences: int, stages: int, crowd: int = 0) -> Sizing:
    """Returns `sizing` with the window pages and slots that it gets where memory is spare.

    They serve at least `sequences`, and a sequence for each context in the pool. What they have beyond that
    goes to prefixes and checkpoints, or to more sequences. As many as `crowd` can run, with less to spare.
    """
    tokens = sizing.pages * PAGE_TOKENS
    contexts = max(1.0, tokens / sizing.context)
    sequences = _plausible(sizing, max(sequences, int(contexts)))
    crowd = max(sequences, _plausible(sizing, crowd))
    window_bytes = sum(layer.window_token_bytes for layer in profile.layers)
    full_bytes = tokens * sum(layer.full_token_bytes for layer in profile.layers)
    slot_bytes = sum(layer.state_bytes for layer in profile.layers)

    seen = contexts * profile.window
    in_proportion = seen + _SPARE_WINDOW_SHARE * (seen + full_bytes / max(1, window_bytes))
    windows = max(
        window_pool_pages(profile.window, sizing.step_tokens, sequences=crowd),
        window_pool_pages(profile.window, sizing.step_tokens, stages=stages),
        max(int(in_proportion), sequences * _AMPLE_WINDOW_TOKENS) // PAGE_TOKENS,
    )

    spare_slots = int(_SPARE_SLOT_SHARE * full_bytes / max(1, slot_bytes))
    slots = max(
        SLOTS_FOR_ONE_CONVERSATION + SLOTS_PER_FURTHER_CONVERSATION * (sequences - 1),
        _SLOTS_IN_A_CROWD * crowd,
        min(spare_slots, tokens // _SHORTEST_SEQUENCE_TOKENS, _MOST_SPARE_SLOTS),
    )
    return _with_pools(profile, sizing, windows, slots)


def between(low: Sizing, high: Sizing, grade: int, grades: int) -> Sizing:
    """Returns `high`, with each pool at `grade` of the `grades` steps up from its size in `low`."""
    ends = {pool: (getattr(low, pool), getattr(high, pool)) for pool in _POOLS}
    return high.model_copy(update={pool: a + (b - a) * grade // grades for pool, (a, b) in ends.items()})


def grades_between(low: Sizing, high: Sizing) -> int:
    """Returns in how many steps `between` grows no pool by more than one at a time."""
    return max(1, *(getattr(high, pool) - getattr(low, pool) for pool in _POOLS))


def without_idle_window_pool(sizing: Sizing) -> Sizing:
    """Returns the sizing with no window pool if that saves nothing. Its memory stays the same."""
    return sizing.model_copy(update={"window_pages": 0}) if sizing.window_pages >= sizing.pages else sizing


def _plausible(sizing: Sizing, sequences: int) -> int:
    return min(sequences, max(DEFAULT_SEQUENCES, sizing.pages * PAGE_TOKENS // _SHORTEST_SEQUENCE_TOKENS))


def _with_pools(profile: ModelProfile, sizing: Sizing, window_pages: int, state_slots: int) -> Sizing:
    """Returns the sizing with those of the two pools that the model has a use for."""
    return sizing.model_copy(
        update={
            "window_pages": min(window_pages, sizing.pages) if profile.window else 0,
            "state_slots": state_slots if profile.recurrent else 0,
        }
    )
