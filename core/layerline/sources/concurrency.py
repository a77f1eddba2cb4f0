"""Makes a few requests at a time, so that a model in dozens of parts does not wait for each in turn."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
AT_ONCE = 8


def map_concurrently(function: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> Iterator[ResultT]:
    """Yields the results in order. It works only a few items ahead, so that an error spares the rest."""
    if len(items) < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(AT_ONCE)
    running: deque[Future[ResultT]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == AT_ONCE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False)
