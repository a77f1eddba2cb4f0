"""Collectives for the backends that use torch: through NCCL on CUDA, and over the mesh elsewhere.

Gloo has no TLS here, so it is used only in a group that has a rank of the previous release.
"""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from layerline.errors import SHARD_LOST, LayerlineError
from layerline_shard.backends.interface import Norm
from layerline_shard.distributed.rendezvous import listener_on
from layerline_shard.distributed.socket_mesh import SocketMesh
from layerline_shard.interruptible import interruptible

c10d: Any = distributed  # torch's stubs lack the classes needed to build a group by hand
_RENDEZVOUS_TIMEOUT = timedelta(seconds=30)
_COLLECTIVE_TIMEOUT = timedelta(hours=1)  # a lost rank is noticed long before this, and the mesh is cut
_POLL_SECONDS = 0.0001


class TorchTPGroup:
    """Implements `TPGroup` on torch tensors."""

    def __init__(self, device: torch.device, ranks: int) -> None:
        self._device, self._ranks = device, ranks
        self._transport_device = device if device.type == "cuda" else torch.device("cpu")
        self._group: Any = None
        self._mesh: SocketMesh | None = None

    def connect(self, mesh: SocketMesh) -> None:
        # The old group is destroyed in another thread, because that waits for any collective that a frozen
        # rank has left hanging.
        ended, self._group, self._mesh = [self._group], None, mesh
        threading.Thread(target=ended.clear, daemon=True).start()
        if self._transport_device.type == "cpu" and not mesh.needs_gloo:
            return
        try:
            self._group = self._open_group(mesh)
        except (ConnectionError, RuntimeError) as error:
            mesh.cut()
            raise LayerlineError(SHARD_LOST, f"the ranks cannot form a process group: {error}") from None

    def zeros(self, name: str, like: Tensor) -> Tensor:
        return torch.zeros_like(like)

    def all_reduce_add(self, residual: Tensor, share: Tensor, post_norm: Norm | None = None) -> None:
        total = share.to(self._transport_device)
        if self._group is None:
            # Sum in rank order, so that every rank gets the same bits.
            total = reduce(torch.add, self._over_mesh(total))
        else:
            self._run(lambda: self._group.allreduce([total]))
        total = total.to(self._device)
        if post_norm:
            total = functional.rms_norm(total, post_norm.weight.shape, post_norm.weight, post_norm.epsilon)
        residual += total

    def all_gather(self, own: Tensor, width: int) -> Tensor:
        columns = own[:, :width].to(self._transport_device).contiguous()
        if self._group is None:
            parts = self._over_mesh(columns)
        else:
            parts = [torch.empty_like(columns) for _ in range(self._ranks)]
            self._run(lambda: self._group.allgather([parts], [columns]))
        return torch.cat(parts, dim=1).to(self._device)

    def _connected(self) -> SocketMesh:
        if not self._mesh or self._mesh.is_cut:
            raise ConnectionError("the tensor-parallel group is not connected")
        return self._mesh

    def _over_mesh(self, own: Tensor) -> list[Tensor]:
        """Returns every rank's `own`, in rank order."""
        mesh, parts = self._connected(), own.new_empty(self._ranks, *own.shape)
        parts[mesh.rank] = own
        mesh.all_gather([part.data for part in parts.flatten(1).view(torch.uint8).numpy()])
        return list(parts)

    def _run(self, start: Callable[[], Any]) -> None:
        """Starts a collective and waits for it, raising its failure as `ConnectionError`."""
        mesh = self._connected()
        try:
            work = start()
            # NCCL's `wait` only orders the streams. Gloo's blocks and cannot be cancelled, so poll first.
            while self._transport_device.type == "cpu" and not work.is_completed():
                if mesh.is_cut:
                    raise ConnectionError("the tensor-parallel group was disconnected")
                time.sleep(_POLL_SECONDS)
            work.wait()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ConnectionError(str(error)) from None

    def _open_group(self, mesh: SocketMesh) -> Any:
        store = _store_for(mesh)
        if self._transport_device.type == "cuda":
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = _COLLECTIVE_TIMEOUT
            group = c10d.ProcessGroupNCCL(store, mesh.rank, self._ranks, options)
            call_with_timeout(
                _RENDEZVOUS_TIMEOUT.total_seconds(), lambda: group.eager_connect_single_device(self._device)
            )
            mesh.on_cut(group.abort)  # otherwise its kernels would wait for a lost rank for ever
            return group
        options = c10d.ProcessGroupGloo._Options()
        options._devices = [c10d.ProcessGroupGloo.create_device(hostname=_own_host(mesh))]
        options._timeout = _RENDEZVOUS_TIMEOUT
        group = c10d.ProcessGroupGloo(store, mesh.rank, self._ranks, options)
        group.set_timeout(_COLLECTIVE_TIMEOUT)
        return group


def call_with_timeout(seconds: float, call: Callable[[], object]) -> None:
    """Runs `call` in another thread, and raises `ConnectionError` if it takes more than `seconds`.

    NCCL's set-up needs this, because it waits for a dead rank for ever. A stuck thread is left behind.
    """
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise ConnectionError(f"a rank did not come within {seconds:g} s")

    next(interruptible((call() for _ in range(1)), check))


def _own_host(mesh: SocketMesh) -> str:
    return str(mesh.sockets[0].getsockname()[0]).removeprefix("::ffff:")


def _store_for(mesh: SocketMesh) -> Any:
    """Returns torch's rendezvous store, which rank 0 hosts at the address that the others know it by."""
    if mesh.rank:
        host = mesh.sockets[0].getpeername()[0]
        return c10d.TCPStore(host, int(mesh.receive_broadcast()), timeout=_RENDEZVOUS_TIMEOUT)
    listener = listener_on(_own_host(mesh))
    host, port = listener.getsockname()[:2]
    store = c10d.TCPStore(
        host,
        port,
        is_master=True,
        timeout=_RENDEZVOUS_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    mesh.broadcast(b"%d" % port)
    return store
