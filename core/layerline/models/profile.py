"""All that the planner knows of a model: bytes and multiplications, layer by layer."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Self

from layerline.models.attention import LatentAttention
from layerline.models.cache_spec import CacheGroup
from layerline.models.compressed_attention import CompressedAttention
from layerline.models.connections import HeadConnection
from layerline.models.draft_model import MAX_SEQUENCES, PASS_TOKENS, pool_pages, state_slots
from layerline.models.expert_streaming import STREAMED_TYPES
from layerline.models.features import KvShape, StateShape
from layerline.models.layout import Architecture, Layer
from layerline.models.mtp_head import hidden_state_shape, hidden_state_width, mtp_obstacle, runnable_mtp
from layerline.models.projection import Projection, flattened
from layerline.models.rank_share import RankShare
from layerline.models.tensor_parallel import partition_for_rank
from layerline.models.tensor_types import kv_row_bytes, loaded_bytes
from layerline.protocol.directive import EngineOptions
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS, Sizing
from layerline.record import Record

# Per-layer embeddings take up to twice so many buffers, to be made, encoded and decoded.
_STREAM_COPIES = 4
# Several residual streams, or carried columns, are also copied on their way between stages.
_WIDE_STREAM_COPIES = 10
_MTP_UNUSED = "the model's multi-token prediction head proposes no tokens, because "


class PartProfile(Record):
    """What one layer, or the head, takes in memory and in arithmetic."""

    weight_bytes: int
    macs: int  # multiply-accumulates for one token
    kv_bytes_per_token: int = 0
    windowed: bool = False  # its KV is in the sliding windows' cache group
    # A layer with caches in both groups has the full group's above, and the windows' here.
    window_bytes_per_token: int = 0
    state_bytes: int = 0  # one slot of its recurrent state
    kv_source: int | None = None  # the earlier layer whose KV it reads, which must be on the same stage
    idle_bytes: int = 0  # the part of the weights that is in experts which one token does not use
    expert_bytes: int = 0  # the weights of all routed experts
    expert_share: float = 1.0  # the part of those that one token uses
    expert_macs: int = 0  # the part of `macs` that is in those
    expert_vector_bytes: int = 0  # their biases and scales
    streamed: bool = False  # whether a GPU can stream them from host memory
    disk_bytes: int = 0  # its n-gram table, which stays on the shard's disk and is not among the weights

    @property
    def full_token_bytes(self) -> int:
        """What one token takes in the full cache group."""
        return 0 if self.windowed else self.kv_bytes_per_token

    @property
    def window_token_bytes(self) -> int:
        """What one token takes in the sliding windows' cache group."""
        return self.windowed * self.kv_bytes_per_token + self.window_bytes_per_token

    @property
    def token_bytes(self) -> int:
        return self.kv_bytes_per_token + self.window_bytes_per_token

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        sizes = self.full_token_bytes, self.window_token_bytes, self.state_bytes
        return tuple(group for group in CacheGroup if sizes[group])

    @property
    def host_bytes(self) -> int:
        """What its routed experts take in host memory. The card keeps a copy of their biases and scales."""
        return self.expert_bytes + self.expert_vector_bytes

    @property
    def fetched_bytes(self) -> int:
        return self.weight_bytes + self.disk_bytes

    @property
    def read_bytes(self) -> int:
        """The bytes that one token moves: the weights that it reads, and a state that it reads and writes."""
        return self.weight_bytes - self.idle_bytes + 2 * self.state_bytes


class DraftProfile(Record):
    """What a draft model adds to the last stage, whatever the context and the pool."""

    weight_bytes: int = 0
    kv_bytes: int = 0
    workspace_floats: int = 0


class MtpProfile(Record):
    """What the model's multi-token prediction head adds to the last stage, if the plan has it."""

    weight_bytes: int
    embedding_bytes: int  # its copy of the model's embedding, unless the stage is also the first
    kv_bytes_per_token: int
    width: int  # the floats that its attention produces for one token
    further_state_floats: int = 0  # those of the model's other residual streams, if it takes them all


class ExpertProfile(Record):
    """The largest sizes among a model's routed experts, which set the buffers for those in host memory."""

    width: int  # of an expert's input
    inner: int
    used: int  # by one token
    matrix_bytes: int  # of one expert's largest matrix


