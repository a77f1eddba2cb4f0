"""Tells browsers which other sites' pages may call the API."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from layerline_coordinator.interface.engine_client import EngineClient


class CorsMiddleware(CORSMiddleware):
    """Answers CORS for the origins in the current settings, which a new directive may change."""

    def __init__(self, app: ASGIApp, engine: EngineClient) -> None:
        super().__init__(
            app, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"]
        )
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With no origins, Starlette's middleware is skipped, because it would wrap the send of every token.
        await (super().__call__ if self._engine.settings.cors_origins else self.app)(scope, receive, send)

    def is_allowed_origin(self, origin: str) -> bool:
        return not {origin, "*"}.isdisjoint(self._engine.settings.cors_origins)
