"""Finds out what this shard has to work with."""

import logging
import os
import socket
from pathlib import Path

import psutil
import torch

from layerline.planner.memory_model import GPU_HOST_GROWTH_BYTES, REQUEST_VARIABLE
from layerline.protocol.shard_state import BackendName, Capabilities, Gpu, Memory
from layerline.quantity import parse_bytes
from layerline_shard.backends.selection import open_backend, why_no_kernels
from layerline_shard.device.cgroups import Cgroups
from layerline_shard.device.speed_benchmark import measure_speeds

log = logging.getLogger(__name__)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def query_gpu(device: torch.device) -> Gpu:
    if device.type == "mps":  # which has a share of the machine's memory
        total = torch.mps.recommended_max_memory()
        return Gpu(name="Apple GPU", total_bytes=total, free_bytes=total - _allocated(device))
    kind = torch.get_device_module(device)
    free, total = kind.mem_get_info(device)
    # What torch has reserved and does not use is ours to use again.
    free += kind.memory_reserved(device) - _allocated(device)
    return Gpu(name=kind.get_device_name(device), total_bytes=total, free_bytes=free)


def _allocated(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return int(torch.get_device_module(device).memory_allocated(device))


def _host_bytes() -> int:
    own = psutil.Process().memory_info()
    return int(own.rss - getattr(own, "shared", 0))


class Probe:
    def __init__(
        self, device: str = "cpu", *, backend: BackendName | None = None, threads: int | None = None
    ) -> None:
        self._cgroups = Cgroups()
        self._request = parse_bytes(os.environ.get(REQUEST_VARIABLE, 0))
        self._host = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
        self._device, self._on_gpu = torch.device(device), device != "cpu"
        self.backend = open_backend(self._device, backend)
        if fallback := why_no_kernels(self._device):
            log.warning("%s runs plain torch, which is slow: %s", device, fallback.message)
        self._blank, self._blank_on_host = self._taken(), _host_bytes()

        core_pool, cores = self._cores()
        threads = min(threads or int(cores), int(cores)) or 1
        # On a back end of its own, whose buffers go with it.
        bandwidth, compute = measure_speeds(open_backend(self._device, backend), threads, self.memory().free)
        self.backend.drop_buffers()
        self._blank, self._blank_on_host = self._taken(), _host_bytes()
        self.capabilities = Capabilities(
            device=str(self.backend.device),
            backend=self.backend.name,
            instruction_set=self.backend.instruction_set,
            gpus=(query_gpu(self._device),) if self._on_gpu else (),
            core_pool=core_pool,
            cores=cores,
            threads=threads,
            bytes_per_second=bandwidth,
            macs_per_second=compute,
            fallback=fallback,
        )

    def memory(self) -> Memory:
        host_used = host_reserved = 0
        if self._on_gpu:
            host_used = _host_bytes()
            host_reserved = max(0, self._blank_on_host + GPU_HOST_GROWTH_BYTES - host_used)
            gpu = query_gpu(self._device)
            pool, limit, free = self._gpu_identity(), gpu.total_bytes, gpu.free_bytes
        else:
            machine, container = psutil.virtual_memory(), self._cgroups.memory(self._request)
            pool, limit, free = self._host, machine.total, machine.available
            if container and container.limit < machine.total:
                pool, limit = self._identity(container.folder), container.limit
                free = min(free, container.limit - container.used)
            elif 0 < self._request < machine.total:  # a sandbox that shows no cgroups
                pool, limit = f"{self._host}/{socket.gethostname()}", self._request
                free = min(free, self._request - self._taken())
        return Memory(
            pool=pool,
            limit=limit,
            free=free,
            process=self._blank,
            held=self._taken() - self._blank,
            host_used=host_used,
            host_reserved=host_reserved,
        )

    def _taken(self) -> int:
        return _allocated(self._device) if self._on_gpu else _host_bytes()

    def _cores(self) -> tuple[str, float]:
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        quota = self._cgroups.cpu()
        if quota and quota.cores <= len(usable):
            return self._identity(quota.folder), quota.cores
        return f"{self._host}/{sorted(usable)}", len(usable)

    def _identity(self, cgroup: Path) -> str:
        """Its path differs from container to container, but its inode is the machine's."""
        return f"{self._host}/{cgroup.stat().st_ino}"

    def _gpu_identity(self) -> str:
        if self.backend.device.type == "cuda" and torch.cuda.is_available():
            return str(torch.cuda.get_device_properties(self.backend.device).uuid)
        return f"{self._host}/{socket.gethostname()}/{self._device}"
