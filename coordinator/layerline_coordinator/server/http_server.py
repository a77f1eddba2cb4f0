"""Runs uvicorn inside an event loop that has other work and handles its own signals."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from layerline.errors import LayerlineError
from layerline.open_file_limit import raise_open_file_limit
from layerline.rpc.channels import join_address
from layerline_coordinator.api.connection_limits import Acceptor, Connection
from layerline_coordinator.api.keys import Keys
from layerline_coordinator.api.middleware.admission import IS_CROWDED
from layerline_coordinator.api.request_body import CLIENT_TIMEOUT_SECONDS
from layerline_coordinator.engine.garbage_collection import collecting_seldom
from layerline_coordinator.server.app import create_app
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.telemetry.tracing_config import tracing_from_environment


class _Server(uvicorn.Server):
    """A uvicorn server that leaves the process's signal handlers alone."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def bind(host: str, port: int) -> socket.socket:
    """Returns a listening socket, or raises `CannotListen`."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise LayerlineError(
            "CannotListen", f"cannot listen on {join_address(host, port)}: {error.strerror}"
        ) from None
    # Connections inherit this timeout. A client that stops reading would otherwise keep its reservation.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * CLIENT_TIMEOUT_SECONDS))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.asynccontextmanager
async def serving_http(
    coordinator: Coordinator, listener: socket.socket, keys: Keys | None = None
) -> AsyncIterator[None]:
    """Serves the API on the socket while the context is open, and closes the coordinator on leaving it."""
    tracing = coordinator.tracing = tracing_from_environment()
    config = uvicorn.Config(
        create_app(coordinator, keys),
        lifespan="off",
        ws="none",
        access_log=False,
        log_config=None,
        log_level="warning",
        # This outlasts clients' and proxies' idle limits, or a request could race the closing.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)

    def connect(acceptor: Acceptor) -> Connection:
        state = {IS_CROWDED: lambda: acceptor.is_crowded}
        return Connection(acceptor, config=config, server_state=server.server_state, app_state=state)

    # uvicorn gets no socket, since it would accept connections until the process had no descriptor left.
    running = asyncio.create_task(server.serve([]))
    acceptor = Acceptor(listener, raise_open_file_limit(), connect)
    try:
        with collecting_seldom():
            yield
    finally:
        await coordinator.close()  # This comes first, so that open streams end with an error that says why.
        acceptor.close()
        server.should_exit = True
        await running
        if tracing:
            await tracing.close()
