"""The settings and blocks that most architectures share, under llama.cpp's names."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal

from layerline.models.attention import SelfAttention
from layerline.models.connections import Carried, HeadConnection
from layerline.models.features import Activation, ExpertRouting, KvShape
from layerline.models.feed_forward import MLP, Experts
from layerline.models.gguf_header import Header, TensorInfo
from layerline.models.layout import EMBEDDING, OUTPUT, OUTPUT_NORM, Architecture, Layer, MultiTokenPredictor
from layerline.models.metadata_reader import MetadataReader, invalid, unsupported
from layerline.models.per_layer_embedding import WIDTH_MULTIPLE
from layerline.models.projection import Projection, consecutive, flattened, interleaved
from layerline.models.rope import Rope, read_base, read_rope

MAX_LAYERS = 1024
MAX_EXPERTS = 1024
MAX_HEADS = 1024
MAX_HEAD_SIZE = 4096
HEAD_SIZE_MULTIPLE = 16
_STACKED_ROWS_MULTIPLE = 8


class LayerBuilder(MetadataReader):
    """What an architecture's function lays out its layers with.

    Each method reads the keys and tensors of one common block, which marks them as supported.
    """

    def __init__(self, header: Header, name: str) -> None:
        super().__init__(header, name)
        if EMBEDDING not in header.tensors:
            raise invalid(f"the file has no weights: tensor {EMBEDDING} is missing")
        self.layers = self.count("block_count", most=MAX_LAYERS)
        self.context = self.count("context_length")
        self.hidden = self.count("embedding_length")
        self.vocabulary = self.tensors[EMBEDDING].rows
        self.value("feed_forward_length")  # Files have it even if only experts follow.
        self.normed_inputs = True  # The blocks and the head each have a norm for their input.
        self._carried_width = 0
        self._stored: list[dict[str, TensorInfo]] = [{} for _ in range(self.layers)]
        # These are only for a KV cache in FP8, which is not among our types.
        for name in [name for name in self.tensors if name.endswith((".attn_k.k_scale", ".attn_v.v_scale"))]:
            self.tensor(name, 1)

    @cached_property
    def feed_forward(self) -> int:
        return self.count("feed_forward_length")

    @cached_property
    def heads(self) -> int:
        return self.count("attention.head_count", most=MAX_HEADS)

    @cached_property
    def kv(self) -> KvShape:
        return self.kv_shape(self.heads, self.count("attention.head_count_kv", self.heads))

    def kv_shape(self, heads: int, kv_heads: int, suffix: str = "") -> KvShape:
        """Returns what a layer with these numbers of heads caches. `suffix` ends the sizes' keys."""
        if heads < 1 or kv_heads < 1 or heads % kv_heads:
            raise unsupported(f"{heads} query heads cannot share {kv_heads} key heads evenly")
        usual = self.hidden // heads
        return KvShape(
            kv_heads,
            self.head_size(f"attention.key_length{suffix}", usual),
            self.head_size(f"attention.value_length{suffix}", usual),
        )

    def per_layer(self, key: str, default: int | None = None, **limits: int) -> list[int]:
        """Returns a count for each of the file's layers, from a key that has a list or one for all."""
        return self.counts(key, len(self._stored), default, **limits)

    def layer_flags(self, key: str, default: Callable[[int], bool]) -> set[int]:
        """Returns the layers for which a key's list is true. Without the key, `default` picks them."""
        listed = self.value(key, [default(i) for i in range(self.layers)])
        if not isinstance(listed, list) or len(listed) < self.layers or any(x not in (0, 1) for x in listed):
            raise invalid(f"{self.name}.{key} must be true or false for each layer, not {listed!r:.60}")
        return {i for i in range(self.layers) if listed[i]}

    def reserve_mtp_layers(self) -> None:
        """Takes the layers for multi-token prediction, which come last, out of `layers`."""
        stored = len(self._stored)
        self.layers = stored - self.count("nextn_predict_layers", 0, least=0, most=stored - 1)
        if self.layers < stored and not any(name.startswith("blk.0.") for name in self.tensors):
            raise unsupported(
                "this file is only a head for multi-token prediction; name the model's own GGUF"
            )
        self.ignore_tensors(tuple(f"blk.{i}." for i in range(self.layers, stored)))

    def head_size(self, key: str, default: int | None = None) -> int:
        size = self.count(key, default, most=MAX_HEAD_SIZE)
        if size % HEAD_SIZE_MULTIPLE:
            raise unsupported(f"the head size {size} ({key}) is not a multiple of {HEAD_SIZE_MULTIPLE}")
        return size

    def rope(self, *, halves: bool, truncate: bool = True) -> Rope:
        return read_rope(self, self.kv.key_size, self.context, halves=halves, truncate=truncate)

    def local_rope(self, usual: Rope) -> Rope:
        """Returns RoPE's settings for the sliding-window layers, which may have another base."""
        base = read_base(self, "rope.freq_base_swa", usual.base)
        return usual if base == usual.base else replace(usual, base=base)

    def window(self, default: int | None = 0) -> int:
        """Returns the sliding window in tokens, or 0 if there is none or it covers the whole context."""
        window = self.count("attention.sliding_window", default, least=0)
        return window if window < self.context else 0

    def sliding_layers(self, period: int) -> list[bool]:
        """Returns whether each layer has a sliding window.

        The last of every `period` layers sees the whole context, unless the file says otherwise.
        """
        key = "attention.sliding_window_pattern"
        pattern = self.value(key)
        if isinstance(pattern, list) and len(pattern) == self.layers and all(x in (0, 1) for x in pattern):
            return list(map(bool, pattern))
        period = self.count(key, period, least=0)
        return [period == 0 or (layer + 1) % period > 0 for layer in range(self.layers)]

    def routing(self, layer: int | None = None) -> ExpertRouting:
        """Returns how many experts there are and a token uses. The file may give each `layer` its own use."""
        experts, key = self.count("expert_count", most=MAX_EXPERTS), "expert_used_count"
        if layer is None:
            return ExpertRouting(experts, self.count(key, most=experts))
        if not (used := self.per_layer(key, least=0, most=experts)[layer]):
            raise invalid(f"{self.name}.{key} is 0 for layer {layer}, which has experts")
        return ExpertRouting(experts, used)

    def carry(self, width: int) -> Carried:
        """Adds so many carried columns to the stream, in which layers can leave values for later ones."""
        if self.hidden % WIDTH_MULTIPLE:
            raise unsupported(f"the embedding length {self.hidden} is not a multiple of {WIDTH_MULTIPLE}")
        self._carried_width += width
        return Carried(self._carried_width - width, width)

    def holds(self, layer: int, name: str) -> bool:
        """Returns whether the file has this tensor in this layer."""
        return f"blk.{layer}.{name}" in self.tensors

    def part(self, layer: int, name: str, *shape: int) -> TensorInfo:
        """Returns a layer's tensor, which must have this shape, and counts it among that layer's weights."""
        tensor = self._stored[layer][name] = self.tensor(f"blk.{layer}.{name}", *shape)
        return tensor

    def count_among(self, layer: int, tensor: TensorInfo) -> TensorInfo:
        """Counts a tensor among a layer's weights, though its name is not of that layer."""
        self._stored[layer][tensor.name] = tensor
        return tensor

    def integers(self, layer: int, name: str, *shape: int) -> TensorInfo:
        """Returns a part that must be of type I32."""
        tensor = self._stored[layer][name] = self.tensor(f"blk.{layer}.{name}", *shape, integers=True)
        return tensor

    def squeezed(self, layer: int, name: str, *shape: int) -> TensorInfo:
        """Returns a part of this shape but for axes of size 1, which converters add and quantisers drop."""
        stored = self.tensors.get(f"blk.{layer}.{name}")
        if stored and [size for size in stored.shape if size > 1] == [size for size in shape if size > 1]:
            return replace(self.part(layer, name, *stored.shape), shape=shape)
        return self.part(layer, name, *shape)

    def norm(self, layer: int, role: str, width: int | None = None) -> TensorInfo:
        return self.part(layer, f"{role}.weight", width or self.hidden)

    def input_norm(self, layer: int, role: str) -> TensorInfo | None:
        """Returns the norm before a block, unless its connection takes that place."""
        return self.norm(layer, role) if self.normed_inputs else None

    def projection(self, layer: int, role: str, *shape: int) -> Projection:
        """Returns a layer's matrix with its bias, if the file has one."""
        bias = self.part(layer, f"{role}.bias", *shape[:-1]) if self.holds(layer, f"{role}.bias") else None
        return replace(self.unbiased(layer, role, *shape), bias=bias and flattened(bias))

    def unbiased(self, layer: int, role: str, *shape: int) -> Projection:
        """Returns a layer's matrix that can have no bias, with its scale, if the file has one."""
        matrix = self.part(layer, f"{role}.weight", *shape)
        if scale := self.scale_of(matrix):
            self._stored[layer][f"{role}.scale"] = scale
        return Projection(matrix, scale=scale)

    def scale_of(self, matrix: TensorInfo) -> TensorInfo | None:
        """Returns the factor of a matrix, or of each one in a stack, that NVFP4 and FP8 files keep apart.

        The caller must apply it. The scales that those files suggest for rounding activations are
        passed over, since the backends find their own.
        """
        stem, count = matrix.name.removesuffix("weight"), matrix.rows // matrix.shape[-2]
        self.optional(f"{stem}input_scale", count)
        found = self.tensors.get(f"{stem}scale")
        # Gemma 4's router has a vector of that name, which is something else.
        return self.tensor(f"{stem}scale", count) if found and found.shape == (count,) else None

    def attention(
        self,
        layer: int,
        rope: Rope | None,
        *,
        window: int = 0,
        qk_norm: bool = False,
        gate: Literal["apart", "interleaved"] | None = None,
        heads: int | None = None,
        kv: KvShape | None = None,
        roles: str = "qkv",
    ) -> SelfAttention:
        """Returns a layer's attention, with the model's usual `heads` and `kv` unless it is given others.

        The output gate has a tensor of its own, or follows each head's query. `roles` says which of queries,
        keys and values the layer projects.
        """
        heads, kv = heads or self.heads, kv or self.kv
        widths = {"q": heads * kv.key_size, "k": kv.heads * kv.key_size, "v": kv.heads * kv.value_size}
        mixed = heads * kv.value_size
        output_gate: Projection | None
        if gate == "interleaved":
            both, *rest = self._matrices_apart(layer, widths | {"q": widths["q"] + mixed})
            queries, output_gate = interleaved(both, kv.key_size, kv.value_size)
            qkv = (queries, *rest)
        else:
            qkv = self._qkv(layer, {role: widths[role] for role in roles}, sum(widths.values()))
            output_gate = self.projection(layer, "attn_gate", mixed, self.hidden) if gate else None
        return SelfAttention(
            norm=self.input_norm(layer, "attn_norm"),
            qkv=qkv,
            gate=output_gate,
            output=self.projection(layer, "attn_output", self.hidden, mixed),
            heads=heads,
            kv=kv,
            rope=rope,
            scale=kv.key_size**-0.5,
            window=window,
            query_norm=self.norm(layer, "attn_q_norm", kv.key_size) if qk_norm else None,
            key_norm=self.norm(layer, "attn_k_norm", kv.key_size) if qk_norm and "k" in roles else None,
        )

    def mlp(
        self, layer: int, activation: Activation = Activation.SILU, width: int | None = None, suffix: str = ""
    ) -> MLP:
        width, gated = width or self.feed_forward, activation is not Activation.RELU_SQUARED
        return MLP(
            self.projection(layer, f"ffn_gate{suffix}", width, self.hidden) if gated else None,
            self.projection(layer, f"ffn_up{suffix}", width, self.hidden),
            self.projection(layer, f"ffn_down{suffix}", self.hidden, width),
            activation,
        )

    def shared_expert(
        self, layer: int, width: int, activation: Activation = Activation.SILU, *, gated: bool = False
    ) -> MLP:
        """Returns the MLP that every token goes through beside its experts, which may have an output gate."""
        mlp = self.mlp(layer, activation, width, "_shexp")
        if not gated:
            return mlp
        if mlp.down.bias:
            raise unsupported(
                f"tensor {mlp.down.bias.name} is not supported in an expert with an output gate"
            )
        gate = self.squeezed(layer, "ffn_gate_inp_shexp.weight", 1, self.hidden)
        return replace(mlp, output_gate=Projection(gate))

    def experts(
        self,
        layer: int,
        routing: ExpertRouting,
        width: int,
        activation: Activation = Activation.SILU,
        *,
        latent: int = 0,
        latent_role: str = "ffn_latent",
    ) -> Experts:
        """Returns a layer's routed experts. With `latent`, they work in a space of that size."""
        count, size = routing.experts, latent or self.hidden
        if width % _STACKED_ROWS_MULTIPLE or size % _STACKED_ROWS_MULTIPLE:
            raise unsupported(f"experts of {width} by {size} are not a multiple of {_STACKED_ROWS_MULTIPLE}")
        gate: Projection | None = None
        if activation is Activation.RELU_SQUARED:
            up = self._stack(layer, "ffn_up", count, width, size)
        elif self.holds(layer, "ffn_gate_up_exps.weight"):
            both = self.unbiased(layer, "ffn_gate_up_exps", count, 2 * width, size)
            gate, up = interleaved(both, width, width)
        else:
            gate, up = (self._stack(layer, role, count, width, size) for role in ("ffn_gate", "ffn_up"))
        biased = self.holds(layer, "exp_probs_b.bias")
        return Experts(
            self.projection(layer, "ffn_gate_inp", count, self.hidden),
            routing,
            MLP(gate, up, self._stack(layer, "ffn_down", count, size, width), activation),
            choice_bias=self.part(layer, "exp_probs_b.bias", count) if biased else None,
            latent_down=self.unbiased(layer, f"{latent_role}_down", size, self.hidden) if latent else None,
            latent_up=self.unbiased(layer, f"{latent_role}_up", self.hidden, size) if latent else None,
        )

    def build(
        self,
        layer: Callable[[int], Layer],
        *,
        mtp_layer: Callable[[int], Layer] | None = None,
        head_connection: HeadConnection | None = None,
        mtp_head_connection: Callable[[int], HeadConnection] | None = None,
        epsilon_key: str = "attention.layer_norm_rms_epsilon",
        embedding_scale: float = 1.0,
        logit_cap: float = 0.0,
    ) -> Architecture:
        """Calls `layer` for each index, and adds the embedding and the head.

        If layers were reserved for multi-token prediction, `mtp_layer` or else `layer` lays out the first.
        If that has connections, it ends in `mtp_head_connection` or else in the model's `head_connection`.
        """
        self.tensor(EMBEDDING, self.vocabulary, self.hidden)
        blocks = tuple(map(layer, range(self.layers)))
        if self.normed_inputs:
            self.tensor(OUTPUT_NORM, self.hidden)
        output = self.optional(OUTPUT, self.vocabulary, self.hidden)
        has_mtp = self.layers < len(self._stored)
        predictor = partial(self._predictor, mtp_layer or layer, mtp_head_connection, head_connection)
        return Architecture(
            name=self.name,
            hidden=self.hidden,
            context=self.context,
            norm_epsilon=self.amount(epsilon_key),
            blocks=blocks,
            tensors=self.tensors,
            stored=tuple(self._stored[: self.layers]),
            embedding_scale=embedding_scale,
            output_scale=output and self.scale_of(output),
            logit_cap=logit_cap,
            # It only drafts, so a file that has left it out, or has it in another form, is served without it.
            mtp=self.if_sound(predictor) if has_mtp else None,
            head_connection=head_connection,
            carried_width=self._carried_width,
        )

    def _predictor(
        self,
        layer: Callable[[int], Layer],
        own_connection: Callable[[int], HeadConnection] | None,
        models_connection: HeadConnection | None,
    ) -> MultiTokenPredictor:
        index, table = self.layers, (self.vocabulary, self.hidden)
        own = layer(index)
        connection = None
        if own.attention_connection:
            connection = own_connection(index) if own_connection else models_connection
        # The state's norm may have weights for each stream, in rows or in one vector.
        stored = self.tensors.get(f"blk.{index}.nextn.hnorm.weight")
        streams = connection.streams if connection else 1
        by_stream = stored and stored.shape in ((streams, self.hidden), (streams * self.hidden,))

        def own_or(role: str, usual: str, *shape: int) -> TensorInfo:
            name = f"nextn.{role}.weight"
            return self.part(index, name, *shape) if self.holds(index, name) else self.tensor(usual, *shape)

        output = own_or("shared_head_head", OUTPUT if OUTPUT in self.tensors else EMBEDDING, *table)
        return MultiTokenPredictor(
            embedding_norm=self.norm(index, "nextn.enorm"),
            hidden_norm=self.part(
                index, "nextn.hnorm.weight", *(stored.shape if stored and by_stream else [self.hidden])
            ),
            projection=self.projection(index, "nextn.eh_proj", self.hidden, 2 * self.hidden),
            layer=own,
            stored=self._stored[index],
            embedding=own_or("embed_tokens", EMBEDDING, *table),
            output_norm=own_or("shared_head_norm", OUTPUT_NORM, self.hidden) if self.normed_inputs else None,
            output=output,
            output_scale=None if output.name == EMBEDDING else self.scale_of(output),
            head_connection=connection,
        )

    def _qkv(self, layer: int, widths: dict[str, int], fused_width: int) -> tuple[Projection, ...]:
        """Returns the projections that `widths` names, which the file may hold in one tensor of all three."""
        if not self.holds(layer, "attn_qkv.weight"):
            return tuple(self.projection(layer, f"attn_{role}", n, self.hidden) for role, n in widths.items())
        if len(widths) == len("qkv"):
            return (self.projection(layer, "attn_qkv", fused_width, self.hidden),)
        fused = self.unbiased(layer, "attn_qkv", fused_width, self.hidden)
        return consecutive(fused, *widths.values())

    def _matrices_apart(self, layer: int, widths: dict[str, int]) -> tuple[Projection, ...]:
        """Returns the projections of queries, keys and values, each by itself and without a bias."""
        if self.holds(layer, "attn_qkv.weight"):
            fused = self.unbiased(layer, "attn_qkv", sum(widths.values()), self.hidden)
            return consecutive(fused, *widths.values())
        return tuple(self.unbiased(layer, f"attn_{role}", n, self.hidden) for role, n in widths.items())

    def _stack(self, layer: int, role: str, experts: int, *shape: int) -> Projection:
        """Returns one projection of all the experts, as a stack with a matrix for each."""
        if not self.holds(layer, f"{role}.{experts - 1}.weight"):
            return self.projection(layer, f"{role}_exps", experts, *shape)
        # The first Mixtral files have a tensor for each expert.
        parts = tuple(self.part(layer, f"{role}.{expert}.weight", *shape) for expert in range(experts))
        for part in parts:
            if part.name not in self.tensors:
                raise invalid(f"tensor {part.name} is missing")
            if part.type != parts[0].type:
                raise unsupported(f"tensors {parts[0].name} and {part.name} differ in type")
        return Projection(replace(parts[0], shape=(experts, *shape)), parts=parts)
