"""TGI's routes that generate and tokenize, and its `/info`."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import replace
from importlib.metadata import version

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from layerline_coordinator.api.errors import BadParameter
from layerline_coordinator.api.generation_response import GenerationResponse
from layerline_coordinator.api.middleware.admission import max_completions, reserve_completions
from layerline_coordinator.api.middleware.auth import client_of
from layerline_coordinator.api.openai.chat_fields import ChatFields
from layerline_coordinator.api.openapi import json_body
from layerline_coordinator.api.request_body import read_json
from layerline_coordinator.api.request_fields import MAX_STOPS
from layerline_coordinator.api.tgi.formatter import TgiFormatter
from layerline_coordinator.api.tgi.requests import GenerateRequest, RootRequest, TokenizeRequest
from layerline_coordinator.interface.engine_client import EngineClient
from layerline_coordinator.interface.outputs import TokenizedText

_TOKENS_AT_ONCE = 512


def tgi_routes(engine: EngineClient) -> APIRouter:
    routes, release = APIRouter(tags=["TGI"]), version("layerline")

    def reply(
        request: Request, body: GenerateRequest, *, stream: bool, in_array: bool = False
    ) -> GenerationResponse:
        inference = replace(body.inference_request(stream=stream), client=client_of(request.scope))
        if stream and inference.num_completions > 1:
            raise BadParameter("best_of", "the best answer cannot be streamed")
        if stream and inference.options.score_from:
            raise BadParameter("decoder_input_details", "they cannot be streamed")
        reserve_completions(engine.settings, request.scope, inference.num_completions)
        return GenerationResponse(
            TgiFormatter(engine.generate(inference), body, in_array=in_array), as_events=stream
        )

    @routes.post("/", openapi_extra=json_body(RootRequest))
    async def generate_or_stream(request: Request) -> Response:
        body = await read_json(RootRequest, request, engine.settings)
        return reply(request, body, stream=bool(body.stream), in_array=True)

    @routes.post("/generate", openapi_extra=json_body(GenerateRequest))
    async def generate(request: Request) -> Response:
        return reply(request, await read_json(GenerateRequest, request, engine.settings), stream=False)

    @routes.post("/generate_stream", openapi_extra=json_body(GenerateRequest))
    async def generate_stream(request: Request) -> Response:
        return reply(request, await read_json(GenerateRequest, request, engine.settings), stream=True)

    @routes.post("/tokenize", openapi_extra=json_body(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        body = await read_json(TokenizeRequest, request, engine.settings)
        return _token_list_response(await engine.tokenize(body.inputs))

    @routes.post("/chat_tokenize", openapi_extra=json_body(ChatFields))
    async def chat_tokenize(request: Request) -> Response:
        body = await read_json(ChatFields, request, engine.settings)
        tokenized = await engine.tokenize(body.chat)
        opening = f'{{"templated_text":{json.dumps(tokenized.text)},"tokenize_response":'
        return _token_list_response(tokenized, opening, "}")

    @routes.get("/info")
    async def info() -> Response:
        model, settings = engine.model_info(), engine.settings
        return JSONResponse(
            {
                "model_id": model.name,
                "model_sha": model.revision,
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": settings.concurrent_requests,
                "max_best_of": max_completions(settings),
                "max_stop_sequences": MAX_STOPS,
                "max_input_tokens": model.max_input_tokens,
                "max_total_tokens": model.max_total_tokens,
                "validation_workers": settings.tokenizer_workers,
                "max_client_batch_size": max_completions(settings),
                "router": "layerline",
                "version": release,
                "sha": None,
                "docker_label": None,
            }
        )

    return routes


def _token_list_response(tokenized: TokenizedText, before: str = "", after: str = "") -> Response:
    """Sends the tokens as a JSON array between two texts, in batches so that other streams go on."""

    async def body() -> AsyncIterator[str]:
        text, columns = tokenized.text, (tokenized.token_ids, tokenized.starts, tokenized.stops)
        yield before + "["
        for first in range(0, len(tokenized.token_ids), _TOKENS_AT_ONCE):
            batch = zip(*(column[first : first + _TOKENS_AT_ONCE] for column in columns), strict=True)
            listed = [
                {"id": token, "text": text[start:stop], "start": start, "stop": stop}
                for token, start, stop in batch
            ]
            yield "," * bool(first) + json.dumps(listed, separators=(",", ":"))[1:-1]
            await asyncio.sleep(0)
        yield "]" + after

    return StreamingResponse(body(), media_type="application/json")
