"""Tests what the NUMA policies do to memory and threads, as the kernel reports it."""

import ctypes
import errno
import os
import platform
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from layerline.errors import LayerlineError
from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, Step
from layerline_shard.backends import numa
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.weight_allocator import WeightAllocator
from layerline_shard.runner.stage import Stage
from layerline_shard.weights.fetcher import WeightFetcher
from support.runtime import hold_whole, served_file
from support.tiny import write_tiny_model

MAPS = Path("/proc/self/numa_maps")
pytestmark = pytest.mark.skipif(not MAPS.exists(), reason="this kernel has no NUMA")


def load(folder, policy, backend=None):
    path = write_tiny_model(folder / "tiny.gguf", layers=1)
    backend, options = backend or NativeBackend(), ModelOptions(numa=policy)
    with served_file(path) as location:
        source = WeightFetcher(location.model_copy(update={"options": options}), backend)
        return hold_whole(source.architecture(), source, backend, 64, options)


def weights(policy):
    return torch.from_numpy(WeightAllocator(interleave=policy == "interleave").allocate(1 << 20))


def kv(policy):
    return LayerCache(KvShape(2, 64, 64), ModelOptions(numa=policy), 64, torch.device("cpu")).tensor


def policy_of(memory):
    lines = [line.split() for line in MAPS.read_text().splitlines()]
    return [policy for start, policy, *_ in lines if int(start, 16) <= memory.data_ptr()][-1]


def affinities():
    return {frozenset(os.sched_getaffinity(int(task.name))) for task in Path("/proc/self/task").iterdir()}


def nodes_in(folder, *cpu_lists):
    for number, cpus in enumerate(cpu_lists):
        (folder / f"node{number}").mkdir()
        (folder / f"node{number}" / "cpulist").write_text(f"{cpus}\n")
    (folder / "online").touch()
    return folder


def forbid_mbind():
    """Makes mbind fail in the calling thread, as a container's seccomp profile does."""
    load, jump_if_equal, give, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    mbind = {"x86_64": 237, "aarch64": 235}[platform.machine()]
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 1, mbind),
        (give, 0, 0, fail | errno.EPERM),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, seccomp, by_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if prctl(seccomp, ctypes.c_ulong(by_filter), struct.pack("HP", len(steps), ctypes.addressof(code))):
        pytest.skip("this kernel has no seccomp filters")


@pytest.mark.parametrize("allocate", [weights, kv])
def test_interleaved_memory_is_spread_over_every_allowed_node(allocate):
    try:
        spread = allocate("interleave")
    except LayerlineError as error:
        pytest.skip(error.message)
    allowed = Path("/proc/self/status").read_text().split("Mems_allowed_list:")[1].split()[0]
    assert policy_of(spread.fill_(1)) == f"interleave:{allowed}"
    assert policy_of(allocate("off").fill_(1)) == "default"


@pytest.mark.parametrize("policy", ["off", "interleave"])
def test_a_load_keeps_every_matrix_as_the_option_says(tmp_path, monkeypatch, policy):
    backend, interleaved = NativeBackend(), set()

    def load_matrix(info, rows, allocator):
        interleaved.add(allocator.interleave)
        return NativeBackend.load_matrix(backend, info, rows)

    monkeypatch.setattr(backend, "load_matrix", load_matrix)
    try:
        load(tmp_path, policy, backend)
    except LayerlineError as error:
        assert error.reason == "NumaRefused"  # for the KV cache, where a container forbids it
    assert interleaved == {policy == "interleave"}


@pytest.mark.parametrize("allocate", [weights, kv])
def test_a_container_that_forbids_interleaving_is_told_what_to_allow(allocate):
    with ThreadPoolExecutor(1) as restricted:
        restricted.submit(forbid_mbind).result()
        with pytest.raises(LayerlineError, match=r"Operation not permitted.*SYS_NICE"):
            restricted.submit(allocate, "interleave").result()
        assert restricted.submit(allocate, "local").result().numel()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_local_keeps_old_and_new_threads_on_one_node_while_a_model_wants_it(tmp_path, monkeypatch):
    allowed = frozenset(os.sched_getaffinity(0))
    # One node has only memory, and the largest has no CPU that this process may use.
    monkeypatch.setattr(numa, "NODES", nodes_in(tmp_path, "", "5000-5007", f"{max(allowed)},6000-6001"))
    old, new = NativeBackend(), NativeBackend()
    old.use_threads(2)
    one, other, used = load(tmp_path, "local"), load(tmp_path, "local"), []
    monkeypatch.setattr(old, "use_threads", used.append)
    Stage("s", 1, one, range(1), old, 2).run(Step(chunks=[SequenceChunk(length=1, pages=[0])], tokens=[1]))
    del one
    new.use_threads(2)
    confined = affinities()
    del other
    assert (confined, used) == ({frozenset({max(allowed)})}, [1])
    assert affinities() == {allowed}


def test_local_finds_a_node_of_this_machine():
    allowed, confinement = os.sched_getaffinity(0), numa.confine_to_one_node()
    nodes = {next(Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node*")).name for cpu in confinement.cpus}
    assert len(nodes) == 1
    assert os.sched_getaffinity(0) == confinement.cpus <= allowed


def test_local_is_refused_where_the_nodes_are_hidden(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(LayerlineError, match="could not be kept on one NUMA node"):
            numa.NumaConfinement(folder)
