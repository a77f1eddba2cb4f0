"""Moves clients that keep their connections off a coordinator that is about to go."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerline_coordinator.server.replica_forwarding import is_forwarded
from layerline_coordinator.serving.coordinator import Coordinator


class DrainingMiddleware:
    """Adds `Connection: close` to a response, so that the client comes back through the Service.

    It must wrap all other middleware. A client that only ever gets refusals would otherwise stay until the
    process exits, and a request that it sent at that moment would be cut off.
    """

    def __init__(self, app: ASGIApp, coordinator: Coordinator) -> None:
        self._app = app
        self._coordinator = coordinator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        coordinator, traffic = self._coordinator, self._coordinator.traffic

        async def closing(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        is_going = coordinator.successor or traffic.overstayed or not traffic.routing.open
        # A forwarded request has no connection of its own, and its client's is another replica's to close.
        await self._app(scope, receive, closing if is_going and not is_forwarded(scope) else send)
