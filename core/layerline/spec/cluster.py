"""The spec as a whole, its smaller sections, and its translation into the control loop's settings."""

from typing import Self, TypeVar

from pydantic import ConfigDict, Field, ValidationError, model_validator

from layerline.control.desired_state import Rebalancing
from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits, Objective
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.directive import EngineOptions, Timeouts
from layerline.protocol.model_location import MAX_RANKS, ModelOptions
from layerline.protocol.plan import MAX_SHARDS
from layerline.sources.uri import ENDPOINT_PATTERN
from layerline.spec.common import Placement, Section, cel, keyed_by
from layerline.spec.limits import RequestLimits
from layerline.spec.model import Model
from layerline.spec.rollout import MAX_REPLICAS, Rollout
from layerline.spec.runtime import Cache, Runtime, engine_options, model_options
from layerline.spec.security import Security
from layerline.spec.service import Service
from layerline.spec.shards import ShardGroup

SectionT = TypeVar("SectionT", bound=Section)
GROUP = "layerline.dev"
VERSION = "v1alpha1"
KIND = "InferenceCluster"
PLURAL = "inferenceclusters"

_TOO_MANY_PODS = f"all groups together may have at most {MAX_SHARDS} pods, spares included"
_WITHIN_CACHE = {
    name: f"cache.tokens must be at least limits.{name}, or {why}"
    for name, why in [
        ("maxTotalTokens", "the longest request could not run"),
        ("maxInputTokens", "the longest prompt could not run"),
        ("maxBatchTokens", "no batch could be full"),
    ]
}


class Observability(Section):
    """Where traces go, and how many requests are traced."""

    otlp_endpoint: str | None = Field(None, max_length=1024, pattern=f"^{ENDPOINT_PATTERN}$")
    """Where traces are sent as OTLP over HTTP, such as http://collector.monitoring:4318. If it is unset,
    nothing is traced."""
    trace_sample_percent: int = Field(100, ge=0, le=100)
    """The percentage of requests that are traced, among those that have no traceparent header. Defaults to
    100."""


class Parallelism(Section):
    """How the model is divided between the shards."""

    objective: Objective | None = None
    """What the planner optimises. With throughput, the default, it makes the slowest stage as fast as
    possible, which suits many clients. With latency, it makes a token's pass through the whole pipeline
    shortest, which suits a few."""
    tensor: int | None = Field(None, ge=1, le=MAX_RANKS)
    """The size of a tensor-parallel group, whose shards or devices each hold a part of the same layers and
    work as one stage. They need a fast link. Defaults to 1. A change is rolled out like a new model."""


class Recovery(Section):
    """The timeouts that apply when a shard is lost."""

    detection_seconds: int = Field(int(Timeouts().detection_seconds), ge=1, le=600)
    """How long a shard may be silent before it counts as lost and its layers are given to others. Defaults to
    5."""
    hold_seconds: int = Field(int(Timeouts().hold_seconds), ge=1, le=86400)
    """How long requests wait for a working pipeline before they get a 503. Defaults to 300."""


class Rebalance(Section):
    """When layers move because of the shards' measured speed."""

    enabled: bool = Rebalancing().enabled
    """Whether layers move off a shard that stays slower than the others. Defaults to true."""
    threshold_percent: int = Field(round(100 * Rebalancing().threshold), ge=1, le=1000)
    """How much slower the slowest stage must be than it would be in the best split, before layers move.
    Defaults to 25."""
    min_samples: int = Field(Rebalancing().min_samples, ge=1, le=1_000_000)
    """How many steps must have been timed on every shard before layers move. Defaults to 200."""
    cooldown_seconds: int = Field(int(Rebalancing().cooldown_seconds), ge=0, le=86400)
    """How long a plan serves before it is compared with the best split. Defaults to 120."""
    request: int = Field(0, ge=0)
    """Change this number to have each replica compare its split with the best one now, whatever the other
    fields of rebalance say."""


