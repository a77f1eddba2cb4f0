"""`spec.limits`: the limits on a request, a batch and a step."""

from typing import Self

from pydantic import ConfigDict, Field, model_validator

from layerline.protocol.api_settings import (
    MAX_PAYLOAD_BYTES,
    MAX_TOKENIZER_WORKERS,
    ORDERINGS,
    LimitOrdering,
    broken_ordering,
)
from layerline.protocol.plan import DEFAULT_STEP_TOKENS
from layerline.spec.common import Section, cel


def _rule(ordering: LimitOrdering) -> tuple[str, str]:
    """Returns the CEL rule that keeps one limit below another, and its message."""
    lesser, greater = ordering.lesser, ordering.greater
    comparison = f"self.{lesser} {'<' if ordering.strictly else '<='} self.{greater}"
    return f"!has(self.{lesser}) || !has(self.{greater}) || {comparison}", ordering.complaint(lesser, greater)


class RequestLimits(Section):
    """The limits on a request, a batch and a step. One that is None has its default."""

    model_config = ConfigDict(json_schema_extra=cel(*map(_rule, ORDERINGS)))

    max_total_tokens: int | None = Field(None, ge=16, le=1 << 24)
    """The context, which is the most tokens in one sequence, prompt and output together. Defaults to the
    largest that fits, up to the model's own, and no less than 4,096 if the model allows that many. On
    GPUs it is up to an eighth shorter, if that makes room for larger steps."""
    max_step_tokens: int | None = Field(None, ge=16, le=4096)
    """The most tokens in one step through the pipeline. A lower limit shortens the pause that a long prompt
    causes other streams, and needs less memory. Defaults to 256, or to as many as 4,096 if every stage is a
    GPU with room for that."""
    max_input_tokens: int | None = Field(None, ge=1, le=1 << 24)
    """The most tokens in a prompt. Defaults to one less than the context."""
    max_batch_size: int | None = Field(None, ge=1, le=1 << 16)
    """The most sequences that a replica runs at once. The others wait. Defaults to as many as the pools
    hold. Sliding windows and recurrent state get room for so many, as far as the shards have it."""
    max_batch_tokens: int | None = Field(None, ge=16, le=1 << 26)
    """The most that the running sequences' prompts and max_tokens may add up to. If it is unset, a sequence
    takes room in the KV pool only as it grows, and is preempted if there is none."""
    max_concurrent_requests: int | None = Field(None, ge=1, le=1 << 16)
    """The most sequences that run or wait on a replica. A further request gets a 429, unless its API key is
    within an equal share of the limit. Such requests may bring the total to twice the limit. Defaults to
    1,024."""
    max_prompts_per_request: int | None = Field(None, ge=1, le=1024)
    """The most completions that one request may ask for, which is its prompts times n or best_of. Defaults to
    128."""
    max_payload_bytes: int | None = Field(None, ge=1024, le=MAX_PAYLOAD_BYTES)
    """The largest body that a request may have. Defaults to 4194304, which is 4 MiB."""
    tokenizer_workers: int | None = Field(None, ge=1, le=MAX_TOKENIZER_WORKERS)
    """How many long prompts are tokenized at once. Short ones never wait for them. Defaults to 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if ordering := broken_ordering(self.document()):
            raise ValueError(_rule(ordering)[1])
        return self

    def affecting_the_plan(self) -> "RequestLimits":
        """Returns only the limits that the planner uses. A step of 256 tokens needs no rollout."""
        steps = None if self.max_step_tokens == DEFAULT_STEP_TOKENS else self.max_step_tokens
        return RequestLimits(max_total_tokens=self.max_total_tokens, max_step_tokens=steps)
