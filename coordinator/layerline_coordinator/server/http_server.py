"""uvicorn, inside a loop that has other work and handles its own signals."""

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
from layerline_coordinator.server.app import create_app
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.telemetry.tracing_config import tracing_from_environment


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise LayerlineError(
            "CannotListen", f"cannot listen on {join_address(host, port)}: {error.strerror}"
        ) from None
    # Connections inherit it. A client that stops reading would otherwise keep its place at the gate for good.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * CLIENT_TIMEOUT_SECONDS))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.asynccontextmanager
async def serving_http(
    coordinator: Coordinator, listener: socket.socket, keys: Keys | None = None
) -> AsyncIterator[None]:
    tracing = coordinator.tracing = tracing_from_environment()
    config = uvicorn.Config(
        create_app(coordinator, keys),
        lifespan="off",
        ws="none",
        access_log=False,
        log_config=None,
        log_level="warning",
        # Longer than clients and proxies keep an idle connection, or a request could race its closing.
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
        yield
    finally:
        await coordinator.close()  # so that open streams end with an error that says why
        acceptor.close()
        server.should_exit = True
        await running
        if tracing:
            await tracing.close()
