"""What a coordinator accepts from clients. It comes with each directive, so a change restarts nothing."""

from collections.abc import Mapping
from typing import NamedTuple

from layerline.record import Record

MAX_PAYLOAD_BYTES = 64 << 20
MAX_TOKENIZER_WORKERS = 64
# As a browser sends it: in lower case, and with no path.
ORIGIN_PATTERN = r"^(\*|[a-z][a-z0-9+.-]*://[a-z0-9:._\[\]-]+)$"
# A name with no scheme or port, `*.` and a domain for all the names below that, or `*` for any.
HOST_PATTERN = r"^(\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*)$"


class ApiSettings(Record):
    input_tokens: int | None = None
    batch_size: int | None = None
    batch_tokens: int | None = None
    concurrent_requests: int = 1024
    prompts_per_request: int = 128
    payload_bytes: int = 4 << 20
    tokenizer_workers: int = 1
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    structured_output: bool = True


class LimitOrdering(NamedTuple):
    """Of two limits, by their fields in `spec.limits`. It holds wherever both are set."""

    lesser: str
    greater: str
    strictly: bool
    why: str

    def complaint(self, lesser: str, greater: str) -> str:
        return f"{lesser} must be {'less than' if self.strictly else 'at most'} {greater}, or {self.why}"


ORDERINGS = (
    LimitOrdering("maxInputTokens", "maxTotalTokens", True, "no room is left for an answer"),
    LimitOrdering("maxInputTokens", "maxBatchTokens", True, "no room is left for an answer"),
    LimitOrdering("maxTotalTokens", "maxBatchTokens", False, "the longest request could not run"),
    LimitOrdering("maxStepTokens", "maxBatchTokens", False, "no step could be full"),
    LimitOrdering("maxBatchSize", "maxConcurrentRequests", False, "no batch could be full"),
    LimitOrdering(
        "maxPromptsPerRequest", "maxConcurrentRequests", False, "the largest request could not run"
    ),
)


def broken_ordering(limits: Mapping[str, int | None]) -> LimitOrdering | None:
    for ordering in ORDERINGS:
        lesser, greater = limits.get(ordering.lesser), limits.get(ordering.greater)
        if lesser and greater and lesser + ordering.strictly > greater:
            return ordering
    return None
