"""Accepts HTTP connections within the process's descriptors, and keeps idle ones from crowding others out."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_SECONDS = 10.0  # A request's line and headers must arrive within this in all, however they trickle.
_MAX_HEAD_BYTES = 64 << 10
# A connection that has waited for less than this may have sent a request which is yet to be read.
_GRACE_SECONDS = 1.0
_RETRY_SECONDS = 0.05
_ACCEPT_BATCH = 32
_MIN_RESERVED_DESCRIPTORS = 192
_MAX_WAITING_CONNECTIONS = 8192  # This bounds their memory where descriptors are plenty.


class Acceptor:
    """Accepts connections, but leaves descriptors for the shards' links, key files and the model's source.

    When there is no room, a new connection replaces the one that has waited longest for its client to send a
    whole request. One whose request is being answered is never closed.
    """

    def __init__(
        self, listener: socket.socket, num_descriptors: int, connect: Callable[["Acceptor"], "Connection"]
    ) -> None:
        reserved = max(_MIN_RESERVED_DESCRIPTORS, num_descriptors // 4)
        self._capacity = max(num_descriptors - reserved, num_descriptors // 4)
        self._listener = listener
        self._connect = connect
        self._loop = asyncio.get_running_loop()
        self._active: set[Connection] = set()
        # These map each idle connection to when its wait began, the oldest first. A new one waits for its
        # first request, and one that is kept alive for a later one.
        self._new: dict[Connection, float] = {}
        self._kept_alive: dict[Connection, float] = {}
        self._opening: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._resuming = self._loop.call_soon(self._resume)

    @property
    def is_crowded(self) -> bool:
        """Whether active requests take nearly all the room. The rest is for probes and refusals."""
        return len(self._active) >= self._capacity - self._capacity // 16

    def close(self) -> None:
        self._resuming.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def note_waiting(self, connection: "Connection") -> None:
        """Records that the connection waits for its client, so that a new one may replace it."""
        self.forget(connection)
        (self._kept_alive if connection.num_responses else self._new)[connection] = self._loop.time()

    def note_active(self, connection: "Connection") -> None:
        """Records that the connection has a whole request in progress, so that it is never replaced."""
        self.forget(connection)
        self._active.add(connection)

    def forget(self, connection: "Connection") -> None:
        self._active.discard(connection)
        self._new.pop(connection, None)
        self._kept_alive.pop(connection, None)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _pause(self) -> None:
        """Stops accepting for a moment. New connections wait in the kernel, and take no descriptor."""
        self._loop.remove_reader(self._listener)
        self._resuming = self._loop.call_later(_RETRY_SECONDS, self._resume)

    def _accept(self) -> None:
        """Accepts a batch of connections, each in place of an idle one if there is no room."""
        for _ in range(_ACCEPT_BATCH):
            num_waiting = len(self._new) + len(self._kept_alive) + len(self._opening)
            is_full = num_waiting >= min(self._capacity - len(self._active), _MAX_WAITING_CONNECTIONS)
            replaced = self._longest_waiting() if is_full else None
            if is_full and replaced is None:
                return self._pause()
            try:
                accepted, _ = self._listener.accept()
            except BlockingIOError:
                return None
            except OSError:
                return self._pause()
            if replaced:
                self.forget(replaced)
                replaced.transport.abort()
            opening = self._loop.create_task(self._open(accepted))
            self._opening.add(opening)
            opening.add_done_callback(self._opening.discard)
        return None

    def _longest_waiting(self) -> "Connection | None":
        """Returns the idle connection to replace, if one can be closed safely.

        It comes from the larger group, so that a flood of silent connections spares working clients' pools.
        """
        for connection, since in max(self._new, self._kept_alive, key=len).items():
            if self._loop.time() - since < _GRACE_SECONDS:
                break
            if not connection.transport.get_write_buffer_size():  # Closing would cut its last response short.
                return connection
        return None

    async def _open(self, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: self._connect(self), accepted)
        except OSError:
            accepted.close()


class Connection(HttpToolsProtocol):
    """One client's connection, which tells the acceptor whether it is idle or has a request in progress.

    It keeps its own deadline, because uvicorn's timer starts only after a response, and any byte stops it.
    """

    def __init__(self, acceptor: Acceptor, **options: Any) -> None:
        super().__init__(**options)
        self._acceptor = acceptor
        self._closing: asyncio.TimerHandle | None = None
        self._num_heads = self._num_requests = self.num_responses = 0
        self._num_head_bytes: int | None = None  # It is None outside a request's head.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update(HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._close_after(None)
        self._acceptor.forget(self)

    def data_received(self, data: bytes) -> None:
        num_heads, was_in_head = self._num_heads, self._num_head_bytes is not None
        super().data_received(data)
        if was_in_head and self._num_heads == num_heads:
            self._num_head_bytes = (self._num_head_bytes or 0) + len(data)
            if self._num_head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are over {_MAX_HEAD_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._num_head_bytes = 0
        self._update(HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._num_heads, self._num_head_bytes = self._num_heads + 1, None
        self._close_after(None)  # The application limits the time for a body.

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if self._num_heads > self.num_responses:  # The rest of a refused body earns no more time.
            self._update(None)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._num_requests += 1
        self._update(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.num_responses += 1
        self._update(self.timeout_keep_alive)

    def _update(self, idle_seconds: float | None) -> None:
        """Reports to the acceptor, and closes after `idle_seconds` unless the application has a request."""
        if self.transport.is_closing():
            return
        if self._num_requests > self.num_responses:
            self._acceptor.note_active(self)
        else:
            self._acceptor.note_waiting(self)
        self._close_after(None if self._num_heads > self.num_responses else idle_seconds)

    def _close_after(self, seconds: float | None) -> None:
        if self._closing:
            self._closing.cancel()
        self._closing = None if seconds is None else self.loop.call_later(seconds, self.transport.close)
