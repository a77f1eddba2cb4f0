"""A model as plain data: the blocks of each layer, their settings and where their tensors are."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from layerline.models.attention import LatentAttention, SelfAttention
from layerline.models.cache_spec import CacheGroup, CacheId, CacheSpec
from layerline.models.compressed_attention import CompressedAttention
from layerline.models.connections import Connection, HeadConnection
from layerline.models.feed_forward import MLP, Experts
from layerline.models.gguf_header import TensorInfo
from layerline.models.indexer import Sparsity
from layerline.models.ngram_embedding import DiskTable, NgramEmbedding
from layerline.models.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from layerline.models.projection import Projection
from layerline.models.recurrent import Recurrent
from layerline.models.rope import GroupRope, Rope
from layerline.protocol.model_location import WireType
from layerline.protocol.wire_types import wire_row_bytes

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
OUTPUT_NORM = "output_norm.weight"

# A block through which a token learns of earlier ones.
Mixer = SelfAttention | LatentAttention | CompressedAttention | Recurrent


@dataclass(frozen=True)
class Layer:
    """One layer, which may lack any of its blocks.

    After attention, the dense MLP and the experts both read `ffn_norm` and add to the residual. If that has
    several streams, a connection stands between it and attention, and another before the feed-forward blocks.
    """

    attention: Mixer | None = None
    ffn_norm: TensorInfo | None = None
    dense: MLP | None = None
    experts: Experts | None = None
    dense_post_norm: TensorInfo | None = None
    ffn_post_norm: TensorInfo | None = None  # for the sum of the dense MLP and the experts
    per_layer_input: PerLayerInput | None = None
    output_scale: TensorInfo | None = None  # one value, which multiplies the residual last
    attention_connection: Connection | None = None
    ffn_connection: Connection | None = None
    ngram_embedding: NgramEmbedding | None = None

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The caches that the layer owns, starting with its mixer's."""
        blocks = self.attention, self.ngram_embedding
        return tuple(cache for block in blocks if block for cache in block.caches)

    @property
    def borrowed_caches(self) -> tuple[CacheId, ...]:
        """The caches of earlier layers that this one reads. A shard gives it these, and then its own."""
        if isinstance(self.attention, CompressedAttention):
            return self.attention.borrowed_caches
        source = self.attention.kv_source if isinstance(self.attention, SelfAttention) else None
        return () if source is None else (CacheId(source),)

    @property
    def kv_source(self) -> int | None:
        """The first layer whose cache this one borrows. No stage may start between the two."""
        return min((cache.layer for cache in self.borrowed_caches), default=None)

    @property
    def rope(self) -> Rope | None:
        return None if isinstance(self.attention, Recurrent | None) else self.attention.rope

    @property
    def sparsity(self) -> Sparsity | None:
        return (
            self.attention.sparsity if isinstance(self.attention, SelfAttention | LatentAttention) else None
        )

    @property
    def group_rope(self) -> GroupRope | None:
        """How the layer rotates rows that stand for several tokens, if it does."""
        if isinstance(self.attention, CompressedAttention):
            return self.attention.group_rope
        indexer = self.sparsity.indexer if self.sparsity else None
        return (
            GroupRope(indexer.rope, indexer.ratio) if indexer and indexer.rope and indexer.ratio > 1 else None
        )

    @property
    def projections(self) -> tuple[Projection, ...]:
        """The matrices that every token uses."""
        connections = self.attention_connection, self.ffn_connection
        blocks = (self.attention, self.dense, self.per_layer_input, self.ngram_embedding, *connections)
        own = tuple(projection for block in blocks if block for projection in block.projections)
        return own + (self.experts.shared_projections if self.experts else ())

    @property
    def routed_projections(self) -> tuple[Projection, ...]:
        """The stacks of which a token uses only its own experts' matrices."""
        return self.experts.mlps.projections if self.experts else ()

    @property
    def attention_widths(self) -> tuple[int, ...]:
        """The floats that attention, or the block in its place, produces for one token, in parts."""
        if isinstance(self.attention, CompressedAttention):
            return self.attention.widths
        return (self.attention.width,) if self.attention else ()

    @property
    def feed_forward_widths(self) -> tuple[int, ...]:
        """The floats that each feed-forward block, and any n-gram embedding, produces for one token."""
        return tuple(block.width for block in (self.dense, self.experts, self.ngram_embedding) if block)


@dataclass(frozen=True)
class MultiTokenPredictor:
    """A layer past the model's end, which guesses the token after the next. It has no part in the logits.

    Its input is `projection` of two normalised vectors side by side: the next token's row of `embedding`, and
    the model's hidden state after the final norm. The last four tensors may be the model's own. If the layer
    has connections, each of the model's residual streams takes that state's place, and gives one of its own.
    """

    embedding_norm: TensorInfo
    hidden_norm: TensorInfo
    projection: Projection
    layer: Layer
    stored: Mapping[str, TensorInfo]  # the tensors that the file has for it alone
    embedding: TensorInfo
    output_norm: TensorInfo | None
    output: TensorInfo
    output_scale: TensorInfo | None = None
    head_connection: HeadConnection | None = None  # set if the layer has connections; it may be the model's


