"""Keeps Python's collector of reference cycles from stalling steps."""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A step makes a few objects for each stream, which live until the next. With the default of 700 they survive
# into the oldest generation, and soon set off a collection that reads every token of every sequence.
_YOUNG_OBJECTS = 10_000
# By the count of objects alone, a full collection might then never come. Only that frees a replaced model's
# engine, with its prefix cache and its tokenizer's process.
_FULL_COLLECTION_SECONDS = 60.0


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Within the block, garbage is collected by the clock, or once more objects pile up than a step makes."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS, *thresholds[1:])
    collecting = asyncio.create_task(_collect_now_and_then())
    try:
        yield
    finally:
        collecting.cancel()
        gc.set_threshold(*thresholds)


async def _collect_now_and_then() -> None:
    while True:
        await asyncio.sleep(_FULL_COLLECTION_SECONDS)
        gc.collect()
