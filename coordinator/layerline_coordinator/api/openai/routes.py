"""OpenAI's routes."""

import time
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from layerline_coordinator.api.generation_response import Reply
from layerline_coordinator.api.keys import client_of
from layerline_coordinator.api.middleware.admission import claim_answers
from layerline_coordinator.api.openai.chat_formatter import ChatFormat
from layerline_coordinator.api.openai.completion_formatter import TextFormat
from layerline_coordinator.api.openai.requests import ChatRequest, CompletionRequest
from layerline_coordinator.api.openapi import taking
from layerline_coordinator.api.request_body import read_json
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.request_stream import Completion


def openai_routes(coordinator: Coordinator) -> APIRouter:
    routes, started = APIRouter(tags=["OpenAI"]), int(time.time())

    def completion(request: Request, body: ChatRequest | CompletionRequest) -> Completion:
        job = replace(body.job(), client=client_of(request.scope))
        claim_answers(coordinator, request.scope, job.answers)
        return Completion(coordinator, job)

    def card() -> dict[str, Any]:
        served = coordinator.require_served()
        own = {"id": served.model.name, "max_model_len": served.context}
        own["default_sampling"] = served.model.sampling_defaults
        return own | {"object": "model", "created": started, "owned_by": "layerline"}

    @routes.post("/v1/chat/completions", openapi_extra=taking(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        body = await read_json(ChatRequest, request, coordinator)
        return Reply(ChatFormat(completion(request, body), body), stream=bool(body.stream))

    @routes.post("/v1/completions", openapi_extra=taking(CompletionRequest))
    async def completions(request: Request) -> Response:
        body = await read_json(CompletionRequest, request, coordinator)
        return Reply(TextFormat(completion(request, body), body), stream=bool(body.stream))

    @routes.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card()]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Any name is accepted, as it is in a request."""
        return JSONResponse(card())

    return routes
