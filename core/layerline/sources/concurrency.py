"""Makes a few requests at a time, so that a model in dozens of parts does not wait for each in turn."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
AT_ONCE = 8


def map_concurrently(function: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> Iterator[ResultT]:
    """Yields the results in order. It works only a few items ahead, so that an error spares the rest."""
    if len(items) < 2:
        yield from map(function, items)
        return

    def run(item: ItemT, outcome: Future[ResultT]) -> None:
        try:
            outcome.set_result(function(item))
        except BaseException as error:
            outcome.set_exception(error)

    running: deque[Future[ResultT]] = deque()
    for item in items:
        running.append(Future())
        # An executor's threads would keep the process from ending, for minutes if a server has stalled.
        threading.Thread(target=run, args=(item, running[-1]), daemon=True).start()
        if len(running) == AT_ONCE:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
