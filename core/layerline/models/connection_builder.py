"""Lays out each kind of connection from a GGUF's keys and tensors, under llama.cpp's names.

Each builder's `around` gives a layer its two connections, and its `head` goes to `LayerBuilder.build`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from layerline.models.connections import (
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

MAX_MIXED_STREAMS = 8  # that a hyper-connection mixes with each other
MAX_STREAMS = 32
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
        part, weights = partial(self._model.part, i), (2 + self.streams) * self.streams
        attention, ffn = (self._read(part, role, weights, 3) for role in ("hc_attn", "hc_ffn"))
        return replace(layer, attention_connection=replace(attention, first=i == 0), ffn_connection=ffn)

    def head(self, *, mean: bool = False) -> HeadConnection:
        if mean or self._lagging:
            return StreamSum(self.streams, None if mean else self._lagging)
        return self._read(self._model.tensor, "output_hc", self.streams, 1)

    def _read(
        self, tensor: Callable[..., TensorInfo], role: str, weights: int, kinds: int
    ) -> HyperConnection:
        return HyperConnection(
            self.streams,
            Projection(tensor(f"{role}_fn.weight", weights, self.streams * self._model.hidden)),
            tensor(f"{role}_scale.weight", kinds),
            tensor(f"{role}_base.weight", weights),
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
        return self._read(self._model.tensor, "", "output_hc", down=self._rank)

    def mtp_head(self, i: int) -> GatedConnection:
        """Returns the connection before the output of the multi-token prediction layer `i`."""
        return self._read(partial(self._model.part, i), f"blk.{i}.", "nextn.hc_head", down=self._rank)

    def _of_block(self, i: int, role: str) -> GatedConnection:
        rows = {"down": self._rank, "inject": self.streams}
        if self._model.holds(i, f"{role}_down_inject.weight"):
            rows = {"down_inject": sum(rows.values())}
        return self._read(partial(self._model.part, i), f"blk.{i}.", role, **rows)

    def _read(
        self, tensor: Callable[..., TensorInfo], prefix: str, role: str, **rows: int
    ) -> GatedConnection:
        """Reads a connection. `tensor` puts `prefix` before names, and `rows` has each down matrix's rows."""
        norm = f"{role}_norm.weight"
        stored = self._model.tensors.get(prefix + norm)
        by_stream = stored and len(stored.shape) > 1
        shape = (self.streams, self._model.hidden) if by_stream else (self._width,)
        return GatedConnection(
            self.streams,
            tensor(norm, *shape),
            tuple(Projection(tensor(f"{role}_{name}.weight", n, self._width)) for name, n in rows.items()),
            Projection(tensor(f"{role}_up.weight", self._width, self._rank)),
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
