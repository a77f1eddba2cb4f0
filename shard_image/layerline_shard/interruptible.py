"""Lets a thread abandon a blocking read at once, however long the peer stays silent."""

import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import TypeVar

ItemT = TypeVar("ItemT")
_CHECK_SECONDS = 0.05


def interruptible(items: Iterator[ItemT], check: Callable[[], None]) -> Iterator[ItemT]:
    """Yields `items`, which another thread fetches, until `check` raises.

    An item is fetched only after the previous one has been used, so items may share a buffer.
    """
    wanted: SimpleQueue[bool] = SimpleQueue()
    fetched: SimpleQueue[tuple[ItemT] | Exception] = SimpleQueue()

    def fetch() -> None:
        while wanted.get():
            try:
                fetched.put((next(items),))
            except Exception as error:
                fetched.put(error)

    threading.Thread(target=fetch, daemon=True).start()
    try:
        wanted.put(True)
        while True:
            check()
            try:
                outcome = fetched.get(timeout=_CHECK_SECONDS)
            except Empty:
                continue
            if isinstance(outcome, StopIteration):
                return
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome[0]
            wanted.put(True)
    finally:
        wanted.put(False)
