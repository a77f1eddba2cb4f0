"""Lays out each kind of connection from a GGUF's keys and tensors, under llama.cpp's names.

Each builder's `around` gives a layer its two connections, and its `head` goes to `LayerBuilder.build`.
"""

from dataclasses import replace

from layerline.models.connections import (
    MAX_MIXED_STREAMS,
    MAX_STREAMS,
    GatedConnection,
    HeadConnection,
    HyperConnection,
    ResidualAttention,
    StreamSum,
)
from layerline.models.gguf_header import TensorInfo
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Layer
from layerline.models.metadata_reader import unsupported
from layerline.models.projection import Projection

MAX_SINKHORN_ITERATIONS = 1000


class HyperConnections:
    """The hyper-connections of DeepSeek V4 and GLM-5.3, or with `lagging` those of DeepSeek V4.1."""

    def __init__(self, model: LayerBuilder, *, lagging: bool = False) -> None:
        self._model = model
        self.streams = model.count("hyper_connection.count", least=2, most=MAX_MIXED_STREAMS)
        self._iterations = model.count("hyper_connection.sinkhorn_iterations", most=MAX_SINKHORN_ITERATIONS)
        self._epsilon = model.amount("hyper_connection.epsilon")
        model.one_of("hyper_connection.single_pass", lagging)
        self._lagging = model.carry(self.streams) if lagging else None

    def around(self, i: int, layer: Layer) -> Layer:
        weights = (2 + self.streams) * self.streams
        attention, ffn = (self._read(i, role, weights, 3) for role in ("hc_attn", "hc_ffn"))
        return replace(layer, attention_connection=replace(attention, first=i == 0), ffn_connection=ffn)

    def head(self, *, mean: bool = False) -> HeadConnection:
        if mean or self._lagging:
            return StreamSum(self.streams, None if mean else self._lagging)
        return self._read(None, "output_hc", self.streams, 1)

    def mtp_head(self, i: int) -> HeadConnection:
        """Returns the connection after the multi-token prediction layer `i`: its own, or else the model's."""
        own = self._model.holds(i, "nextn.hc_head_fn.weight")
        return self._read(i, "nextn.hc_head", self.streams, 1) if own else self.head()

    def _read(self, i: int | None, role: str, weights: int, kinds: int) -> HyperConnection:
        model = self._model
        return HyperConnection(
            self.streams,
            _projection(model, i, f"{role}_fn", weights, self.streams * model.hidden),
            _tensor(model, i, f"{role}_scale", kinds),
            _tensor(model, i, f"{role}_base", weights),
            self._iterations,
            self._epsilon,
            self._lagging,
        )


class GatedConnections:
    """Qwen's hyper-connections. They stand for the usual norms, which `model` then no longer asks for."""

    def __init__(self, model: LayerBuilder) -> None:
        self._model = model
        self.streams = model.count("hyper_connection.count", least=2, most=MAX_MIXED_STREAMS)
        self._rank = model.count("hyper_connection.low_rank")
        self._width = self.streams * model.hidden
        model.normed_inputs = False

    def around(self, i: int, layer: Layer) -> Layer:
        return replace(
            layer,
            attention_connection=self._of_block(i, "hc_attn"),
            ffn_connection=self._of_block(i, "hc_ffn"),
        )

    def head(self) -> GatedConnection:
        return self._read(None, "output_hc", down=self._rank)

    def mtp_head(self, i: int) -> GatedConnection:
        """Returns the connection before the output of the multi-token prediction layer `i`."""
        return self._read(i, "nextn.hc_head", down=self._rank)

    def _of_block(self, i: int, role: str) -> GatedConnection:
        rows = {"down": self._rank, "inject": self.streams}
        if self._model.holds(i, f"{role}_down_inject.weight"):
            rows = {"down_inject": sum(rows.values())}
        return self._read(i, role, **rows)

    def _read(self, i: int | None, role: str, **rows: int) -> GatedConnection:
        """Reads a connection. `rows` has those of each matrix that reads the streams."""
        model = self._model
        stored = model.tensors.get(f"{role}_norm.weight" if i is None else f"blk.{i}.{role}_norm.weight")
        shape = (self.streams, model.hidden) if stored and len(stored.shape) > 1 else (self._width,)
        return GatedConnection(
            self.streams,
            _tensor(model, i, f"{role}_norm", *shape),
            tuple(_projection(model, i, f"{role}_{name}", n, self._width) for name, n in rows.items()),
            _projection(model, i, f"{role}_up", self._width, self._rank),
        )


class ResidualAttentions:
    """Kimi K3's connections. The first of every so many layers banks the residual that it is given."""

    def __init__(self, model: LayerBuilder) -> None:
        self._model = model
        self._period = model.count("attn_res.block_size")
        if (streams := self._streams_before(model.layers)) > MAX_STREAMS:
            raise unsupported(f"the model attends to {streams} residuals, and {MAX_STREAMS} are supported")

    def around(self, i: int, layer: Layer) -> Layer:
        attention, ffn = (self._model.norm(i, f"{block}_res_score") for block in ("attn", "ffn"))
        return replace(
            layer,
            attention_connection=ResidualAttention(self._streams_before(i), attention, i % self._period == 0),
            ffn_connection=ResidualAttention(self._streams_before(i + 1), ffn),
        )

    def head(self) -> ResidualAttention:
        query = self._model.tensor("output_res_score.weight", self._model.hidden)
        return ResidualAttention(self._streams_before(self._model.layers), query)

    def _streams_before(self, layer: int) -> int:
        return 1 + -(-layer // self._period)


def _tensor(model: LayerBuilder, layer: int | None, role: str, *shape: int) -> TensorInfo:
    """Returns a tensor of a layer, or with None one of the head."""
    name = f"{role}.weight"
    return model.tensor(name, *shape) if layer is None else model.part(layer, name, *shape)


def _projection(model: LayerBuilder, layer: int | None, role: str, *shape: int) -> Projection:
    if layer is not None:
        return model.unbiased(layer, role, *shape)
    matrix = _tensor(model, None, role, *shape)
    return Projection(matrix, scale=model.scale_of(matrix))