class ModelProfile(Record):
    """A model's sizes under given options, from which the planner works out memory and time."""

    architecture: str
    context: int
    hidden: int
    feed_forward: int  # the floats that the feed-forward ops produce for one token
    attention_width: int  # the floats that attention produces for one token
    kv_width: int = 0  # a token's keys and values in one layer that sees the whole context
    window_kv_width: int = 0  # the same in one with a sliding window
    wire_bytes: int = 0  # the size of one token's activations between two stages
    vocabulary: int
    embedding_bytes: int
    layers: tuple[PartProfile, ...]
    head: PartProfile
    tied: bool  # the head is the embedding, so a shard with both holds it once
    short_context: int | None = None  # a larger context takes LongRoPE's other factors, so KV differs
    window: int = 0  # the widest sliding window in tokens, or 0 if no layer has one
    history: int = 0  # how many token ids before a chunk the layers need
    notes: tuple[str, ...] = ()  # for the status, such as an option that the model leaves unused
    draft: DraftProfile = DraftProfile()
    mtp: MtpProfile | None = None  # None unless the model has such a head and may use it
    experts: ExpertProfile | None = None  # None for a dense model, and from a coordinator that does not say
    ranks: int = 1

    @property
    def recurrent(self) -> bool:
        return any(layer.state_bytes for layer in self.layers)

    def disk_bytes(self, layers: Iterable[int]) -> int:
        """Returns what a shard with these layers must keep on its disk."""
        return sum(self.layers[index].disk_bytes for index in layers)

    @property
    def cuts(self) -> list[int]:
        """The layers at which a stage may start or end. None parts a layer from the KV that it reads."""
        shared = [
            range(layer.kv_source + 1, index + 1)
            for index, layer in enumerate(self.layers)
            if layer.kv_source is not None
        ]
        return sorted(set(range(len(self.layers) + 1)).difference(*shared))

    @property
    def shared_blocks(self) -> list[range]:
        """The runs of layers that must stay on one stage."""
        return [range(start, end) for start, end in pairwise(self.cuts) if end - start > 1]

    def notes_under(self, sizing: Sizing) -> tuple[str, ...]:
        """Returns `notes`, with those that depend on the plan."""
        return self.notes + (f"{_MTP_UNUSED}the shards have no memory to spare for it",) * bool(
            self.mtp and not sizing.mtp
        )

    def under(self, options: EngineOptions) -> Self:
        """Returns the profile less what those options leave unused."""
        return self if options.guesses else self.without_mtp()

    def without_mtp(self) -> Self:
        return self.model_copy(update={"mtp": None}) if self.mtp else self

    def with_tables_in_place(self) -> Self:
        """Returns the profile for shards that read tables from the model's own files, and so need no disk."""
        layers = tuple(layer.model_copy(update={"disk_bytes": 0}) for layer in self.layers)
        return self.model_copy(update={"layers": layers})

    def without_window_pool(self) -> Self:
        """Returns the profile for processes that keep the whole context in every layer, as 0.1.0 does."""
        unwindowed = {"windowed": False, "window_bytes_per_token": 0}
        layers = tuple(
            layer.model_copy(update=unwindowed | {"kv_bytes_per_token": layer.token_bytes})
            for layer in self.layers
        )
        widest = max(self.kv_width, self.window_kv_width)
        return self.model_copy(update={"layers": layers, "window": 0, "kv_width": widest})


