"""Tensor parallelism: the ranks of a team each run their part of the same step, and add up the results."""

from typing import Protocol

from torch import Tensor

from layerline_shard.backends.interface import Norm
from layerline_shard.distributed.socket_mesh import SocketMesh


class TPGroup(Protocol):
    """Ops that go between a back end's own. All ranks call them in the same order.

    They raise `ConnectionError` once the mesh is cut or a rank has gone.
    """

    def connect(self, mesh: SocketMesh) -> None:
        """With no step running. Passes that were recorded before may still use the mesh before."""

    def zeros(self, name: str, like: Tensor) -> Tensor:
        """Lasts until the next call with this name."""

    def all_reduce_add(self, residual: Tensor, share: Tensor, post_norm: Norm | None = None) -> None:
        """Adds the sum of all ranks' shares, normalised if there is a `post_norm`. `share` is used up."""

    def all_gather(self, own: Tensor, width: int) -> Tensor:
        """So many leading columns from each rank, side by side."""