@dataclass(frozen=True)
class Architecture:
    """A whole model's layout, or the part of it that one tensor-parallel rank holds."""

    name: str
    hidden: int
    context: int
    norm_epsilon: float
    blocks: tuple[Layer, ...]
    tensors: Mapping[str, TensorInfo]
    stored: tuple[Mapping[str, TensorInfo], ...]  # each layer's tensors, as the file has them
    embedding_scale: float = 1.0
    normed_embedding: bool = False  # it goes through a norm without weights
    per_layer_embedding: PerLayerEmbedding | None = None
    post_norm_epsilon: float | None = None  # for the norms after blocks, if theirs is another
    output_scale: TensorInfo | None = None  # one factor for the head's matrix
    logit_scale: float = 1.0  # applies before the cap
    logit_cap: float = 0.0
    mtp: MultiTokenPredictor | None = None  # whole, even in a rank's part
    head_connection: HeadConnection | None = None  # makes the head's input from several residual streams
    carried_width: int = 0
    rank: int = 0  # which of `ranks` holds this part of the model
    ranks: int = 1

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def vocabulary(self) -> int:
        return self.embedding.rows

    @property
    def tied(self) -> bool:
        """Whether the head uses the embedding's matrix."""
        return OUTPUT not in self.tensors

    @property
    def embedding(self) -> TensorInfo:
        return self.tensors[EMBEDDING]

    @property
    def output(self) -> TensorInfo:
        return self.tensors[EMBEDDING if self.tied else OUTPUT]

    @property
    def tokens_per_rank(self) -> int:
        return -(-self.vocabulary // self.ranks)

    def held(self, table: TensorInfo) -> TensorInfo:
        """Returns a matrix that has a row for each token, in the shape in which a shard holds it.

        A rank has its own tokens' rows, and then one row of zeros for all other tokens.
        """
        return replace(table, shape=(self.tokens_per_rank + 1, table.columns)) if self.ranks > 1 else table

    @property
    def embedding_tensors(self) -> list[TensorInfo]:
        """What the first stage reads besides its layers, starting with the embedding."""
        own = self.per_layer_embedding
        return [self.embedding, *((own.table, own.projection.matrix, own.norm) if own else ())]

    @property
    def output_norm(self) -> TensorInfo | None:
        """The final norm, unless the head's connection takes its place."""
        return self.tensors.get(OUTPUT_NORM)

    @property
    def head_tensors(self) -> list[TensorInfo]:
        """What the last stage reads besides its layers and `output`."""
        connection = self.head_connection
        return [
            *filter(None, [self.output_norm, self.output_scale]),
            *(connection.tensors if connection else ()),
        ]

    def streams_before(self, layer: int) -> int:
        """Returns how many residual streams are in use before a layer. The head counts as the last."""
        connection = self.blocks[layer].attention_connection if layer < self.layers else self.head_connection
        return connection.streams if connection else 1

    @property
    def residual_width(self) -> int:
        return self.streams_before(self.layers) * self.hidden

    @property
    def stream_width(self) -> int:
        """The floats that pass from layer to layer for one token.

        They are the residual streams, any per-layer embeddings and any carried columns, in that order.
        """
        vectors = self.per_layer_embedding.table.columns if self.per_layer_embedding else 0
        return self.residual_width + vectors + self.carried_width

    def wire_parts(self, kind: WireType, layer: int) -> list[tuple[range, WireType]]:
        """Returns the columns that a stage from `layer` on is sent, in parts that are encoded apart."""
        first_carried = self.stream_width - self.carried_width
        parts: list[tuple[range, WireType]] = [
            (range(self.streams_before(layer) * self.hidden), kind),
            (range(self.residual_width, first_carried), kind),
            (range(first_carried, self.stream_width), "f32"),
        ]
        return [(columns, own) for columns, own in parts if columns]

    def wire_bytes(self, kind: WireType, layer: int | None = None) -> int:
        """Returns the size of one token's activations before `layer`, by default the most at any cut."""
        parts = self.wire_parts(kind, self.layers - 1 if layer is None else layer)
        return sum(wire_row_bytes(own, len(columns)) for columns, own in parts)

    @property
    def caches(self) -> dict[CacheId, CacheSpec]:
        """Every layer's caches, in order."""
        return {
            CacheId(index, number): cache
            for index, layer in enumerate(self.blocks)
            for number, cache in enumerate(layer.caches)
        }

    @property
    def cache_groups(self) -> set[CacheGroup]:
        return {cache.group for layer in self.blocks for cache in layer.caches}

    @property
    def ropes(self) -> list[Rope]:
        layers = *self.blocks, *([self.mtp.layer] if self.mtp else [])
        return list(dict.fromkeys(layer.rope for layer in layers if layer.rope))

    def layer_tensors(self, layer: int) -> Mapping[str, TensorInfo]:
        return self.stored[layer]

    def disk_tables(self, layers: Iterable[int]) -> list[DiskTable]:
        """Returns the tables that a stage with these layers keeps on its disk."""
        return [block.table for index in layers if (block := self.blocks[index].ngram_embedding)]

    def tensors_for(self, layers: range) -> list[TensorInfo]:
        """Returns every tensor that a stage with these layers holds in memory."""
        return list(dict.fromkeys(self._read_for(layers))) if layers else []

    def _read_for(self, layers: range) -> Iterator[TensorInfo]:
        for rope in self.ropes:
            yield from filter(None, (rope.divisors, rope.short_divisors))
        if layers.start == 0:
            yield from self.embedding_tensors
        for layer in layers:
            yield from self.stored[layer].values()
        if layers.stop == self.layers:
            yield from (*self.head_tensors, self.output)
