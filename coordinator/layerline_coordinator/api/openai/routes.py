"""OpenAI's routes."""

import time
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from layerline_coordinator.api.generation_response import GenerationResponse
from layerline_coordinator.api.keys import client_of
from layerline_coordinator.api.middleware.admission import reserve_completions
from layerline_coordinator.api.openai.chat_formatter import ChatFormatter
from layerline_coordinator.api.openai.completion_formatter import CompletionFormatter
from layerline_coordinator.api.openai.requests import ChatRequest, CompletionRequest
from layerline_coordinator.api.openapi import json_body
from layerline_coordinator.api.request_body import read_json
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.request_stream import RequestStream


def openai_routes(coordinator: Coordinator) -> APIRouter:
    routes, started = APIRouter(tags=["OpenAI"]), int(time.time())

    def completion(request: Request, body: ChatRequest | CompletionRequest) -> RequestStream:
        job = replace(body.inference_request(), client=client_of(request.scope))
        reserve_completions(coordinator, request.scope, job.num_completions)
        return RequestStream(coordinator, job)

    def card() -> dict[str, Any]:
        served = coordinator.require_served()
        own = {"id": served.model.name, "max_model_len": served.context}
        own["default_sampling"] = served.model.sampling_defaults
        return own | {"object": "model", "created": started, "owned_by": "layerline"}

    @routes.post("/v1/chat/completions", openapi_extra=json_body(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        body = await read_json(ChatRequest, request, coordinator)
        return GenerationResponse(ChatFormatter(completion(request, body), body), stream=bool(body.stream))

    @routes.post("/v1/completions", openapi_extra=json_body(CompletionRequest))
    async def completions(request: Request) -> Response:
        body = await read_json(CompletionRequest, request, coordinator)
        return GenerationResponse(
            CompletionFormatter(completion(request, body), body), stream=bool(body.stream)
        )

    @routes.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card()]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Any name is accepted, as it is in a request."""
        return JSONResponse(card())

    return routes
