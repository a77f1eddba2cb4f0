"""Adds blocks' outputs to the residual stream, on one rank or across a tensor-parallel group."""

from typing import Any

from torch import Tensor

from layerline_shard.backends.interface import Linear, Norm
from layerline_shard.model.layer_loader import LayerLoader


class Residual:
    """Adds a block's output to the residual stream.

    Under tensor parallelism each rank computes a partial output, its share, and the shares are summed.
    """

    def __init__(self, load: LayerLoader) -> None:
        self._ops, self._tp_group = load.ops, load.tp_group

    def share(self, x: Tensor) -> Tensor:
        """Returns the tensor to accumulate into: zeros in a tensor-parallel group, and otherwise `x`."""
        return self._tp_group.zeros("share", x) if self._tp_group else x

    def add(self, x: Tensor, share: Tensor) -> None:
        """Adds every rank's share to `x`. A single rank has already accumulated into `x`."""
        if self._tp_group:
            self._tp_group.all_reduce_add(x, share)

    def add_product(
        self, x: Tensor, share: Tensor, rows: Tensor, linear: Linear[Any], post_norm: Norm | None = None
    ) -> None:
        """Accumulates `linear(rows)` into `share`, and adds the total to `x`, after any `post_norm`."""
        self._ops.project_onto(share, rows, linear, None if self._tp_group else post_norm)
        if self._tp_group:
            self._tp_group.all_reduce_add(x, share, post_norm)

    def add_share_normalized(self, x: Tensor, share: Tensor, norm: Norm) -> None:
        """Adds the normalised sum of every rank's `share`, which is not `x`, to `x`."""
        if self._tp_group:
            self._tp_group.all_reduce_add(x, share, norm)
        else:
            self.add_normalized(x, share, norm)

    def add_normalized(self, x: Tensor, total: Tensor, norm: Norm) -> None:
        """Normalises `total`, which is the same on every rank, in place, and adds it to `x`."""
        self._ops.normalize(total[:, None], norm, total[:, None])
        self._ops.add(x[:, None], total[:, None])
