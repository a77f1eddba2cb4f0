"""Carries tokens and errors from the engine to the task that serves a request."""

import asyncio
from collections import deque
from collections.abc import Callable

from layerline.errors import LayerlineError
from layerline_coordinator.sequence.sequence import Token

Output = Token | LayerlineError | None


class OutputQueue:
    """Queues the outputs of one request's sequences, for a single reader.

    `asyncio.Queue` takes twice as long, which counts for every token.
    """

    def __init__(self) -> None:
        self.items: deque[tuple[RequestHandle, Output]] = deque()
        self._loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] | None = None

    def put(self, handle: "RequestHandle", item: Output) -> None:
        self.items.append((handle, item))
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def next(self) -> "tuple[RequestHandle, Token | None]":
        """Waits for the next token and returns it with its handle, or raises the next error.

        Now and then the token is None, so that a reader who waits can keep its connection alive.
        """
        if not self.items:
            self._arrival = self._loop.create_future()
            await self._arrival
        handle, item = self.items.popleft()
        if isinstance(item, LayerlineError):
            raise item
        return handle, item

    def raise_any_error(self) -> None:
        """Raises the first queued error, even if tokens are queued before it."""
        for _, item in self.items:
            if isinstance(item, LayerlineError):
                raise item


class RequestHandle:
    """Lets a caller read one sequence's outputs, and cancel it. The choices of a request share a queue.

    Whatever runs the sequence sets the callbacks: the engine, or after a hand-over the relay.
    """

    def __init__(self, outputs: OutputQueue | None = None) -> None:
        self.outputs = outputs or OutputQueue()
        self.on_close: Callable[[], object] = lambda: None
        self.on_pin: Callable[[], object] = lambda: None
        # A hand-over replaces `on_close`, but keeps this.
        self.after_close: Callable[[], object] = lambda: None
        self._is_new = True

    def put(self, item: Output) -> None:
        self._is_new = False
        self.outputs.put(self, item)

    def keep_alive(self) -> None:
        """Wakes the reader with no token, unless it has something to read already."""
        if self._is_new:
            # All handles share one timer. A new one's reader would send its HTTP status before any wait.
            self._is_new = False
        elif not self.outputs.items:
            self.put(None)

    async def next(self) -> Token | None:
        """Returns the next output. Use it only on a handle that has its queue to itself."""
        return (await self.outputs.next())[1]

    def pin(self) -> None:
        """Keeps the sequence on its revision, as its own first token would."""
        self.on_pin()

    def close(self) -> None:
        """Cancels the sequence if it is unfinished, and frees whatever it still holds."""
        self.on_close()
        self.after_close()
        # The callbacks would tie the handle and its sequence into a reference cycle.
        self.on_close = self.on_pin = self.after_close = lambda: None
