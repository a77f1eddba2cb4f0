"""The reading end of one request."""

import asyncio
from collections import deque
from collections.abc import Callable

from layerline.errors import LayerlineError
from layerline_coordinator.sequence.sequence import Token

Output = Token | LayerlineError | None


class OutputQueue:
    """A queue for one reader. `asyncio.Queue` takes twice as long, which counts for every token."""

    def __init__(self) -> None:
        self.items: deque[tuple[RequestHandle, Output]] = deque()
        self._loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] | None = None

    def put(self, ticket: "RequestHandle", item: Output) -> None:
        self.items.append((ticket, item))
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def next(self) -> "tuple[RequestHandle, Token | None]":
        """No token, now and then, so that a reader who waits can keep its connection alive."""
        if not self.items:
            self._arrival = self._loop.create_future()
            await self._arrival
        ticket, item = self.items.popleft()
        if isinstance(item, LayerlineError):
            raise item
        return ticket, item

    def raise_any_error(self) -> None:
        """Without waiting for its turn."""
        for _, item in self.items:
            if isinstance(item, LayerlineError):
                raise item


class RequestHandle:
    """The answers to one request share an inbox."""

    def __init__(self, inbox: OutputQueue | None = None) -> None:
        self.outputs = inbox or OutputQueue()
        self.on_close: Callable[[], object] = lambda: None
        self.on_pin: Callable[[], object] = lambda: None
        self.after_close: Callable[[], object] = lambda: None  # a hand-over replaces only `on_close`

    def put(self, item: Output) -> None:
        self.outputs.put(self, item)

    def keep_alive(self) -> None:
        if not self.outputs.items:
            self.put(None)

    async def next(self) -> Token | None:
        """Of a ticket that has its inbox to itself."""
        return (await self.outputs.next())[1]

    def pin(self) -> None:
        """Keeps it on its revision, as its own first token would."""
        self.on_pin()

    def close(self) -> None:
        """Frees whatever the request still holds."""
        self.on_close()
        self.after_close()
        # They would tie it and its sequence into a cycle.
        self.on_close = self.on_pin = self.after_close = lambda: None
