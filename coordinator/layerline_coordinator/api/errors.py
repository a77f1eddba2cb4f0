"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError

from layerline.errors import LayerlineError

_STATUS = {
    "InvalidRequest": 400,
    "PromptTooLong": 400,
    "NotFound": 404,
    "MethodNotAllowed": 405,
    "BodyTooLarge": 413,
    "Overloaded": 429,
    "NotFinite": 500,
    "StepFailed": 500,
}
_UNAVAILABLE = 503


def error_body(error: LayerlineError) -> dict[str, Any]:
    status = _STATUS.get(error.reason, _UNAVAILABLE)
    return {
        "error": {
            "message": str(error),
            "type": "invalid_request_error" if status < 429 else "server_error",
            "param": None,
            "code": "context_length_exceeded" if error.reason == "PromptTooLong" else error.reason,
        }
    }


def error_response(error: LayerlineError) -> JSONResponse:
    status = _STATUS.get(error.reason, _UNAVAILABLE)
    return JSONResponse(error_body(error), status, {"Retry-After": "1"} if status in (429, 503) else None)


def invalid_request(error: ValidationError) -> LayerlineError:
    first = error.errors(include_input=False)[0]
    place, message = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    return LayerlineError("InvalidRequest", f"{place}: {message}" if place else message)
