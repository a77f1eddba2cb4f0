"""Tests the order of experts' uploads, on simulated streams that run as late or as early as they may."""

from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from layerline.models.ggml_types import TensorType as Type
from layerline.models.gguf_header import TensorInfo
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cuda.streaming import uploads
from layerline_shard.backends.cuda.streaming.host_stack import host_stack
from support.blocks import random_rows


class Stream:
    """Runs its work in order: at once if it is eager, and otherwise only when something waits for it."""

    def __init__(self, is_eager):
        self.is_eager, self.work, self.num_queued = is_eager, deque(), 0

    def queue(self, work):
        self.work.append(work)
        self.num_queued += 1
        if self.is_eager:
            self.run_until(self.num_queued)

    def run_until(self, count):
        while self.num_queued - len(self.work) < count:
            self.work.popleft()()


class Event:
    def __init__(self):
        self.synchronize = lambda: None

    def record(self, stream):
        self.synchronize = partial(stream.run_until, stream.num_queued)

    def wait(self, stream):
        stream.queue(self.synchronize)


class Streams(TorchFunctionMode):
    """Stands in for `torch.cuda`, and queues each copy that does not block."""

    Event = Event

    def __init__(self, current):
        self.current = current

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        with self:
            yield
        self.current = before

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.copy_ and options.get("non_blocking"):
            return self.current.queue(partial(np.copyto, *(tensor.numpy() for tensor in arguments)))
        return function(*arguments, **options or {})


@pytest.mark.parametrize("eager", ["kernels", "copies", "neither"])
@pytest.mark.parametrize("kind", [Type.MXFP4, Type.Q6_K], ids=lambda kind: kind.name)
def test_triton_kernels_see_each_piece_whole_however_the_streams_run(eager, kind, monkeypatch):
    kernels, copies = Stream(eager == "kernels"), Stream(eager == "copies")
    streams, host = Streams(kernels), NativeBackend()
    monkeypatch.setattr(torch, "get_device_module", lambda _: streams)
    monkeypatch.setattr(uploads, "_copy_stream", lambda _: copies)
    data = random_rows(kind, 12 * 32, 256, np.random.default_rng(0)).reshape(12, 32, -1)

    def loaded(experts):
        return host.load_matrix(TensorInfo("m", (len(experts), 32, 256), kind, 0), data[experts])

    def recycled(size, dtype):
        memory = torch.empty(size, dtype=dtype)
        kernels.queue(memory.zero_)  # An earlier kernel has yet to write to it.
        return memory

    stack, seen = host_stack(loaded(range(12)), 12, torch.empty(0)), []
    launch = SimpleNamespace(device=torch.device("cpu"), empty=recycled)
    uploader, experts = (
        uploads.Uploader(launch, host, 2 * stack.expert_bytes),
        np.array([0, 1, 3, 5, 6, 7, 8, 10, 11]),
    )
    for _ in range(2):
        for slots, panels in uploader.pieces(stack, experts):
            kernels.queue(lambda slots=slots, panels=panels: seen.append((slots, panels.numpy().copy())))
    kernels.run_until(kernels.num_queued)

    assert [list(slots) for slots, _ in seen] == [[0, 1], [2, 3], [4, 5], [6, 7], [8]] * 2
    for slots, panels in seen:
        expected = loaded(experts[slots]).memory
        np.testing.assert_array_equal(panels[: len(expected)], expected)
