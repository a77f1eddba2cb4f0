"""Tests what mmap and mlock do to the memory that holds weights, as the kernel reports it."""

import ctypes
import mmap
import os
import re
import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from layerline.errors import LayerlineError
from layerline.models.features import KvShape
from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import ModelOptions
from layerline_shard.backends.interface import Linear
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.weight_allocator import Arena, WeightAllocator
from support.blocks import random_rows
from support.ops import NATIVE, backend

INFO = TensorInfo("m", (512, 2048), Type.Q4_K, 0)
ROWS = random_rows(INFO.type, INFO.rows, INFO.columns, np.random.default_rng(0))
_NOBODY = 65534


@pytest.fixture(params=[NATIVE[0], "cpu"])
def ops(request):
    return backend(request.param)


def product(ops, matrix):
    out = torch.zeros(1, INFO.rows)
    ops.project_onto(out, torch.linspace(-1, 1, INFO.columns)[None], Linear(matrix))
    return out


def mappings_in(folder):
    """Returns the address, resident bytes and anonymous bytes of each mapping of a file in `folder`."""
    pattern = rf"^(\w+)-.* {re.escape(str(folder))}/(?s:.*?)^Rss: +(\d+)(?s:.*?)^Anonymous: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)
    return [(int(start, 16), int(rss) << 10, int(anonymous) << 10) for start, rss, anonymous in found]


def locked_bytes():
    return int(re.search(r"VmLck:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@contextmanager
def limited(kind, amount):
    limits, user = resource.getrlimit(kind), os.geteuid()
    resource.setrlimit(kind, (amount, limits[1]))
    try:
        if kind == resource.RLIMIT_MEMLOCK and user == 0:
            os.seteuid(_NOBODY)  # root may lock any amount
        yield
    finally:
        os.seteuid(user)
        resource.setrlimit(kind, limits)


def test_mapped_weights_can_be_paged_out_and_leave_no_file(ops, tmp_path):
    expected = product(ops, ops.load_matrix(INFO, [ROWS]))
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    matrix = ops.load_matrix(INFO, [ROWS], WeightAllocator(folder=tmp_path / "mapped"))
    ((start, resident, anonymous),) = mappings_in(tmp_path)
    assert (resident, anonymous) == (INFO.size, 0)
    assert len(list(Path("/proc/self/fd").iterdir())) == descriptors
    assert not list((tmp_path / "mapped").iterdir())

    # This would zero anonymous memory.
    assert (
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(INFO.size), mmap.MADV_DONTNEED) == 0
    )
    assert mappings_in(tmp_path)[0][1] == 0
    assert torch.equal(product(ops, matrix), expected)
    del matrix
    assert not mappings_in(tmp_path)


def test_a_disk_without_room_is_an_error_and_not_a_signal(ops, tmp_path):
    message = f"mmap needs room for the weights in {re.escape(str(tmp_path))}.*576"
    with limited(resource.RLIMIT_FSIZE, INFO.size - 1), pytest.raises(LayerlineError, match=message):
        ops.load_matrix(INFO, [ROWS], WeightAllocator(folder=tmp_path))


def test_locked_weights_stay_locked_until_they_are_dropped(ops):
    before = locked_bytes()
    ordinary = ops.load_matrix(INFO, [ROWS])
    assert locked_bytes() == before
    matrix = ops.load_matrix(INFO, [ROWS], WeightAllocator(lock=True))
    assert locked_bytes() == before + INFO.size
    assert torch.equal(product(ops, matrix), product(ops, ordinary))
    del matrix
    assert locked_bytes() == before


def test_a_refused_lock_names_the_limit(ops):
    message = r"may lock only 64(\.0)? KiB.*RLIMIT_MEMLOCK"
    with limited(resource.RLIMIT_MEMLOCK, 64 << 10), pytest.raises(LayerlineError, match=message):
        ops.load_matrix(INFO, [ROWS], WeightAllocator(lock=True))


def test_matrices_of_one_arena_are_freed_one_by_one_and_leave_their_neighbours_whole():
    allocator, resident = WeightAllocator(arena=Arena()), lambda: psutil.Process().memory_info().rss
    sizes = [5, 40 << 20, 4097, 300 << 20, 1 << 20]  # one is more than a slab
    held = [allocator.allocate(size) for size in sizes]
    assert list(map(len, held)) == sizes
    for mark in range(len(held)):
        held[mark][: 40 << 20] = held[mark][-1] = 1 + mark
    del allocator
    before = resident()
    del held[1]
    assert resident() < before - (38 << 20)
    assert [(array[: 40 << 20].min(), array[-1]) for array in held] == [(1, 1), (3, 3), (4, 4), (5, 5)]


def huge_page_advice(tensor):
    pattern = r"^([0-9a-f]+)-(?s:.*?)^VmFlags:(.*)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE)
    flags = [flags for start, flags in found if int(start, 16) <= tensor.data_ptr()][-1]
    return {"hg", "nh"}.intersection(flags.split())


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_only_weights_can_get_huge_pages_whatever_the_default():
    for allocator in (WeightAllocator(), WeightAllocator(arena=Arena())):
        assert huge_page_advice(torch.from_numpy(allocator.allocate(1 << 20))) == {"hg"}
    cache = LayerCache(KvShape(2, 64, 64), ModelOptions(), 64, torch.device("cpu"))
    assert huge_page_advice(cache.tensor) == {"nh"}
    assert huge_page_advice(backend(NATIVE[0]).scratch_rows("rows", 64, 64)) == {"nh"}
