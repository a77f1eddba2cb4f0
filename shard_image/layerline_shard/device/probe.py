"""Measures a shard's device: its cores, its speed and its free memory."""

import logging
import os
import socket
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from layerline.planner.memory_model import DRIVER_BYTES, GPU_HOST_GROWTH_BYTES, REQUEST_VARIABLE
from layerline.protocol.shard_state import BackendName, Capabilities, Gpu, HostSpeeds, Memory
from layerline.quantity import parse_bytes
from layerline_shard.backends.selection import open_backend, why_no_kernels
from layerline_shard.device.cgroups import Cgroups
from layerline_shard.device.speed_benchmark import measure_speeds, measure_upload

log = logging.getLogger(__name__)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Container(NamedTuple):
    """The name and the size of a container's memory, and how much of it is left."""

    pool: str
    limit: int
    room: int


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


def shares_host_memory(device: torch.device) -> bool:
    """Whether a GPU's memory is taken from its host's as it is needed, as on a DGX Spark or a Mac."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return device.type == "mps"
    own = torch.cuda.get_device_properties(device)
    # An integrated GPU with more memory than the system has was given its own by the firmware.
    return bool(own.is_integrated) and own.total_memory <= psutil.virtual_memory().total


def _allocated(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return int(torch.get_device_module(device).memory_allocated(device))


def _cached(device: torch.device) -> int:
    """Returns the bytes that torch has taken from a GPU and is not using."""
    return int(torch.cuda.memory_reserved(device)) - _allocated(device) if device.type == "cuda" else 0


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
        self._integrated = shares_host_memory(self._device)
        if fallback := why_no_kernels(self._device):
            log.warning("%s runs plain torch, which is slow: %s", device, fallback.message)
        self._baseline_bytes, self._baseline_host_bytes = self._used_bytes(), _host_bytes()
        self._baseline_free = 0

        core_pool, cores = self._cores()
        threads = min(threads or int(cores), int(cores)) or 1
        # The benchmark runs on a backend of its own, so that its buffers are freed afterwards.
        bandwidth, compute = measure_speeds(open_backend(self._device, backend), threads, self.memory().free)
        host_speeds = self._measure_host(threads)
        self.backend.drop_buffers()
        self._baseline_bytes, self._baseline_host_bytes = self._used_bytes(), _host_bytes()
        self._baseline_free = self.memory().free
        self.capabilities = Capabilities(
            device=str(self.backend.device),
            backend=self.backend.name,
            instruction_set=self.backend.instruction_set,
            gpus=(self._gpu(),) if self._on_gpu else (),
            core_pool=core_pool,
            cores=cores,
            threads=threads,
            bytes_per_second=bandwidth,
            macs_per_second=compute,
            fallback=fallback,
            host=host_speeds,
        )

    def memory(self) -> Memory:
        """Returns the device's memory now. Shards that draw on the same memory report the same `pool`."""
        host = self._host_memory()
        if not self._on_gpu:
            return host
        gpu, host_used = self._gpu(), host.process + host.held
        held = self._used_bytes() - self._baseline_bytes
        # Every plan sets memory aside for the driver, so what that took for this one must not count twice.
        driver = min(max(0, self._baseline_free - gpu.free_bytes - held), DRIVER_BYTES) if held > 0 else 0
        return Memory(
            pool=host.pool if self._integrated else self._gpu_identity(),
            limit=gpu.total_bytes,
            free=gpu.free_bytes + (0 if self._integrated else driver),
            process=self._baseline_bytes,
            held=held,
            host_used=host_used,
            host_reserved=max(0, self._baseline_host_bytes + GPU_HOST_GROWTH_BYTES - host_used),
            host=host,
        )

    def _gpu(self) -> Gpu:
        """Returns the GPU's name and memory, which for an integrated one is within its container's."""
        gpu = query_gpu(self._device)
        if not self._integrated:
            return gpu
        # The driver's own figure counts the page cache as used, although the kernel would give that up.
        limit, allocated = gpu.total_bytes, _allocated(self._device)
        free = min(psutil.virtual_memory().available + _cached(self._device), limit - allocated)
        if container := self._container():
            # The driver's allocations are not among the pages that a cgroup lists, so they count here.
            limit, free = min(limit, container.limit), min(free, container.room - allocated)
        return Gpu(name=gpu.name, total_bytes=limit, free_bytes=free)

    def _host_memory(self) -> Memory:
        """Returns the memory of this process's container, or else of its machine."""
        machine = psutil.virtual_memory()
        pool, limit, room = self._container() or (self._host, machine.total, machine.available)
        process = self._baseline_host_bytes
        free = min(room, machine.available)
        return Memory(pool=pool, limit=limit, free=free, process=process, held=_host_bytes() - process)

    def _container(self) -> _Container | None:
        """Returns what bounds this process more tightly than its machine does, if anything."""
        total, cgroup = psutil.virtual_memory().total, self._cgroups.memory(self._request)
        if cgroup and cgroup.limit < total:
            return _Container(self._identity(cgroup.folder), cgroup.limit, cgroup.limit - cgroup.used)
        if 0 < self._request < total:  # a sandbox that shows no cgroups
            return _Container(
                f"{self._host}/{socket.gethostname()}", self._request, self._request - _host_bytes()
            )
        return None

    def _measure_host(self, threads: int) -> HostSpeeds | None:
        """Returns the speeds that experts in host memory would have, or None if none can be kept there."""
        if not self._on_gpu or self._integrated or self.backend.name != "triton":
            return None
        cpu = open_backend(torch.device("cpu"), None)
        bandwidth, compute = measure_speeds(cpu, threads, self._host_memory().free)
        return HostSpeeds(
            threads=threads,
            bytes_per_second=bandwidth,
            macs_per_second=compute,
            upload_bytes_per_second=measure_upload(self._device),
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
