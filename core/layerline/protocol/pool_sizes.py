"""Says how much of the window and state pools the scheduler needs, so that the planner can provide it."""

from layerline.protocol.plan import PAGE_TOKENS, pages_for

# One slot is enough for a sequence to run. With this many it also leaves its checkpoints: where its prompt
# branches from an earlier one, near the prompt's end, and near the output's end.
SLOTS_FOR_ONE_CONVERSATION = 4
SLOTS_PER_FURTHER_CONVERSATION = 3


def max_running_for(state_slots: int) -> int:
    """Returns how many sequences are admitted at once to a pool of so many slots.

    The rest are left to checkpoints, or a crowd would evict even the prompt that all of it shares.
    """
    return state_slots - min(SLOTS_FOR_ONE_CONVERSATION - 1, state_slots // 3)


def first_window_page(position: int, window: int) -> int:
    """Returns the index of the first page that the token at `position` sees through a sliding window."""
    return max(0, position + 1 - window) // PAGE_TOKENS


def window_span_pages(window: int) -> int:
    """Returns the most pages that the tokens of one page see, that page included."""
    return pages_for(window - 1) + 1


def window_pool_pages(window: int, step_tokens: int, sequences: int = 1, stages: int = 1) -> int:
    """Returns the window pages with which so many sequences of any length run at once.

    The defaults give the least pool. A long prompt keeps as many stages at work as the pool has steps for.
    Short sequences take only the pages that they fill, and the prefix cache has whatever is not in use.
    """
    span = window_span_pages(window)
    return span + stages * pages_for(step_tokens) + (sequences - 1) * (span + 1)
