"""Collectives for the `native` backend. They sum in rank order, so every rank gets the same bits."""

import torch
from torch import Tensor

from layerline_shard.backends import _native
from layerline_shard.backends.cpu.arguments import norm_argument
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.interface import Norm
from layerline_shard.distributed.socket_io import transfer_some
from layerline_shard.distributed.socket_mesh import SocketMesh


class NativeTPGroup:
    """Implements `TPGroup` with C++ ops, which are recorded and replayed with the rest of a pass."""

    def __init__(self, backend: NativeBackend, rank: int, ranks: int) -> None:
        self._backend, self._ops, self._do = backend, backend.ops, backend.runner.do
        self._ranks = ranks
        self._exchange = _native.Exchange(rank, ranks)
        self._mesh: SocketMesh | None = None

    def connect(self, mesh: SocketMesh) -> None:
        sockets, descriptors = mesh.sockets, [sock.fileno() for sock in mesh.sockets]
        if mesh.encrypted:
            self._exchange.connect_through(
                descriptors, lambda i, sending, data: transfer_some(sockets[i], sending, data)
            )
        else:
            self._exchange.connect(descriptors)
        self._mesh = mesh  # this reference keeps the descriptors open

    def zeros(self, name: str, like: Tensor) -> Tensor:
        rows = self._backend.scratch_rows(name, *like.shape)
        self._do(self._ops.clear(rows.numpy()))
        return rows

    def all_reduce_add(self, residual: Tensor, share: Tensor, post_norm: Norm | None = None) -> None:
        room = self._backend.scratch_rows("shares", len(share), self._ranks * share.shape[1])
        norm = norm_argument(post_norm)
        self._do(self._ops.add_up(self._exchange, share.numpy(), room.numpy(), norm, residual.numpy()))

    def all_gather(self, own: Tensor, width: int) -> Tensor:
        out = self._backend.scratch_rows("side by side", len(own), self._ranks * width).numpy()
        self._do(self._ops.gather(self._exchange, own.numpy(), out))
        return torch.from_numpy(out)