def profile_of(
    model: Architecture,
    options: ModelOptions = ModelOptions(),  # noqa: B008
    draft: Architecture | None = None,
) -> ModelProfile:
    """Returns a model's profile. Under tensor parallelism, it is that of the largest rank's part."""
    disk_bytes = [_disk_bytes(layer, options.tensor_parallel) for layer in model.blocks]
    model = partition_for_rank(model, 0, options.tensor_parallel)
    obstacle = not draft and mtp_obstacle(model)
    return ModelProfile(
        architecture=model.name,
        context=model.context,
        hidden=model.hidden,
        # A backend keeps a buffer for each width that it meets.
        feed_forward=sum({width for layer in model.blocks for width in layer.feed_forward_widths})
        + _stream_floats(model),
        attention_width=sum({width for layer in model.blocks for width in layer.attention_widths}),
        kv_width=_kv_width(model, CacheGroup.FULL),
        window_kv_width=_kv_width(model, CacheGroup.WINDOW),
        window=max((cache.window for cache in model.caches.values()), default=0),
        history=max((b.ngram_embedding.hash.history for b in model.blocks if b.ngram_embedding), default=0),
        wire_bytes=model.wire_bytes(options.wire_type),
        vocabulary=model.vocabulary,
        embedding_bytes=loaded_bytes(model.held(model.embedding)),
        layers=tuple(_layer(model, index, options, size) for index, size in enumerate(disk_bytes)),
        head=_head(model),
        tied=model.tied,
        short_context=max((rope.short_context for rope in model.ropes), default=0) or None,
        notes=_kv_notes(model, options) + ((_MTP_UNUSED + obstacle,) if obstacle else ()),
        draft=_draft_profile(draft, options.for_draft()) if draft else DraftProfile(),
        mtp=None if draft else _mtp_profile(model, options),
        experts=_expert_profile(model),
        ranks=model.ranks,
    )


def _expert_profile(model: Architecture) -> ExpertProfile | None:
    if not (blocks := [layer.experts for layer in model.blocks if layer.experts]):
        return None
    return ExpertProfile(
        width=max(block.mlps.up.matrix.columns for block in blocks),
        inner=max(block.mlps.width for block in blocks),
        used=max(block.routing.used for block in blocks),
        matrix_bytes=max(
            loaded_bytes(projection.matrix) // block.routing.experts
            for block in blocks
            for projection in block.mlps.projections
        ),
    )


def _disk_bytes(layer: Layer, ranks: int) -> int:
    """Returns the most that any rank keeps on its disk for a layer."""
    if not (block := layer.ngram_embedding):
        return 0
    return max(block.for_rank(RankShare(rank, ranks)).table.disk_bytes for rank in range(ranks))


def _stream_floats(model: Architecture) -> int:
    """Returns half the floats that a token needs because its stream is wider than one residual."""
    if model.head_connection or model.carried_width:
        return _WIDE_STREAM_COPIES * model.stream_width
    return _STREAM_COPIES * model.stream_width * bool(model.per_layer_embedding)


def _head(model: Architecture) -> PartProfile:
    output, connection = model.held(model.output), model.head_connection
    own = filter(None, (output, model.output_norm, model.output_scale))
    return PartProfile(
        weight_bytes=sum(map(loaded_bytes, own)) + _connection_bytes(connection),
        macs=output.rows * model.hidden + (_macs(list(connection.projections)) if connection else 0),
    )


def _connection_bytes(connection: HeadConnection | None) -> int:
    if not connection:
        return 0
    matrices = {projection.matrix for projection in connection.projections}
    return sum(loaded_bytes(t if t in matrices else flattened(t)) for t in connection.tensors)


def _draft_profile(draft: Architecture, options: ModelOptions) -> DraftProfile:
    own = profile_of(draft, options)
    parts = (*own.layers, own.head)
    row = 4 * own.hidden + 2 * own.attention_width + 2 * own.feed_forward
    return DraftProfile(
        weight_bytes=sum(part.weight_bytes for part in parts) + (not own.tied) * own.embedding_bytes,
        kv_bytes=sum(part.token_bytes for part in parts) * pool_pages(draft) * PAGE_TOKENS
        + sum(part.state_bytes for part in parts) * state_slots(draft),
        workspace_floats=PASS_TOKENS * row + MAX_SEQUENCES * own.vocabulary,
    )


def _mtp_profile(model: Architecture, options: ModelOptions) -> MtpProfile | None:
    if not (head := runnable_mtp(model)):
        return None
    # It loads its connection for itself, even if that is the model's.
    connection = head.head_connection
    matrices = {t.name for t in (head.projection.matrix, head.embedding, head.output)}
    ending = connection.tensors if connection else ()
    others = {name: t for name, t in head.stored.items() if t.name not in matrices and t not in ending}
    layer = _layer(
        replace(model, blocks=(head.layer,), stored=(others,), per_layer_embedding=None), 0, options
    )
    own = [tensor for tensor in head.stored.values() if tensor.name in matrices]
    borrows = head.embedding.name == model.embedding.name and not model.tied
    return MtpProfile(
        weight_bytes=layer.weight_bytes + sum(map(loaded_bytes, own)) + _connection_bytes(connection),
        embedding_bytes=borrows * loaded_bytes(model.embedding),
        kv_bytes_per_token=layer.token_bytes + kv_row_bytes("f32", hidden_state_shape(model).key_size),
        width=sum(head.layer.attention_widths),
        further_state_floats=hidden_state_width(model) - model.hidden,
    )


