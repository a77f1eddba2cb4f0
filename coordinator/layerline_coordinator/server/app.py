"""Assembles the HTTP application from both APIs, their middleware and the routes for health and state."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from layerline.errors import LayerlineError
from layerline_coordinator.api.errors import error_response
from layerline_coordinator.api.keys import Keys
from layerline_coordinator.api.middleware.admission import AdmissionMiddleware
from layerline_coordinator.api.middleware.auth import AuthMiddleware
from layerline_coordinator.api.middleware.cors import CorsMiddleware
from layerline_coordinator.api.middleware.cross_site import CrossSiteMiddleware
from layerline_coordinator.api.middleware.tracing import TracingMiddleware
from layerline_coordinator.api.openai.routes import openai_routes
from layerline_coordinator.api.openapi import openapi_document
from layerline_coordinator.api.tgi.routes import tgi_routes
from layerline_coordinator.api.web_ui import web_ui_routes
from layerline_coordinator.server.cluster_view import describe_cluster
from layerline_coordinator.server.draining import DrainingMiddleware
from layerline_coordinator.server.metrics.exposition import Exposition
from layerline_coordinator.server.replica_forwarding import ForwardingMiddleware
from layerline_coordinator.server.saved_state_routes import state_routes
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.in_process_client import InProcessClient


def create_app(coordinator: Coordinator, keys: Keys | None = None) -> FastAPI:
    """Builds the application. The routes and middleware of `api/` get only an `EngineClient`."""
    engine, keys = InProcessClient(coordinator), keys or Keys()
    app = FastAPI(title="layerline", version=version("layerline"), openapi_url=None)
    # A request passes these from the last to the first.
    app.add_middleware(ForwardingMiddleware, coordinator)
    app.add_middleware(AdmissionMiddleware, engine)
    # Tracing comes after the keys, so that a stranger cannot fill the collector, and before admission,
    # so that a refusal for load shows.
    app.add_middleware(TracingMiddleware, lambda: coordinator.tracing)
    app.add_middleware(AuthMiddleware, keys)
    app.add_middleware(CrossSiteMiddleware, engine, keys)
    app.add_middleware(CorsMiddleware, engine)
    app.add_middleware(DrainingMiddleware, coordinator)
    app.include_router(openai_routes(engine))
    app.include_router(tgi_routes(engine))
    app.include_router(state_routes(coordinator))
    app.include_router(web_ui_routes())

    @app.exception_handler(LayerlineError)
    async def refuse(request: Request, error: LayerlineError) -> Response:
        return error_response(error, request.scope["path"])

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        reason = "MethodNotAllowed" if error.status_code == 405 else "NotFound"
        response = await refuse(request, LayerlineError(reason, error.detail))
        response.headers.update(error.headers or {})
        return response

    @app.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return JSONResponse(openapi_document(app))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(Exposition(coordinator).text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/cluster")
    async def cluster() -> Response:
        return JSONResponse(describe_cluster(coordinator))

    @app.get("/health")
    @app.get("/ping")
    async def health() -> Response:
        outage = coordinator.require_served().engine.outage
        if coordinator.would_hold and coordinator.describe().phase not in ("Asleep", "HandedOver"):
            raise LayerlineError(
                "Unavailable", outage.message if outage else "new requests are held until running ones end"
            )
        return JSONResponse({"status": "ok"})

    return app
