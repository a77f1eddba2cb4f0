"""Benchmarks the serving kernels, with one token through a large matrix and many through a small one."""

import time
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from layerline.models.ggml_types import TensorType
from layerline.models.gguf_header import TensorInfo
from layerline_shard.backends.interface import Backend, Linear, Norm

_COLUMNS = 2048
_MEASURING_SECONDS = 0.06
_UPLOAD_BYTES = 64 << 20  # as much as experts are streamed in at once


class _Workload(NamedTuple):
    """The sizes of the benchmark for one kind of device."""

    large_bytes: int  # this must exceed the device's caches
    small_rows: int
    tokens: int
    calls: int  # how many products are queued before waiting for the result


_ON_CPU = _Workload(128 << 20, 2048, 64, 1)
_ON_GPU = _Workload(512 << 20, 32768, 512, 4)  # each call must outlast the queueing of the next
_INTERPRETED = _Workload(1, 16, 2, 1)


def measure_speeds(backend: Backend[Any], threads: int, free_bytes: int) -> tuple[float, float]:
    """Returns the weight bytes read per second in decode, and the multiplications per second in prefill."""
    backend.use_threads(threads)
    workload = (
        _ON_GPU if backend.device.type != "cpu" else _INTERPRETED if backend.name == "triton" else _ON_CPU
    )
    small = TensorInfo("probe", (workload.small_rows, _COLUMNS), TensorType.Q4_K, 0)
    times_larger = max(1, min(workload.large_bytes, free_bytes // 2) // small.size)
    large = TensorInfo("probe", (times_larger * small.rows, _COLUMNS), small.type, 0)

    def best_seconds(info: TensorInfo, tokens: int) -> float:
        # 0x2121 is an ordinary float16, so the scales are neither subnormal nor infinite.
        rows = repeat(np.full((small.rows, info.row_bytes), 0x21, np.uint8), info.rows // small.rows)
        linear = Linear(backend.load_matrix(info, rows))
        x = torch.ones(tokens, _COLUMNS, device=backend.device)
        norm = Norm(torch.ones(_COLUMNS, device=backend.device), 1e-5)
        times: list[float] = []
        while len(times) < 3 or sum(times) < _MEASURING_SECONDS:
            started = time.perf_counter()
            for _ in range(workload.calls):
                product = backend.project(x, norm, [linear])
            product[0, 0].item()  # reading waits for a GPU
            times.append(time.perf_counter() - started)
        return min(times) / workload.calls

    bandwidth = large.size / best_seconds(large, 1)
    return bandwidth, small.rows * _COLUMNS * workload.tokens / best_seconds(small, workload.tokens)


def measure_upload(device: torch.device) -> float:
    """Returns the bytes a second that reach a GPU from pinned host memory."""
    pinned = torch.zeros(_UPLOAD_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target, times = torch.empty_like(pinned, device=device), []
    for _ in range(4):  # The first copy also wakes the link from saving power.
        started = time.perf_counter()
        target.copy_(pinned, non_blocking=True)
        target[-1].item()  # reading waits for a GPU
        times.append(time.perf_counter() - started)
    return _UPLOAD_BYTES / min(times)