class InferenceClusterSpec(Section):
    """The `spec` of an InferenceCluster. Its methods give each part of the system its own settings."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            *(
                (
                    "!has(self.cache) || !has(self.cache.tokens) || !has(self.limits)"
                    f" || !has(self.limits.{name}) || self.cache.tokens >= self.limits.{name}",
                    complaint,
                )
                for name, complaint in _WITHIN_CACHE.items()
            )
        )
    )

    model: Model
    """The model to serve."""
    replicas: int = Field(1, ge=0, le=MAX_REPLICAS)
    """How many replicas serve the model. Each has a coordinator and all the pods of spec.shards. Defaults to
    1."""
    shards: list[ShardGroup] = Field(
        min_length=1,
        max_length=MAX_SHARDS,
        json_schema_extra=keyed_by("name")
        | cel(
            (
                "self.map(g, (has(g.count) ? g.count : 1) + (has(g.spares) ? g.spares : 0)).sum()"
                f" <= {MAX_SHARDS}",
                _TOO_MANY_PODS,
            )
        ),
    )
    """The groups of identical shard pods, which share the model's layers according to their memory and speed.
    A group whose limits name a GPU runs on it. A shard is planned within its memory request, which the
    operator chooses if the group sets none."""
    coordinator: Placement = Placement()
    """The coordinator pod, which serves the HTTP API and schedules requests."""
    service: Service = Service()
    """The Service, which is named after the resource and listens on port 8080."""
    limits: RequestLimits = RequestLimits()
    """The limits on a request, on a batch and on a step."""
    cache: Cache = Cache()
    """The KV cache, and where shards keep weights on disk."""
    runtime: Runtime = Runtime()
    """How shards hold and run the model."""
    parallelism: Parallelism = Parallelism()
    """How the model is divided between the shards."""
    rollout: Rollout = Rollout()
    """How an edit reaches the replicas."""
    recovery: Recovery = Recovery()
    """What happens when a shard is lost."""
    rebalance: Rebalance = Rebalance()
    """When layers move because of the shards' measured speed."""
    security: Security = Security()
    """The API's keys, the rotation of certificates, and the NetworkPolicy."""
    observability: Observability = Observability()
    """Where the requests' OpenTelemetry traces are sent."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [group.name for group in self.shards]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"more than one group of shards is named {', '.join(repeated)}")
        if sum(group.pods for group in self.shards) > MAX_SHARDS:
            raise ValueError(_TOO_MANY_PODS)
        for name, complaint in _WITHIN_CACHE.items():
            if self.cache.tokens and self.cache.tokens < self.limits.document().get(name, 0):
                raise ValueError(complaint)
        return self

    def planner_limits(self) -> Limits:
        return Limits(
            context=self.limits.max_total_tokens,
            cache_tokens=self.cache.tokens,
            step_tokens=self.limits.max_step_tokens,
            objective=self.parallelism.objective or Limits().objective,
        )

    def model_options(self) -> ModelOptions:
        options = model_options(self.cache, self.runtime)
        return options.model_copy(update={"tensor_parallel": self.parallelism.tensor or 1})

    def engine_options(self) -> EngineOptions:
        return engine_options(self.cache, self.runtime)

    def api_settings(self) -> ApiSettings:
        given = {name.removeprefix("max_"): value for name, value in self.limits}
        given |= {
            "cors_origins": self.service.cors_origins,
            "allowed_hosts": self.service.allowed_hosts,
            "structured_output": self.runtime.structured_output,
        }
        return ApiSettings(
            **{name: given[name] for name in ApiSettings.model_fields if given[name] is not None}
        )

    def timeouts(self) -> Timeouts:
        return Timeouts(
            detection_seconds=self.recovery.detection_seconds, hold_seconds=self.recovery.hold_seconds
        )

    def rebalancing(self) -> Rebalancing:
        return Rebalancing(
            enabled=self.rebalance.enabled,
            threshold=self.rebalance.threshold_percent / 100,
            min_samples=self.rebalance.min_samples,
            cooldown_seconds=self.rebalance.cooldown_seconds,
            request=self.rebalance.request,
        )


def parse_spec(document: object) -> InferenceClusterSpec:
    """Reads the `spec` of a manifest, or raises `InvalidSpec` naming each field that is wrong."""
    return _parsed(InferenceClusterSpec, document, "spec")


def parse_security(spec: dict[str, object]) -> Security:
    """Reads `spec.security` alone, so that it applies even while the rest of the spec is invalid."""
    return _parsed(Security, spec.get("security", {}), "spec.security")


def _parsed(kind: type[SectionT], document: object, place: str) -> SectionT:
    try:
        return kind.model_validate(document, by_name=False)
    except ValidationError as error:
        faults = [
            ".".join(map(str, (place, *fault["loc"]))) + ": " + fault["msg"].removeprefix("Value error, ")
            for fault in error.errors()
        ]
        raise LayerlineError("InvalidSpec", "; ".join(faults)) from None
