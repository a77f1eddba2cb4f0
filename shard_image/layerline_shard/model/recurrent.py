"""Runs a recurrent block over a backend's fused ops. As in `layers.py`, torch only makes views in a step."""

from collections.abc import Iterable

import torch
from torch import Tensor

from layerline.models.features import StateRule
from layerline.models.projection import flattened
from layerline.models.recurrent import Recurrent
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Norm, Recurrence
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.mixer import Caches, PositionTables


class RecurrentBlock:
    """The projections, the recurrence and the gated norm of one Gated DeltaNet, KDA or Mamba-2 block."""

    post_norm = None

    def __init__(self, block: Recurrent, load: LayerLoader) -> None:
        self._ops, self._block = load.ops, block
        self._norm = load.optional_norm(block.norm)
        self.inputs = [load.linear(projection) for projection in block.inputs]
        self._widths = [
            block.shape.conv_channels,
            block.gate.matrix.rows,
            block.decay.matrix.rows,
            block.shape.beta_width,
        ]
        self._gate_up = [load.linear(block.gate_up)] if block.gate_up else []
        self._decay_up = [load.linear(block.decay_up)] if block.decay_up else []
        self._output_norm = _output_norm(block, load)
        self.settings = _recurrence(block, load)
        self.output = load.linear(block.output)

    def store(
        self, x: Tensor, tables: PositionTables, caches: Caches, batch: Batch, carried: Tensor
    ) -> Tensor:
        """Advances the state by every row of `x`, and returns the rows that `output` then projects."""
        ops, block = self._ops, self._block
        channels, gate, decay, beta = ops.project(x, self._norm, self.inputs).split(self._widths, dim=1)
        if self._decay_up:
            decay = ops.project(decay, None, self._decay_up)
        result = ops.recur(channels, decay, beta if block.beta else None, caches[0], batch, self.settings)
        if self._gate_up:
            # This may take the memory of `decay`, which is as wide, so it comes after the recurrence.
            gate = ops.project(gate, None, self._gate_up)
        groups, factors = (rows.unflatten(1, (-1, block.output_norm.columns)) for rows in (result, gate))
        if block.gate_first:
            ops.multiply(groups, factors, block.gating)
        ops.normalize(groups, self._output_norm, groups)
        if not block.gate_first:
            ops.multiply(groups, factors, block.gating)
        return result

    def mix(self, stored: Tensor, caches: Caches, batch: Batch, carried: Tensor) -> Tensor:
        return stored


def _output_norm(block: Recurrent, load: LayerLoader) -> Norm:
    norm = load.norm(flattened(block.output_norm))
    if block.shape.rule is StateRule.MAMBA2:
        return Norm(_gathered(norm.weight, block.head_runs(block.shape.value_size)), norm.epsilon)
    return norm


def _recurrence(block: Recurrent, load: LayerLoader) -> Recurrence:
    """Loads this rank's part of the small tensors."""

    values = load.values
    shape, channels, heads = block.shape, block.channel_runs(), block.head_runs(1)
    conv = torch.cat(list(map(values, block.conv))).view(-1, shape.conv_width)
    return Recurrence(
        shape,
        conv=_gathered(conv, channels).T.contiguous(),
        conv_bias=_gathered(values(block.conv_bias), channels) if block.conv_bias else None,
        decay_bias=_gathered(values(block.decay_bias), block.head_runs(shape.decay_width // shape.heads)),
        decay_rate=_gathered(values(block.decay_rate), heads),
        skip=_gathered(values(block.skip), heads) if block.skip else None,
        tiled=block.tiled,
        decay_floor=block.decay_floor,
    )


def _gathered(whole: Tensor, runs: Iterable[range]) -> Tensor:
    return torch.cat([whole[run.start : run.stop] for run in runs])
