"""What a user writes in an InferenceCluster. The CRD is generated from it, docstrings included.

Defaults live here and not in the CRD, where they would be stored for good. Each CEL rule has a
validator beside it, for manifests that are read without an API server.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

from layerline.control.goal import Rebalancing
from layerline.errors import LayerlineError
from layerline.plan import DEFAULT_STEP_TOKENS, LayerRange, Patience
from layerline.planner import Limits
from layerline.sources.uri import HubModel, LocalFile, parse_uri

GROUP = "layerline.dev"
VERSION = "v1alpha1"
KIND = "InferenceCluster"
PLURAL = "inferenceclusters"
# The standby plans grow with the square of this, and are stored in one ConfigMap.
MAX_SHARD_PODS = 48

_GPU_RESOURCE = re.compile(r".+/(gpu|mig-).*")
_QUANTITY = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$"
_HUB_NAME = "[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_HUB_URI = f"hf://{_HUB_NAME}/{_HUB_NAME}(/[^@:]+[.]gguf|:[A-Za-z0-9_-]+)?(@[A-Za-z0-9_][A-Za-z0-9_./-]*)?"
_CLAIM_URI = "pvc://[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/.+"
_URI_FORMS = "must be hf://ORG/REPO[/FILE.gguf|:QUANTIZATION][@REVISION] or pvc://CLAIM/PATH.gguf"
_HUB_ONLY = "tokenSecretRef and endpoint apply only to an hf:// model"
_EMPTY_RANGE = "end must be greater than start: a range includes its start and excludes its end"
_TOO_MANY_PODS = f"all groups together may have at most {MAX_SHARD_PODS} pods, spares included"
_SMALL_CACHE = "cache.tokens must be at least limits.maxTotalTokens, or the longest request could not run"

Quantity = Annotated[int | str, WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": _QUANTITY})]
Schemaless = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]


def cel(*rules: tuple[str, str]) -> dict[str, Any]:
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def keyed_by(key: str) -> dict[str, Any]:
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        use_attribute_docstrings=True,
    )

    def document(self) -> dict[str, Any]:
        """As Kubernetes spells it."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Resources(Section):
    limits: dict[str, Quantity] = Field({}, max_length=16)
    """The most that the container may use."""
    requests: dict[str, Quantity] = Field({}, max_length=16)
    """What the scheduler sets aside for it. Defaults to the limits."""


class Toleration(Section):
    key: str | None = None
    """The taint's key. Empty, with the operator Exists, matches every taint."""
    operator: Literal["Equal", "Exists"] | None = None
    """Equal (the default) compares the value; Exists matches any."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Unset matches all."""
    toleration_seconds: int | None = None
    """For NoExecute, how long the pod stays after the taint appears."""


class Placement(Section):
    resources: Resources | None = None
    """The container's CPU, memory and devices, as in a Pod."""
    node_selector: dict[str, str] = Field({}, max_length=32)
    """Labels that a pod's node must have."""
    tolerations: list[Toleration] = Field([], max_length=32)
    """Taints that the pods tolerate."""
    pod_template: Schemaless = {}
    """Pod metadata and spec, merged over the operator's own. The container is named after its role:
    shard, coordinator or source."""


class SecretKey(Section):
    name: str = Field(min_length=1, max_length=253)
    """A Secret in the resource's namespace."""
    key: str = Field(min_length=1, max_length=253)
    """The key that holds the token."""


class Model(Section):
    model_config = ConfigDict(
        json_schema_extra=cel(
            ("self.uri.startsWith('hf://') || !(has(self.tokenSecretRef) || has(self.endpoint))", _HUB_ONLY)
        )
    )

    uri: str = Field(
        max_length=1024,
        json_schema_extra=cel(
            (f"self.matches('^({_HUB_URI}|{_CLAIM_URI})$')", _URI_FORMS),
            ("!self.matches('[/@][.][.]([/@]|$)')", "must not contain '..'"),
        ),
    )
    """hf://ORG/REPO, then optionally /FILE.gguf or :QUANTIZATION, then optionally @REVISION; or
    pvc://CLAIM/PATH.gguf. A repository with only safetensors is converted to Q8_0, or to :Q4_0 or :F16.
    It is pinned to one revision until uri or endpoint changes."""
    token_secret_ref: SecretKey | None = None
    """The hub token for a private or gated repository. Only the source pod sees it."""
    endpoint: str | None = Field(None, max_length=1024, pattern=r"^https?://[^ ]+$")
    """The URL of a hub mirror."""
    source: Placement = Placement()
    """The pod that reads, converts and serves the model's file."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        uri = parse_uri(self.uri)
        if isinstance(uri, LocalFile):
            raise ValueError(f"uri {_URI_FORMS}")
        if not isinstance(uri, HubModel) and (self.token_secret_ref or self.endpoint):
            raise ValueError(_HUB_ONLY)
        return self


class Layers(Section):
    model_config = ConfigDict(json_schema_extra=cel(("self.start < self.end", _EMPTY_RANGE)))

    start: int = Field(ge=0)
    """The first layer, counted from 0."""
    end: int = Field(ge=0)
    """The first layer left out."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.start >= self.end:
            raise ValueError(_EMPTY_RANGE)
        return self


