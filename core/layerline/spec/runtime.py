"""`spec.cache` and `spec.runtime`: how shards hold and run a model."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, WithJsonSchema, model_validator

from layerline.errors import LayerlineError
from layerline.protocol.directive import EngineOptions
from layerline.protocol.model_location import KvType, ModelOptions, NumaPolicy, WireType
from layerline.protocol.plan import MAX_DRAFT_TOKENS
from layerline.quantity import parse_bytes
from layerline.spec.common import Section, cel

StorageType = Literal["EmptyDir", "ClaimPerShard", "SharedClaim", "HostPath", "None"]
_Bytes = Annotated[
    int | str,
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "pattern": r"^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$"}
    ),
]
_OBJECT_NAME = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"
_MAP_OR_LOCK = "mmap lets the kernel page weights out and mlock forbids it; choose one"
# A field, the types that need it, and the types that take it.
_FIELDS: tuple[tuple[str, tuple[StorageType, ...], tuple[StorageType, ...]], ...] = (
    ("size", ("ClaimPerShard",), ("EmptyDir", "ClaimPerShard", "SharedClaim", "HostPath")),
    ("keepFreePercent", (), ("EmptyDir", "ClaimPerShard", "SharedClaim", "HostPath")),
    ("storageClassName", (), ("ClaimPerShard",)),
    ("claimName", ("SharedClaim",), ("SharedClaim",)),
    ("path", ("HostPath",), ("HostPath",)),
)


def _rule(field: str, needing: tuple[StorageType, ...], taking: tuple[StorageType, ...]) -> tuple[str, str]:
    kind = "(has(self.type) ? self.type : 'EmptyDir')"
    rule = f"has(self.{field}) ? {kind} in {list(taking)}" + (
        f" : !({kind} in {list(needing)})" if needing else " : true"
    )
    return rule, f"{field} is for type {', '.join(taking)}" + "".join(f"; {t} needs it" for t in needing)


class Storage(Section):
    model_config = ConfigDict(json_schema_extra=cel(*(_rule(*field) for field in _FIELDS)))

    type: StorageType | None = None
    """EmptyDir (the default) lasts as long as its pod. ClaimPerShard makes a claim for each shard, which
    its replacement takes over. SharedClaim and HostPath are shared. None keeps nothing on disk."""
    size: _Bytes | None = None
    """The most that one cache may hold, and what is requested for an emptyDir or a shard's claim."""
    keep_free_percent: int | None = Field(None, ge=0, le=99)
    """How much of the disk a shard leaves free. Defaults to 16 on a node's disk, which is more than the
    kubelet evicts pods to keep, and to 0 on a claim."""
    storage_class_name: str | None = Field(None, max_length=253, pattern=_OBJECT_NAME)
    """For ClaimPerShard. Defaults to the cluster's default class."""
    claim_name: str | None = Field(None, max_length=253, pattern=_OBJECT_NAME)
    """For SharedClaim: an existing claim that all shards can mount for writing at once."""
    path: str | None = Field(None, max_length=1024, pattern="^/")
    """For HostPath: a folder that exists on every node, and that the shards' user can write to."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        given, kind = self.document(), self.type or "EmptyDir"
        for field, needing, taking in _FIELDS:
            if kind not in taking if field in given else kind in needing:
                raise ValueError(_rule(field, needing, taking)[1])
        try:
            if self.size is not None and parse_bytes(self.size) < 1 << 20:
                raise ValueError("size must be at least 1Mi; type None turns the cache off")
        except LayerlineError:
            raise ValueError("size must be an amount such as 40Gi") from None
        return self


class Cache(Section):
    tokens: int | None = Field(None, ge=16, le=1 << 26)
    """The size of the KV pool that all requests share. Defaults to what fits, from one to four contexts."""
    key_type: KvType | None = None
    """How the KV pool stores keys. Defaults to f16. A change is rolled out like a new model."""
    value_type: KvType | None = None
    """How the KV pool stores values. Defaults to f16. A change is rolled out like a new model."""
    prefixes: bool | None = None
    """Whether a prompt reuses the KV of an earlier one that began alike. Defaults to true. Clients can
    tell a hit, so turn it off where they must not learn what others have asked."""
    storage: Storage = Storage()
    """Where shards keep weights on disk. A change replaces the shard pods."""


class Speculation(Section):
    lookup: bool | None = None
    """Whether tokens are guessed from the request's own text. Defaults to true."""
    max_guesses: int | None = Field(None, ge=0, le=MAX_DRAFT_TOKENS)
    """The most tokens that one request guesses in a step. Defaults to 15; 0 turns speculation off."""


class Runtime(Section):
    model_config = ConfigDict(
        json_schema_extra=cel(
            ("!(has(self.mmap) && self.mmap && has(self.mlock) && self.mlock)", _MAP_OR_LOCK)
        )
    )

    mmap: bool | None = None
    """CPU shards hold weights in mapped files, which the kernel may page out. Defaults to false."""
    mlock: bool | None = None
    """CPU shards lock weights in memory, so that they are never swapped. Defaults to false."""
    wire_type: WireType | None = None
    """How activations travel between shards. Defaults to f32. The others are smaller and lose a little."""
    numa: NumaPolicy | None = None
    """interleave spreads a CPU shard's memory over all NUMA nodes; local keeps its memory and threads on
    one. Defaults to off."""
    prefill_threads: int | None = Field(None, ge=1, le=1024)
    """The most threads that a CPU shard uses for a step with a prompt. Defaults to all of its cores."""
    decode_threads: int | None = Field(None, ge=1, le=1024)
    """The same for other steps, which a few threads may already run at the speed of the memory."""
    speculation: Speculation = Speculation()
    """Guessing tokens, so that one trip round the shards yields several. It changes no answer."""
    structured_output: bool | None = None
    """Whether requests may bring a schema, regex or grammar, or force a tool call. Defaults to true."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mmap and self.mlock:
            raise ValueError(_MAP_OR_LOCK)
        return self


def model_options(cache: Cache, runtime: Runtime) -> ModelOptions:
    chosen = cache.model_dump(include={"key_type", "value_type"}, exclude_none=True)
    chosen |= runtime.model_dump(include={"mmap", "mlock", "wire_type", "numa"}, exclude_none=True)
    return ModelOptions(**chosen)


def engine_options(cache: Cache, runtime: Runtime) -> EngineOptions:
    guessing = runtime.speculation
    chosen = {"prefixes": cache.prefixes, "lookup": guessing.lookup, "guesses": guessing.max_guesses}
    chosen |= {"prefill_threads": runtime.prefill_threads, "decode_threads": runtime.decode_threads}
    return EngineOptions(**{name: value for name, value in chosen.items() if value is not None})
