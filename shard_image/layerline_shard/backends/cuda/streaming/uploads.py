"""Copies experts from host memory to the GPU in pieces, while the GPU works on the piece before."""

from collections.abc import Iterator
from functools import cache
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.expert_streaming import PINNED_PIECES, WEIGHTS_A_PIECE_BYTE
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cuda.launcher import Launcher
from layerline_shard.backends.cuda.streaming.host_stack import HostStack

_MOST_TASKS_AN_EXPERT = 64


class _Buffer:
    """Room for a piece in pinned memory and on the GPU, and the events that say when each is free."""

    def __init__(self, launch: Launcher, size: int) -> None:
        streams = torch.get_device_module(launch.device)
        self.pinned = torch.empty(size, dtype=torch.uint8, pin_memory=launch.device.type == "cuda")
        self.on_device = launch.empty(size, dtype=torch.uint8)
        self.uploaded, self.consumed = streams.Event(), streams.Event()
        # Kernels that are still queued may use the memory that torch has just handed out again.
        self.consumed.record(streams.current_stream(launch.device))


class Uploader:
    """Moves pieces through two buffers in turn, so that gathering, uploading and multiplying overlap.

    The buffers come from torch's caches, and return there with the uploader. That is safe at any moment: the
    current stream waits for each upload, and torch reuses no pinned memory that a copy still reads.
    """

    def __init__(self, launch: Launcher, host: NativeBackend, piece_bytes: int) -> None:
        self._device, self._host, self._copy_stream = launch.device, host, _copy_stream(launch.device)
        self._piece_bytes = piece_bytes
        self._buffers = cycle([_Buffer(launch, piece_bytes) for _ in range(PINNED_PIECES)])

    def pieces(self, stack: HostStack, experts: NDArray[np.int64]) -> Iterator[tuple[range, Tensor]]:
        """Yields ranges of `experts`, each with a stack of just those on the GPU.

        The caller must queue all its work on a piece, on the current stream, before it takes the next.
        """
        streams, most_weights = (
            torch.get_device_module(self._device),
            WEIGHTS_A_PIECE_BYTE * self._piece_bytes,
        )
        each = min(self._piece_bytes // stack.expert_bytes, most_weights // (stack.rows * stack.columns))
        current = streams.current_stream(self._device)
        for first in range(0, len(experts), each):
            some, buffer = experts[first : first + each], next(self._buffers)
            size = len(some) * stack.expert_bytes
            buffer.uploaded.synchronize()
            self._gather(stack, some, buffer.pinned.numpy()[:size].view(np.float32))
            buffer.consumed.wait(self._copy_stream)
            with streams.stream(self._copy_stream):
                buffer.on_device[:size].copy_(buffer.pinned[:size], non_blocking=True)
            buffer.uploaded.record(self._copy_stream)
            buffer.uploaded.wait(current)
            yield range(first, first + len(some)), buffer.on_device
            buffer.consumed.record(current)

    def _gather(self, stack: HostStack, experts: NDArray[np.int64], out: NDArray[np.float32]) -> None:
        """Copies `experts` side by side, with all the CPU's threads, since one is slower than the bus."""
        gaps = (np.flatnonzero(np.diff(experts) > 1) + 1).tolist()
        for run in stack.runs:
            stripes, _, words = run.shape
            target, out = np.split(out, [stripes * len(experts) * words])
            target = target.reshape(stripes, len(experts), words)
            task_words = words // next(n for n in range(_MOST_TASKS_AN_EXPERT, 0, -1) if words % n == 0)
            for first, end in pairwise([0, *gaps, len(experts)]):
                ranges = run[:, experts[first] : experts[end - 1] + 1], target[:, first:end]
                self._host.copy(*(_as_tasks(one, task_words) for one in ranges))


def _as_tasks(ranges: NDArray[np.float32], task_words: int) -> Tensor:
    """Returns a view as [task, stripe, word], since threads share out the first axis."""
    return torch.from_numpy(ranges).view(len(ranges), -1, task_words).transpose(0, 1)


@cache
def _copy_stream(device: torch.device) -> Any:
    """Torch lends streams from a small pool, so one made for each layer would soon be a capture's too."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
