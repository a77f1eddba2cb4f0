"""Has an updated replica's coordinator run the short generation of `spec.rollout.check`."""

import asyncio

from layerline.errors import LayerlineError, Problem
from layerline.protocol.directive import Check
from layerline.rpc.clients import CoordinatorClient

_CHECK_FAILED = "CheckFailed"


class RolloutCheck:
    """One replica's check, which runs in the background because it may have to wait for room.

    `failure` is set only if the model itself failed the check. A call that fails is simply tried again.
    """

    def __init__(self) -> None:
        self._task: asyncio.Task[Problem | None] | None = None
        self.passed = False
        self.failure: Problem | None = None

    def poll(self, address: str, check: Check) -> None:
        """Collects the result of an attempt that has ended, or else starts one if the check is still due."""
        task = self._task
        if task and task.done():
            self._task, problem = None, task.result()
            self.passed = problem is None
            self.failure = problem if problem and problem.reason == _CHECK_FAILED else None
        elif not (task or self.passed):
            self._task = asyncio.create_task(_run_check(address, check))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()


async def _run_check(address: str, check: Check) -> Problem | None:
    try:
        async with CoordinatorClient(address) as client:
            await client.check(check)
    except LayerlineError as error:
        return error.problem
    return None
