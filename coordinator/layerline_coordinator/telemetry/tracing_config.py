"""Configures tracing from the standard variables, and refuses bad values that the SDK would pass over."""

import os
import re
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from layerline.errors import LayerlineError

if TYPE_CHECKING:  # The OpenTelemetry SDK is slow to import, and most servers never need it.
    from layerline_coordinator.telemetry.otlp_exporter import Tracing

_SAMPLERS = [
    prefix + name for prefix in ("", "parentbased_") for name in ("always_on", "always_off", "traceidratio")
]
_HEADER = re.compile(r'\s*([\w.-]+\s*=[^";\\]*)?', re.ASCII)
_COUNTS = (
    "OTEL_BSP_MAX_QUEUE_SIZE",
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE",
    "OTEL_BSP_SCHEDULE_DELAY",
    "OTEL_BSP_EXPORT_TIMEOUT",
)


def tracing_from_environment() -> "Tracing | None":
    """Returns None unless a collector is named. Raises `InvalidTracing` for a bad variable."""
    endpoint = _otlp_variable("ENDPOINT")
    off = _word("OTEL_SDK_DISABLED") == "true" or _word("OTEL_TRACES_EXPORTER") == "none"
    if off or not os.environ.get(endpoint):
        return None
    if not _is_url(os.environ[endpoint]):  # The message does not quote it, since it may hold a password.
        raise _refusal(f"{endpoint} must be a URL such as http://collector:4318")
    headers = _otlp_variable("HEADERS")  # The SDK would log a malformed header, key and all.
    if not all(map(_HEADER.fullmatch, os.environ.get(headers, "").split(","))):
        raise _refusal(f"{headers} must be name=value pairs with commas between, the values URL-encoded")
    _check_choice(_otlp_variable("PROTOCOL"), ["http/protobuf"])
    _check_choice("OTEL_TRACES_EXPORTER", ["otlp", "none"])
    _check_choice("OTEL_TRACES_SAMPLER", _SAMPLERS)
    if _word("OTEL_TRACES_SAMPLER").endswith("ratio") and not _is_ratio(_word("OTEL_TRACES_SAMPLER_ARG")):
        raise _refusal("OTEL_TRACES_SAMPLER_ARG must be a number from 0 to 1")
    for name in _COUNTS:
        if name in os.environ and not _word(name).isdecimal():
            raise _refusal(f"{name} must be a whole number")
    try:
        # Only now is the SDK known to be needed.
        from layerline_coordinator.telemetry.otlp_exporter import Tracing

        return Tracing()
    except ValueError as error:
        raise _refusal(f"an OTEL_ variable is wrong: {error}") from None


def _otlp_variable(setting: str) -> str:
    """Returns the name of the variable in force, where the one for traces overrides the general one."""
    own = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    return own if os.environ.get(own) else f"OTEL_EXPORTER_OTLP_{setting}"


def _word(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _check_choice(name: str, choices: list[str]) -> None:
    if (given := os.environ.get(name)) and given.lower() not in choices:
        raise _refusal(f"{name} is {given!r:.80}, but takes only: {', '.join(choices)}")


def _is_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and " " not in text
    except ValueError:
        return False


def _is_ratio(text: str) -> bool:
    try:
        return 0 <= float(text or 1) <= 1
    except ValueError:
        return False


def _refusal(message: str) -> LayerlineError:
    return LayerlineError("InvalidTracing", message)