class ShardGroup(Placement):
    name: str = Field(max_length=16, pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$")
    """Part of its pods' names."""
    count: int = Field(1, ge=1, le=MAX_SHARD_PODS)
    """How many pods may be given layers. Defaults to 1."""
    spares: int = Field(0, ge=0, le=MAX_SHARD_PODS)
    """How many more pods stand by, empty, to take the layers of one that is lost. Defaults to 0."""
    layers: Layers | None = None
    """Pins a range of layers to this group, whose pods divide it. Unset, the planner chooses."""

    @property
    def pods(self) -> int:
        return self.count + self.spares

    @property
    def pin(self) -> LayerRange | None:
        return LayerRange(start=self.layers.start, end=self.layers.end) if self.layers else None

    @property
    def wants_gpu(self) -> bool:
        limits = self.resources.limits if self.resources else {}
        return any(_GPU_RESOURCE.fullmatch(name) and str(amount) != "0" for name, amount in limits.items())


class Service(Section):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """How the Service is exposed. Defaults to ClusterIP."""
    annotations: dict[str, str] = Field({}, max_length=64)
    """Put on the Service, for instance to configure a load balancer."""


class RequestLimits(Section):
    max_total_tokens: int | None = Field(None, ge=16, le=1 << 24)
    """The context: the most tokens in one request, prompt and answer together. Defaults to the largest
    that fits, up to the model's own and no less than 4,096 where the model has that many."""
    max_step_tokens: int = Field(DEFAULT_STEP_TOKENS, ge=16, le=4096)
    """The most tokens in one step through the shards. Fewer shorten the pause that a long prompt causes
    other streams, and need less memory. Defaults to 256."""


class Cache(Section):
    tokens: int | None = Field(None, ge=16, le=1 << 26)
    """The size of the KV pool that all requests share. Defaults to what fits, from one to four contexts."""


class Recovery(Section):
    detection_seconds: int = Field(int(Patience().detection_seconds), ge=1, le=600)
    """How long a shard may be silent before its layers are given to others. Defaults to 5."""
    hold_seconds: int = Field(int(Patience().hold_seconds), ge=1, le=86400)
    """How long requests wait for a working set of shards before they get a 503. Defaults to 300."""


class Rebalance(Section):
    enabled: bool = Rebalancing().enabled
    """Whether layers move off a shard that stays slower than the others. Defaults to true."""
    threshold_percent: int = Field(round(100 * Rebalancing().threshold), ge=1, le=1000)
    """How much slower than in the best split the slowest stage must be. Defaults to 25."""
    min_samples: int = Field(Rebalancing().min_samples, ge=1, le=1_000_000)
    """How many steps must have been timed on every shard. Defaults to 200."""
    cooldown_seconds: int = Field(int(Rebalancing().cooldown_seconds), ge=0, le=86400)
    """How long a plan serves before it is judged. Defaults to 120."""


class InferenceClusterSpec(Section):
    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "!has(self.cache) || !has(self.cache.tokens) || !has(self.limits)"
                " || !has(self.limits.maxTotalTokens) || self.cache.tokens >= self.limits.maxTotalTokens",
                _SMALL_CACHE,
            )
        )
    )

    model: Model
    """The model to serve."""
    shards: list[ShardGroup] = Field(
        min_length=1,
        max_length=MAX_SHARD_PODS,
        json_schema_extra=keyed_by("name")
        | cel(
            (
                "self.map(g, (has(g.count) ? g.count : 1) + (has(g.spares) ? g.spares : 0)).sum()"
                f" <= {MAX_SHARD_PODS}",
                _TOO_MANY_PODS,
            )
        ),
    )
    """Groups of like pods, which share the model's layers by their memory and speed. A group whose limits
    name a GPU runs on it."""
    coordinator: Placement = Placement()
    """The pod that serves the HTTP API and schedules requests."""
    service: Service = Service()
    """The Service, which is named after the resource and listens on port 8080."""
    limits: RequestLimits = RequestLimits()
    """Limits on a request and on a step."""
    cache: Cache = Cache()
    """The KV cache."""
    recovery: Recovery = Recovery()
    """What happens when a shard is lost."""
    rebalance: Rebalance = Rebalance()
    """When layers move because of measured speed."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [group.name for group in self.shards]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"more than one group of shards is named {', '.join(repeated)}")
        if sum(group.pods for group in self.shards) > MAX_SHARD_PODS:
            raise ValueError(_TOO_MANY_PODS)
        if self.cache.tokens and self.cache.tokens < (self.limits.max_total_tokens or 0):
            raise ValueError(_SMALL_CACHE)
        return self

    def planner_limits(self) -> Limits:
        return Limits(
            context=self.limits.max_total_tokens,
            cache_tokens=self.cache.tokens,
            step_tokens=self.limits.max_step_tokens,
        )

    def patience(self) -> Patience:
        return Patience(
            detection_seconds=self.recovery.detection_seconds, hold_seconds=self.recovery.hold_seconds
        )

    def rebalancing(self) -> Rebalancing:
        return Rebalancing(
            enabled=self.rebalance.enabled,
            threshold=self.rebalance.threshold_percent / 100,
            min_samples=self.rebalance.min_samples,
            cooldown_seconds=self.rebalance.cooldown_seconds,
        )


def parse_spec(document: object) -> InferenceClusterSpec:
    """Reads the `spec` of a manifest, or raises `InvalidSpec` naming each field that is wrong."""
    try:
        return InferenceClusterSpec.model_validate(document)
    except ValidationError as error:
        faults = [
            ".".join(map(str, ("spec", *fault["loc"]))) + ": " + fault["msg"].removeprefix("Value error, ")
            for fault in error.errors()
        ]
        raise LayerlineError("InvalidSpec", "; ".join(faults)) from None
