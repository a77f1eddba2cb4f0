"""Defines what attention, or any block in its place, must do."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from layerline.models.attention import QueryScale
from layerline.models.rope import GroupRope, Rope
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Attention, Linear, Norm, Recurrence

# What a pass works out once from its tokens' positions: RoPE's cosines and sines, and queries' scales.
PositionTables = Mapping[Rope | GroupRope | QueryScale, Tensor]
# The caches that a layer borrows and then those that it owns, each of the kind that its layout names.
Caches = tuple[Any, ...]


class Mixer(Protocol):
    """A block through which a token learns of earlier ones.

    `carried` is a view of the rows' carried columns, which the block may read and write.
    """

    @property
    def settings(self) -> Attention | Recurrence: ...

    @property
    def inputs(self) -> Sequence[Linear[Any]]: ...

    @property
    def output(self) -> Linear[Any]: ...

    @property
    def post_norm(self) -> Norm | None: ...

    def store(
        self, x: Tensor, tables: PositionTables, caches: Caches, batch: Batch, carried: Tensor
    ) -> Tensor:
        """Runs the part that later tokens depend on, and returns a row for each token for `mix`."""

    def mix(self, stored: Tensor, caches: Caches, batch: Batch, carried: Tensor) -> Tensor:
        """Returns the input of `output` for rows from `store`, which may be only the last of each chunk."""
