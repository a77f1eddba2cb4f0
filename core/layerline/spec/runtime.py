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
# Each row has a field of `Storage`, the types that need it, and the types that allow it.
_FIELDS: tuple[tuple[str, tuple[StorageType, ...], tuple[StorageType, ...]], ...] = (
    ("size", ("ClaimPerShard",), ("EmptyDir", "ClaimPerShard", "SharedClaim", "HostPath")),
    ("keepFreePercent", (), ("EmptyDir", "ClaimPerShard", "SharedClaim", "HostPath")),
    ("storageClassName", (), ("ClaimPerShard",)),
    ("claimName", ("SharedClaim",), ("SharedClaim",)),
    ("path", ("HostPath",), ("HostPath",)),
)


def _rule(field: str, needing: tuple[StorageType, ...], taking: tuple[StorageType, ...]) -> tuple[str, str]:
    """Returns the CEL rule for one row of `_FIELDS`, and its message."""
    kind = "(has(self.type) ? self.type : 'EmptyDir')"
    rule = f"has(self.{field}) ? {kind} in {list(taking)}" + (
        f" : !({kind} in {list(needing)})" if needing else " : true"
    )
    return rule, f"{field} is for type {', '.join(taking)}" + "".join(f"; {t} needs it" for t in needing)


class Storage(Section):
    """The volume of each shard's disk cache."""

    model_config = ConfigDict(json_schema_extra=cel(*(_rule(*field) for field in _FIELDS)))

    type: StorageType | None = None
    """The kind of volume that holds a shard's disk cache. EmptyDir, the default, lasts as long as its pod.
    ClaimPerShard makes a PVC for each shard, which the shard's replacement takes over. SharedClaim is one PVC
    for all shards, and HostPath is a folder on each node. None keeps nothing on disk."""
    size: _Bytes | None = None
    """The most that one disk cache may hold. It is also the size that is requested for an emptyDir or a
    shard's PVC."""
    keep_free_percent: int | None = Field(None, ge=0, le=99)
    """The percentage of the disk that a shard leaves free. Defaults to 16 on a node's disk, so that the
    kubelet does not evict pods for lack of space, and to 0 on a PVC."""
    storage_class_name: str | None = Field(None, max_length=253, pattern=_OBJECT_NAME)
    """The storage class of the PVCs that ClaimPerShard makes. Defaults to the cluster's default class."""
    claim_name: str | None = Field(None, max_length=253, pattern=_OBJECT_NAME)
    """The PVC that SharedClaim uses. It must exist, and all shards must be able to mount it for writing at
    once."""
    path: str | None = Field(None, max_length=1024, pattern="^/")
    """The folder that HostPath uses. It must exist on every node, and the shards' user must be able to write
    to it."""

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
    """The KV pool, the prefix cache and the shards' disk cache."""

    tokens: int | None = Field(None, ge=16, le=1 << 26)
    """The size in tokens of the KV pool, which all of a replica's requests share. Defaults to what fits, from
    one to four contexts, or on GPUs to 2,048 tokens for each row of a step if that is more."""
    key_type: KvType | None = None
    """The type in which the KV pool stores keys. Defaults to f16. A change is rolled out like a new model."""
    value_type: KvType | None = None
    """The type in which the KV pool stores values. Defaults to f16. A change is rolled out like a new
    model."""
    prefixes: bool | None = None
    """Whether a prompt reuses the KV of an earlier one with the same start. Defaults to true. Each API key
    and cache_salt has its own prefix cache. Clients that share both can tell from a hit what the others have
    sent."""
    storage: Storage = Storage()
    """The disk cache, in which shards keep the weights that they have fetched. A change replaces the shard
    pods."""


class Speculation(Section):
    """The settings of speculative decoding."""

    lookup: bool | None = None
    """Whether the n-gram proposer takes draft tokens from the request's own text. Defaults to true."""
    max_guesses: int | None = Field(None, ge=0, le=MAX_DRAFT_TOKENS)
    """The most draft tokens for one sequence in one step. Defaults to 15, and 0 turns speculative decoding
    off."""


class Runtime(Section):
    """How shards hold and run the model."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            ("!(has(self.mmap) && self.mmap && has(self.mlock) && self.mlock)", _MAP_OR_LOCK)
        )
    )

    mmap: bool | None = None
    """Whether CPU shards hold weights in mapped files, which the kernel may page out. Defaults to false."""
    mlock: bool | None = None
    """Whether CPU shards lock weights in memory, so that they are never swapped. Defaults to false."""
    wire_type: WireType | None = None
    """The type in which activations travel between shards. Defaults to f32. The other types are smaller, and
    lose a little precision."""
    numa: NumaPolicy | None = None
    """How a CPU shard uses NUMA nodes. With interleave, its memory is spread over all of them. With local,
    its memory and threads stay on one. Defaults to off."""
    prefill_threads: int | None = Field(None, ge=1, le=1024)
    """The most threads that a CPU shard uses for a step with prompt tokens. Defaults to all of its cores."""
    decode_threads: int | None = Field(None, ge=1, le=1024)
    """The most threads that a CPU shard uses for any other step. A few may already use all of the memory's
    bandwidth. Defaults to all of its cores."""
    speculation: Speculation = Speculation()
    """Speculative decoding, in which one step checks several draft tokens. It does not change the output."""
    structured_output: bool | None = None
    """Whether requests may bring a schema, regex or grammar, or force a tool call. Defaults to true."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mmap and self.mlock:
            raise ValueError(_MAP_OR_LOCK)
        return self


def model_options(cache: Cache, runtime: Runtime) -> ModelOptions:
    """Returns the settings that change how shards hold a model, and so are part of its revision."""
    chosen = cache.model_dump(include={"key_type", "value_type"}, exclude_none=True)
    chosen |= runtime.model_dump(include={"mmap", "mlock", "wire_type", "numa"}, exclude_none=True)
    return ModelOptions(**chosen)


def engine_options(cache: Cache, runtime: Runtime) -> EngineOptions:
    """Returns the settings that can change without reloading the model."""
    speculation = runtime.speculation
    chosen = {"prefixes": cache.prefixes, "lookup": speculation.lookup, "guesses": speculation.max_guesses}
    chosen |= {"prefill_threads": runtime.prefill_threads, "decode_threads": runtime.decode_threads}
    return EngineOptions(**{name: value for name, value in chosen.items() if value is not None})
