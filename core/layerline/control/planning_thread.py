"""Says where the loop does its planning, which takes seconds for dozens of shards."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

ResultT = TypeVar("ResultT")


class PlanningExecutor(Protocol):
    """Runs one piece of planning, and returns its result or raises its error."""

    async def __call__(self, work: Callable[[], ResultT]) -> ResultT: ...


async def in_place(work: Callable[[], ResultT]) -> ResultT:
    """Plans on the event loop itself."""
    return work()


async def in_thread(work: Callable[[], ResultT]) -> ResultT:
    """Plans in a new thread.

    In a pool, short work would queue behind long, and an exit would wait for both.
    """
    outcome: Future[ResultT] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="planning", daemon=True).start()
    return await asyncio.wrap_future(outcome)
