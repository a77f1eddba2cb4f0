"""The reading end of one request."""

import asyncio
from collections.abc import Callable

from layerline.errors import LayerlineError
from layerline_coordinator.sequence import Token


class Ticket:
    def __init__(self) -> None:
        self._items: asyncio.Queue[Token | LayerlineError | None] = asyncio.Queue()
        self.on_close: Callable[[], object] = lambda: None

    def put(self, item: Token | LayerlineError) -> None:
        self._items.put_nowait(item)

    def nudge(self) -> None:
        if self._items.empty():
            self._items.put_nowait(None)

    async def next(self) -> Token | None:
        """None, now and then, so that a reader who waits can keep its connection alive."""
        item = await self._items.get()
        if isinstance(item, LayerlineError):
            raise item
        return item

    def close(self) -> None:
        """Frees whatever the request still holds."""
        self.on_close()
