"""TGI's routes."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from layerline.errors import LayerlineError
from layerline_coordinator.api.errors import BadParameter
from layerline_coordinator.api.generation_response import GenerationResponse
from layerline_coordinator.api.keys import client_of
from layerline_coordinator.api.middleware.admission import max_completions, reserve_completions
from layerline_coordinator.api.openai.chat_fields import ChatFields
from layerline_coordinator.api.openapi import json_body
from layerline_coordinator.api.request_body import read_json
from layerline_coordinator.api.request_fields import MAX_STOPS
from layerline_coordinator.api.tgi.formatter import TgiFormatter
from layerline_coordinator.api.tgi.requests import GenerateRequest, RootRequest, TokenizeRequest
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.input_processor import overlong_suffix_length, render, run_tokenizer
from layerline_coordinator.serving.request_stream import RequestStream
from layerline_coordinator.serving.served_model import ServedModel
from layerline_coordinator.tokenizer.token_table import PromptText, TokenOffsets

_TOKENS_AT_ONCE = 512
_LEAST_LISTED = 100_000  # so that a client can learn by how much its prompt is too long


def tgi_routes(coordinator: Coordinator) -> APIRouter:
    routes, release = APIRouter(tags=["TGI"]), version("layerline")

    def reply(
        request: Request, body: GenerateRequest, *, stream: bool, in_array: bool = False
    ) -> GenerationResponse:
        job = replace(body.inference_request(stream=stream), client=client_of(request.scope))
        if stream and job.num_completions > 1:
            raise BadParameter("best_of", "the best answer cannot be streamed")
        if stream and job.options.score_from:
            raise BadParameter("decoder_input_details", "they cannot be streamed")
        reserve_completions(coordinator, request.scope, job.num_completions)
        return GenerationResponse(
            TgiFormatter(RequestStream(coordinator, job), body, in_array=in_array), stream=stream
        )

    @routes.post("/", openapi_extra=json_body(RootRequest))
    async def generate_or_stream(request: Request) -> Response:
        body = await read_json(RootRequest, request, coordinator)
        return reply(request, body, stream=bool(body.stream), in_array=True)

    @routes.post("/generate", openapi_extra=json_body(GenerateRequest))
    async def generate(request: Request) -> Response:
        return reply(request, await read_json(GenerateRequest, request, coordinator), stream=False)

    @routes.post("/generate_stream", openapi_extra=json_body(GenerateRequest))
    async def generate_stream(request: Request) -> Response:
        return reply(request, await read_json(GenerateRequest, request, coordinator), stream=True)

    @routes.post("/tokenize", openapi_extra=json_body(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        body = await read_json(TokenizeRequest, request, coordinator)
        return await _tokens_of(coordinator.require_served(), PromptText(body.inputs), "", "")

    @routes.post("/chat_tokenize", openapi_extra=json_body(ChatFields))
    async def chat_tokenize(request: Request) -> Response:
        body, served = await read_json(ChatFields, request, coordinator), coordinator.require_served()
        prompt = await render(served.model, body.chat)
        return await _tokens_of(
            served, prompt, f'{{"templated_text":{json.dumps(prompt.text)},"tokenize_response":', "}"
        )

    @routes.get("/info")
    async def info() -> Response:
        served = coordinator.require_served()
        return JSONResponse(
            {
                "model_id": served.model.name,
                "model_sha": served.model.revision,
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": served.settings.concurrent_requests,
                "max_best_of": max_completions(coordinator),
                "max_stop_sequences": MAX_STOPS,
                "max_input_tokens": served.input_tokens,
                "max_total_tokens": served.context,
                "validation_workers": served.settings.tokenizer_workers,
                "max_client_batch_size": max_completions(coordinator),
                "router": "layerline",
                "version": release,
                "sha": None,
                "docker_label": None,
            }
        )

    return routes


async def _tokens_of(served: ServedModel, prompt: PromptText, before: str, after: str) -> Response:
    text, locate = prompt.text, partial(served.model.tokenizer.locate, literal=prompt.literal)
    if await overlong_suffix_length(served, text, most := max(served.context, _LEAST_LISTED)):
        raise LayerlineError("PromptTooLong", f"the text has more than the limit of {most:,} tokens")
    located = await run_tokenizer(served, locate, text)
    return StreamingResponse(_listing(text, located, before, after), media_type="application/json")


async def _listing(text: str, located: TokenOffsets, before: str, after: str) -> AsyncIterator[str]:
    """A few at a time, so that streams go on meanwhile."""
    yield before + "["
    for first in range(0, len(located.ids), _TOKENS_AT_ONCE):
        some = zip(*(column[first : first + _TOKENS_AT_ONCE] for column in located), strict=True)
        listed = [
            {"id": token, "text": text[start:stop], "start": start, "stop": stop}
            for token, start, stop in some
        ]
        yield "," * bool(first) + json.dumps(listed, separators=(",", ":"))[1:-1]
        await asyncio.sleep(0)
    yield "]" + after