def _kv_width(model: Architecture, group: CacheGroup) -> int:
    """Returns the most values that a cache of this group keeps for one token."""
    shapes = [c.shape for c in model.caches.values() if c.group is group and isinstance(c.shape, KvShape)]
    widths = (kv.heads * (kv.key_size + (0 if kv.latent else kv.value_size)) // kv.ratio for kv in shapes)
    return max(widths, default=0)


def _kv_notes(model: Architecture, options: ModelOptions) -> tuple[str, ...]:
    latent = any(isinstance(layer.attention, LatentAttention | CompressedAttention) for layer in model.blocks)
    if options.key_type == options.value_type or not latent:
        return ()
    return (
        f"latent attention caches no values, so all of this model's KV has the key type, {options.key_type}",
    )


def _layer(model: Architecture, index: int, options: ModelOptions, disk_bytes: int = 0) -> PartProfile:
    layer = model.blocks[index]
    always, routed = list(layer.projections), list(layer.routed_projections)
    share = layer.experts.routing.used / layer.experts.routing.experts if layer.experts else 1.0

    in_matrices = {part.name for p in always + routed for part in (p.matrix, *p.parts)}
    vectors = [flattened(t) for t in model.layer_tensors(index).values() if t.name not in in_matrices]
    cached = dict.fromkeys(CacheGroup, 0)
    for cache in layer.caches:
        cached[cache.group] += _entry_bytes(cache.shape, options)
    full, window = (-(-cached[group] // PAGE_TOKENS) for group in (CacheGroup.FULL, CacheGroup.WINDOW))
    table_bytes = 0
    if index == 0 and (own := model.per_layer_embedding):  # The stage with the first layer makes these.
        table_bytes = loaded_bytes(model.held(own.table))
        always.append(own.projection)
        vectors.append(own.norm)
    return PartProfile(
        weight_bytes=_bytes(always + routed) + sum(map(loaded_bytes, vectors)) + table_bytes,
        idle_bytes=round((1 - share) * _bytes(routed)) + table_bytes,
        expert_bytes=_bytes(routed),
        expert_share=share,
        expert_macs=round(share * _macs(routed)),
        expert_vector_bytes=sum(loaded_bytes(flattened(t)) for p in routed for t in (p.bias, p.scale) if t),
        streamed=bool(routed) and all(p.matrix.type in STREAMED_TYPES for p in routed),
        disk_bytes=disk_bytes,
        macs=_macs(always) + round(share * _macs(routed)),
        kv_bytes_per_token=full or window,
        windowed=bool(window and not full),
        window_bytes_per_token=full and window,
        state_bytes=cached[CacheGroup.STATE],
        kv_source=layer.kv_source,
    )


def _bytes(projections: list[Projection]) -> int:
    return sum(loaded_bytes(projection.matrix) for projection in projections)


def _macs(projections: list[Projection]) -> int:
    return sum(projection.matrix.rows * projection.matrix.columns for projection in projections)


def _entry_bytes(shape: KvShape | StateShape, options: ModelOptions) -> int:
    """Returns the size of one page, or one slot, of a cache."""
    if isinstance(shape, StateShape):
        return shape.slot_bytes
    return shape.page_rows * cache_row_bytes(shape, options)


def cache_row_bytes(kv: KvShape, options: ModelOptions) -> int:
    """Returns the size of one row of a paged cache, with the keys and values of all its heads."""
    key_type, value_type = kv.types_under(options)
    value_bytes = 0 if kv.latent else kv_row_bytes(value_type, kv.value_size)
    return kv.heads * (kv_row_bytes(key_type, kv.key_size) + value_bytes)
