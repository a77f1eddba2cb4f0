"""Keeps Python's collector of reference cycles from stalling steps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A step makes a few objects for each stream, which live until the next. With the default of 700 they survive
# into the oldest generation, and soon set off a collection that reads every token of every sequence.
_YOUNG_OBJECTS = 10_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Within the block, a collection starts only once more objects have piled up than any step makes."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
