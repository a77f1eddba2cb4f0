"""The interface of a tensor-parallel group, whose ranks each run part of a step and sum the results."""

from typing import Protocol

from torch import Tensor

from layerline_shard.backends.interface import Norm
from layerline_shard.distributed.socket_mesh import SocketMesh


class TPGroup(Protocol):
    """The collectives that run between a backend's ops. All ranks must call them in the same order.

    They raise `ConnectionError` once the mesh is cut or a rank has gone.
    """

    def connect(self, mesh: SocketMesh) -> None:
        """Switches to `mesh`. No step may be running, and earlier recordings may still use the old mesh."""

    def zeros(self, name: str, like: Tensor) -> Tensor:
        """Returns zeros with the shape of `like`, which are valid until the next call with this name."""

    def all_reduce_add(self, residual: Tensor, share: Tensor, post_norm: Norm | None = None) -> None:
        """Adds the sum of the ranks' shares to `residual`, after any `post_norm`. It may change `share`."""

    def all_gather(self, own: Tensor, width: int) -> Tensor:
        """Returns the first `width` columns of every rank's `own`, side by side."""
