"""Measures a shard's device: its cores, its speed and its free memory."""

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
    """Returns a GPU's name and memory."""
    if device.type == "mps":  # Apple's GPU uses a share of the machine's memory
        total = torch.mps.recommended_max_memory()
        return Gpu(name="Apple GPU", total_bytes=total, free_bytes=total - _allocated(device))
    kind = torch.get_device_module(device)
    free, total = kind.mem_get_info(device)
    # Memory that torch has reserved but is not using is free for this process.
    free += kind.memory_reserved(device) - _allocated(device)
    return Gpu(name=kind.get_device_name(device), total_bytes=total, free_bytes=free)


def _allocated(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return int(torch.get_device_module(device).memory_allocated(device))


def _host_bytes() -> int:
    """Returns this process's resident memory, less its file-backed and shared pages."""
    own = psutil.Process().memory_info()
    return int(own.rss - getattr(own, "shared", 0))


class Probe:
    """Opens a device's backend, benchmarks it once for `capabilities`, and reports memory on demand."""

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
        self._baseline_bytes, self._baseline_host_bytes = self._used_bytes(), _host_bytes()

        core_pool, cores = self._cores()
        threads = min(threads or int(cores), int(cores)) or 1
        # The benchmark runs on a backend of its own, so that its buffers are freed afterwards.
        bandwidth, compute = measure_speeds(open_backend(self._device, backend), threads, self.memory().free)
        self.backend.drop_buffers()
        self._baseline_bytes, self._baseline_host_bytes = self._used_bytes(), _host_bytes()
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
        """Returns the device's memory now. Shards that draw on the same memory report the same `pool`."""
        host_used = host_reserved = 0
        if self._on_gpu:
            host_used = _host_bytes()
            host_reserved = max(0, self._baseline_host_bytes + GPU_HOST_GROWTH_BYTES - host_used)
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
                free = min(free, self._request - self._used_bytes())
        return Memory(
            pool=pool,
            limit=limit,
            free=free,
            process=self._baseline_bytes,
            held=self._used_bytes() - self._baseline_bytes,
            host_used=host_used,
            host_reserved=host_reserved,
        )

    def _used_bytes(self) -> int:
        return _allocated(self._device) if self._on_gpu else _host_bytes()

    def _cores(self) -> tuple[str, float]:
        """Returns a name for the set of cores that this process draws on, and how many it may use."""
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        quota = self._cgroups.cpu()
        if quota and quota.cores <= len(usable):
            return self._identity(quota.folder), quota.cores
        return f"{self._host}/{sorted(usable)}", len(usable)

    def _identity(self, cgroup: Path) -> str:
        """Names a cgroup by its inode, because its path differs from one container to another."""
        return f"{self._host}/{cgroup.stat().st_ino}"

    def _gpu_identity(self) -> str:
        if self.backend.device.type == "cuda" and torch.cuda.is_available():
            return str(torch.cuda.get_device_properties(self.backend.device).uuid)
        return f"{self._host}/{socket.gethostname()}/{self._device}"
