"""A model as plain data: the blocks of each layer, their settings and where their tensors are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from layerline.models.cache_spec import CacheSpec
from layerline.models.features import Activation, ExpertRouting, KvShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection
from layerline.models.rope import Rope

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
OUTPUT_NORM = "output_norm.weight"


@dataclass(frozen=True)
class SelfAttention:
    """Multi-head or grouped-query attention, with the norms around it."""

    norm: TensorInfo
    qkv: tuple[Projection, ...]  # side by side, their results are the queries, keys and values
    output: Projection
    heads: int
    kv: KvShape
    rope: Rope
    scale: float
    window: int = 0  # the sliding window in tokens, or 0 for the whole context
    cap: float = 0.0  # the soft cap on scores, or 0 for none
    query_norm: TensorInfo | None = None
    key_norm: TensorInfo | None = None
    sinks: TensorInfo | None = None
    first_head: int = 0  # where a rank's heads start among the model's, all of which `sinks` has
    post_norm: TensorInfo | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        return *self.qkv, self.output


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's multi-head latent attention.

    All heads' keys and values derive from one short vector, and only that and a rotated key are cached.
    """

    norm: TensorInfo
    query: Projection  # gives the queries, or what `query_norm` and `query_up` make them from
    query_norm: TensorInfo | None
    query_up: Projection | None
    latent: Projection  # gives what is cached
    latent_norm: TensorInfo
    keys: Projection  # for each head, from the unrotated part of its query to the latent space
    values: Projection  # for each head, from the latent space to its value
    output: Projection
    heads: int
    kv: KvShape
    rope: Rope
    scale: float

    @property
    def projections(self) -> tuple[Projection, ...]:
        return tuple(
            filter(None, (self.query, self.query_up, self.latent, self.keys, self.values, self.output))
        )


@dataclass(frozen=True)
class MLP:
    """A gated feed-forward block."""

    gate: Projection
    up: Projection
    down: Projection
    activation: Activation = Activation.SILU

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.gate, self.up, self.down


@dataclass(frozen=True)
class Experts:
    """A mixture of experts: a router, and an MLP whose projections are stacks with a matrix for each."""

    router: Projection
    routing: ExpertRouting
    mlps: MLP
    choice_bias: TensorInfo | None = None


@dataclass(frozen=True)
class Layer:
    """One transformer layer.

    After attention, the dense MLP and the experts both read `ffn_norm` and add to the residual.
    """

    attention: SelfAttention | LatentAttention
    ffn_norm: TensorInfo
    dense: MLP | None = None
    experts: Experts | None = None
    dense_post_norm: TensorInfo | None = None

    @property
    def cache(self) -> CacheSpec | None:
        """The cache that the layer owns. It has none if it only reads another's, or is only an MLP."""
        attention = self.attention
        return CacheSpec(attention.kv, attention.window if isinstance(attention, SelfAttention) else 0)

    @property
    def kv_source(self) -> int | None:
        """The earlier layer whose KV this one reads, if it has none of its own."""
        return None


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
    logit_cap: float = 0.0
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
        """Returns the embedding or the output matrix with the shape in which a shard holds it.

        A rank has its own tokens' rows, and then one row of zeros for all other tokens.
        """
        return replace(table, shape=(self.tokens_per_rank + 1, table.columns)) if self.ranks > 1 else table

    @property
    def caches(self) -> list[CacheSpec | None]:
        return [layer.cache for layer in self.blocks]

    @property
    def kv_shapes(self) -> list[KvShape]:
        return [layer.attention.kv for layer in self.blocks]

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(layer.attention.rope for layer in self.blocks))

    def layer_tensors(self, layer: int) -> Mapping[str, TensorInfo]:
        return self.stored[layer]

    def tensors_for(self, layers: range) -> list[TensorInfo]:
        """Returns every tensor that a stage with these layers reads."""
        return list(dict.fromkeys(self._read_for(layers))) if layers else []

    def _read_for(self, layers: range) -> Iterator[TensorInfo]:
        for rope in self.ropes:
            yield from filter(None, (rope.divisors, rope.short_divisors))
        if layers.start == 0:
            yield self.embedding
        for layer in layers:
            yield from self.stored[layer].values()
        if layers.stop == self.layers:
            yield from (self.tensors[OUTPUT_NORM], self.output)
