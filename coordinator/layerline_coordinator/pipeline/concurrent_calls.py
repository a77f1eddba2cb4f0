"""Calls several shards at once."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any

from layerline.errors import LayerlineError


async def run_concurrently(calls: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Awaits all the calls. The first `LayerlineError` cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for call in calls:
                group.create_task(call)
    except ExceptionGroup as errors:  # It is not `except*`: Debian 12's Python 3.11.2 wraps what that raises.
        if all(isinstance(error, LayerlineError) for error in errors.exceptions):
            raise errors.exceptions[0] from None
        raise
