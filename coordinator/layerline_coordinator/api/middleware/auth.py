"""Refuses requests that lack a valid key."""

from starlette.types import ASGIApp, Receive, Scope, Send

from layerline.errors import LayerlineError
from layerline_coordinator.api.errors import error_response
from layerline_coordinator.api.keys import Keys

_CLIENT = "layerline.client"  # It is a key of the scope, which no client can set.


class AuthMiddleware:
    """Refuses a request that lacks its route's key, and records the caller for `client_of`."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            scope[_CLIENT] = self._keys.check(scope)
        except LayerlineError as error:
            app = error_response(error, scope["path"])
        await app(scope, receive, send)


def client_of(scope: Scope) -> str:
    """Returns an id of the caller's API key that is the same on every replica, or "" if none is needed."""
    return str(scope.get(_CLIENT, ""))
