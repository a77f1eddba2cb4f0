"""Defines what a coordinator accepts from clients, and how those limits must relate to each other."""

from collections.abc import Mapping
from typing import NamedTuple

from layerline.record import Record

MAX_PAYLOAD_BYTES = 64 << 20
MAX_TOKENIZER_WORKERS = 64
# An origin is written as a browser sends it: in lower case, and with no path.
ORIGIN_PATTERN = r"^(\*|[a-z][a-z0-9+.-]*://[a-z0-9:._\[\]-]+)$"
# A host has no scheme or port. `*.DOMAIN` stands for all the names below a domain, and `*` for any name.
HOST_PATTERN = r"^(\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*)$"


class ApiSettings(Record):
    """The HTTP API's limits and switches. They come with each directive, so a change restarts nothing."""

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
    """A rule that one field of `spec.limits` must not exceed another, wherever both are set."""

    lesser: str
    greater: str
    strictly: bool
    why: str

    def complaint(self, lesser: str, greater: str) -> str:
        """Returns the message for a user who broke the rule, and who knows the limits by these names."""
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
    """Returns the first rule that the limits break. They are keyed by their fields in `spec.limits`."""
    for ordering in ORDERINGS:
        lesser, greater = limits.get(ordering.lesser), limits.get(ordering.greater)
        if lesser and greater and lesser + ordering.strictly > greater:
            return ordering
    return None
