"""The text of Gemma 4.

Its windowed layers have heads of their own size, and its values are normalised. The small models have
per-layer embeddings and late layers that share KV. The large ones take some values from the keys, and one has
experts beside each dense MLP.
"""

from dataclasses import replace

from layerline.models.attention import SelfAttention
from layerline.models.features import Activation, ExpertRouting
from layerline.models.feed_forward import Experts
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture, Layer
from layerline.models.metadata_reader import invalid, unsupported
from layerline.models.per_layer_embedding import WIDTH_MULTIPLE, PerLayerEmbedding, PerLayerInput
from layerline.models.projection import Projection
from layerline.models.rope import Rope, read_base, read_rope


def gemma4(model: LayerBuilder) -> Architecture:
    attention, widths = _Attention(model), model.per_layer("feed_forward_length")
    routing = model.routing() if model.count("expert_count", 0, least=0) else None
    expert_width = model.count("expert_feed_forward_length", None if routing else 0, least=bool(routing))
    size = model.count("embedding_length_per_layer_input", least=0)

    def layer(i: int) -> Layer:
        scaled = model.holds(i, "layer_output_scale.weight")
        plain = Layer(
            attention.of(i),
            model.norm(i, "ffn_norm"),
            model.mlp(i, Activation.GELU, widths[i]),
            dense_post_norm=model.norm(i, "post_ffw_norm"),
            per_layer_input=_per_layer_input(model, i, size) if size else None,
            output_scale=model.part(i, "layer_output_scale.weight", 1) if scaled else None,
        )
        if not (routing and model.holds(i, "ffn_gate_inp.weight")):
            return plain
        return replace(
            plain,
            experts=_experts(model, i, routing, expert_width),
            dense_post_norm=model.norm(i, "post_ffw_norm_1"),
            ffn_post_norm=plain.dense_post_norm,
        )

    logit_cap = model.amount("final_logit_softcapping", 0.0)
    whole = model.build(layer, embedding_scale=model.hidden**0.5, logit_cap=logit_cap)
    return replace(whole, per_layer_embedding=_per_layer_embedding(model, size) if size else None)


class _Attention:
    """Reads the settings of the full and the windowed layers once, and lays out each layer's attention."""

    def __init__(self, model: LayerBuilder) -> None:
        self._model = model
        self._window, self._sliding = model.window(None), model.sliding_layers(6)
        self._kv_heads = model.per_layer("attention.head_count_kv")
        shared = model.count("attention.shared_kv_layers", 0, least=0, most=model.layers - 1)
        self._first_shared = model.layers - shared
        full, local = (model.kv_shape(model.heads, 1, suffix) for suffix in ("", "_swa"))
        if any(kv.key_size != kv.value_size for kv in (full, local)):
            raise unsupported("gemma4's keys and values must be of one size")
        # The full layers rotate only some pairs, since the file's divisors bring the others to a stop.
        self._rope = read_rope(model, full.key_size, model.context, halves=True)
        width = model.count("rope.dimension_count_swa", local.key_size, most=local.key_size)
        if width % 2:
            raise invalid(f"gemma4.rope.dimension_count_swa must be even, not {width}")
        self._local_rope = Rope(width, read_base(model, "rope.freq_base_swa", 10_000.0), halves=True)

    def of(self, i: int) -> SelfAttention:
        model, sliding = self._model, self._sliding[i]
        source = self._kv_source(i) if i >= self._first_shared else None
        has_values = model.holds(i, "attn_v.weight") or model.holds(i, "attn_qkv.weight")
        roles = "q" if source is not None else "qkv" if has_values else "qk"
        attention = model.attention(
            i,
            self._local_rope if sliding else self._rope,
            window=self._window if sliding else 0,
            qk_norm=True,
            kv=model.kv_shape(model.heads, self._kv_heads[i], "_swa" if sliding else ""),
            roles=roles,
        )
        return replace(
            attention,
            scale=1.0,
            normed_values=True,
            values_from_keys=roles == "qk",
            kv_source=source,
            post_norm=model.norm(i, "post_attention_norm"),
        )

    def _kv_source(self, i: int) -> int:
        """Returns the last layer of the same kind that has KV of its own."""
        # Google's checkpoints have key and value weights even in these layers, where nothing reads them.
        self._model.ignore_tensors(tuple(f"blk.{i}.attn_{role}." for role in ("k", "v", "k_norm")))
        alike = [j for j in range(self._first_shared) if self._sliding[j] == self._sliding[i]]
        if not alike or self._kv_heads[alike[-1]] != self._kv_heads[i]:
            raise invalid(f"gemma4.attention.shared_kv_layers leaves layer {i} no earlier layer of its kind")
        return alike[-1]


def _experts(model: LayerBuilder, i: int, routing: ExpertRouting, width: int) -> Experts:
    return replace(
        model.experts(i, routing, width, Activation.GELU),
        norm=model.norm(i, "pre_ffw_norm_2"),
        router_norm=model.part(i, "ffn_gate_inp.scale", model.hidden),
        post_norm=model.norm(i, "post_ffw_norm_2"),
    )


def _per_layer_input(model: LayerBuilder, i: int, size: int) -> PerLayerInput:
    return PerLayerInput(
        gate=model.unbiased(i, "inp_gate", size, model.hidden),
        output=model.unbiased(i, "proj", model.hidden, size),
        post_norm=model.norm(i, "post_norm"),
        start=i * size,
    )


def _per_layer_embedding(model: LayerBuilder, size: int) -> PerLayerEmbedding:
    width = model.layers * size
    if model.hidden % WIDTH_MULTIPLE or width % WIDTH_MULTIPLE:
        raise unsupported(
            f"an embedding of {model.hidden} and per-layer ones of {width} in all "
            f"are not both multiples of {WIDTH_MULTIPLE}"
        )
    return PerLayerEmbedding(
        model.tensor("per_layer_token_embd.weight", model.vocabulary, width),
        Projection(model.tensor("per_layer_model_proj.weight", width, model.hidden)),
        model.tensor("per_layer_proj_norm.weight", size),
    )
