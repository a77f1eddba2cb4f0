"""What the probe reports of simulated GPUs, with memory of their own or with their host's."""

from types import SimpleNamespace

import pytest
import torch

from layerline.planner.memory_model import REQUEST_VARIABLE
from layerline.protocol.shard_state import Gpu
from layerline_shard.device import probe
from layerline_shard.device.cgroups import MemoryLimit
from layerline_shard.device.speed_benchmark import measure_upload

GIB = 1 << 30


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine of 128 GiB, on which the page cache has left the driver only 2 GiB to call free."""
    world = SimpleNamespace(integrated=False, card=24 * GIB, free=2 * GIB, allocated=0, container=None)

    def backend(device, _):
        name = "native" if device.type == "cpu" else "triton"
        return SimpleNamespace(name=name, device=device, instruction_set="", drop_buffers=lambda: None)

    def cgroup(*_):
        return world.container and MemoryLimit(tmp_path, world.container, GIB)

    def properties(_):
        return SimpleNamespace(is_integrated=int(world.integrated), total_memory=world.card, uuid="card")

    monkeypatch.delenv(REQUEST_VARIABLE, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: world.allocated)
    monkeypatch.setattr(
        probe.psutil,
        "virtual_memory",
        lambda: SimpleNamespace(total=128 * GIB, available=120 * GIB - world.integrated * world.allocated),
    )
    monkeypatch.setattr(probe.Cgroups, "memory", cgroup)
    monkeypatch.setattr(
        probe, "query_gpu", lambda _: Gpu(name="", total_bytes=world.card, free_bytes=world.free)
    )
    monkeypatch.setattr(probe, "_allocated", lambda _: world.allocated)
    monkeypatch.setattr(probe, "open_backend", backend)
    monkeypatch.setattr(probe, "why_no_kernels", lambda _: None)
    monkeypatch.setattr(probe, "measure_upload", lambda _: 20e9)
    monkeypatch.setattr(
        probe, "measure_speeds", lambda on, *_: (8e10, 1e12) if on.name == "native" else (9e11, 1e14)
    )
    return world


def test_a_discrete_gpu_reports_its_hosts_memory_and_speeds_beside_its_own(machine):
    machine.container = 64 * GIB
    gpu, cpu = probe.Probe("cuda:0"), probe.Probe()
    memory, speeds = gpu.memory(), gpu.capabilities.host
    assert (memory.pool, memory.limit, memory.free) == ("card", 24 * GIB, 2 * GIB)
    assert (memory.host.pool, memory.host.limit, memory.host.free) == (cpu.memory().pool, 64 * GIB, 63 * GIB)
    assert (speeds.bytes_per_second, speeds.upload_bytes_per_second) == (8e10, 20e9)
    assert cpu.memory().host is None and cpu.capabilities.host is None


@pytest.mark.parametrize(("container", "limit", "free"), [(None, 128, 120), (64 * GIB, 64, 63)])
def test_an_integrated_gpu_is_in_its_hosts_pool_and_within_its_container(machine, container, limit, free):
    machine.integrated, machine.card, machine.container = True, 128 * GIB, container
    gpu = probe.Probe("cuda:0")
    machine.allocated = 40 * GIB
    memory = gpu.memory()
    assert memory.is_integrated and memory.pool == probe.Probe().memory().pool
    assert (memory.limit, memory.free, memory.held) == (limit * GIB, (free - 40) * GIB, 40 * GIB)
    assert gpu.capabilities.host is None


@pytest.mark.parametrize(
    ("allocated", "lost_mib", "room_mib"), [(GIB, 100, 2048), (GIB, 300, 2004), (0, 100, 1948)]
)
def test_a_loaded_card_has_the_room_that_it_had_before_its_driver_grew(
    machine, allocated, lost_mib, room_mib
):
    gpu = probe.Probe("cuda:0")
    machine.allocated, machine.free = allocated, 2 * GIB - allocated - (lost_mib << 20)
    memory = gpu.memory()
    assert memory.free + memory.held == room_mib << 20


def test_memory_that_the_firmware_set_aside_for_an_integrated_gpu_is_its_own(machine):
    machine.integrated, machine.card = True, 192 * GIB
    assert not probe.Probe("cuda:0").memory().is_integrated


def test_an_upload_is_timed_by_its_fastest_copy(monkeypatch):
    clock = iter([0, 4, 4, 6, 6, 9, 9, 12])
    monkeypatch.setattr(
        "layerline_shard.device.speed_benchmark.time", SimpleNamespace(perf_counter=clock.__next__)
    )
    assert measure_upload(torch.device("cpu")) == 32 << 20
