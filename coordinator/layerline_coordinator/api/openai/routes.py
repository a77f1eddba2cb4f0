"""The routes `/v1/chat/completions`, `/v1/completions` and `/v1/models`."""

import time
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from layerline_coordinator.api.generation_response import GenerationResponse
from layerline_coordinator.api.middleware.admission import reserve_completions
from layerline_coordinator.api.middleware.auth import client_of
from layerline_coordinator.api.openai.chat_formatter import ChatFormatter
from layerline_coordinator.api.openai.completion_formatter import CompletionFormatter
from layerline_coordinator.api.openai.requests import ChatRequest, CompletionRequest
from layerline_coordinator.api.openapi import json_body
from layerline_coordinator.api.request_body import read_json
from layerline_coordinator.interface.engine_client import EngineClient, OutputStream


def openai_routes(engine: EngineClient) -> APIRouter:
    routes, started = APIRouter(tags=["OpenAI"]), int(time.time())

    def generate(request: Request, body: ChatRequest | CompletionRequest) -> OutputStream:
        inference = replace(body.inference_request(), client=client_of(request.scope))
        reserve_completions(engine.settings, request.scope, inference.num_completions)
        return engine.generate(inference)

    def model_card() -> dict[str, Any]:
        info = engine.model_info()
        own = {"id": info.name, "max_model_len": info.max_total_tokens}
        own["default_sampling"] = info.sampling_defaults
        return own | {"object": "model", "created": started, "owned_by": "layerline"}

    @routes.post("/v1/chat/completions", openapi_extra=json_body(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        body = await read_json(ChatRequest, request, engine.settings)
        return GenerationResponse(ChatFormatter(generate(request, body), body), as_events=bool(body.stream))

    @routes.post("/v1/completions", openapi_extra=json_body(CompletionRequest))
    async def completions(request: Request) -> Response:
        body = await read_json(CompletionRequest, request, engine.settings)
        return GenerationResponse(
            CompletionFormatter(generate(request, body), body), as_events=bool(body.stream)
        )

    @routes.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card()]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Any name is accepted, as it is in a request."""
        return JSONResponse(model_card())

    return routes
