"""Maps errors to HTTP statuses and bodies, in the form of the API that a route belongs to."""

from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError

from layerline.errors import LayerlineError
from layerline_coordinator.telemetry.metrics import ERRORS

_STATUS = {
    "InvalidRequest": 400,
    "PromptTooLong": 400,
    "GrammarFailed": 400,
    "InvalidState": 400,
    "Unauthorized": 401,
    "Forbidden": 403,
    "NotFound": 404,
    "MethodNotAllowed": 405,
    "BodyTimeout": 408,
    "WrongModel": 409,
    "BodyTooLarge": 413,
    "Overloaded": 429,
    "NotFinite": 500,
    "StepFailed": 500,
    "NoSpace": 507,
}
_UNAVAILABLE = 503
_TGI_PATHS = ("/", "/generate", "/generate_stream", "/tokenize", "/chat_tokenize", "/info", "/ping")
_PROBES = ("/health", "/ping")
_TGI_STATUS = {400: 422, 500: 424}
_TGI_TYPES = {424: "generation", 429: "overloaded", _UNAVAILABLE: "incomplete_generation"}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    _UNAVAILABLE: {"Retry-After": "1"},
}


class BadParameter(LayerlineError):
    """An invalid request whose fault lies in one parameter, which OpenAI's error body names."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__("InvalidRequest", f"{name}: {message}")
        self.name = name


def error_body(error: LayerlineError, path: str) -> dict[str, Any]:
    """Returns the JSON of an error, and counts it in the metrics. Call it once for each that is sent."""
    status = _status(error, path)
    if path not in _PROBES:
        ERRORS.labels(error.reason, _STATUS.get(error.reason, _UNAVAILABLE)).inc()
    if path in _TGI_PATHS:
        return {"error": str(error), "error_type": _TGI_TYPES.get(status, "validation")}
    return {
        "error": {
            "message": str(error),
            "type": _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
            "param": error.name if isinstance(error, BadParameter) else None,
            "code": "context_length_exceeded" if error.reason == "PromptTooLong" else error.reason,
        }
    }


def error_response(error: LayerlineError, path: str) -> JSONResponse:
    status = _status(error, path)
    return JSONResponse(error_body(error, path), status, _HEADERS.get(status))


def invalid_request(error: ValidationError) -> LayerlineError:
    """Turns the first of pydantic's complaints into an error, which does not quote the input."""
    first = error.errors(include_input=False)[0]
    # Tags, which are in capitals, only say which form of a field was tried.
    place = ".".join(f"{part!s:.80}" for part in first["loc"] if not str(part).isupper())
    message = first["msg"].removeprefix("Value error, ")[:500]
    return BadParameter(place, message) if place else LayerlineError("InvalidRequest", message)


def _status(error: LayerlineError, path: str) -> int:
    status = _STATUS.get(error.reason, _UNAVAILABLE)
    return _TGI_STATUS.get(status, status) if path in _TGI_PATHS else status
