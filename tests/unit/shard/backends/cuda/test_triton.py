"""Tests what only the Triton backend has. test_kernels*.py checks its ops with the other backends'."""

import numpy as np
import pytest
import torch

from layerline.models.profile import profile_of
from layerline.planner.memory_model import DRIVER_BYTES, MemoryModel
from layerline.protocol.plan import Sizing, pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.cuda.device_batch import to_device_batch
from layerline_shard.model.forward_pass import pack_tokens
from support import synthetic_model
from support.dry_gpu import DryGpu
from support.ops import assert_close, backend
from support.runtime import load_whole
from support.tiny import write_tiny_model


def test_a_padded_graph_replayed_on_other_pages_agrees_with_the_reference(tmp_path):
    path = write_tiny_model(tmp_path / "m.gguf", layers=1)
    ours, reference = (load_whole(path, backend(name)) for name in ("triton", "cpu"))
    # Both decoding steps are padded to four rows.
    steps = [[(0, 16, [3]), (0, 2, [1]), (0, 1, [5])], [(16, 1, [3, 0]), (2, 1, [1]), (1, 1, [5])]]
    steps.append([(3, 3, [1]), (17, 1, [3, 0])])
    for number, step in enumerate(steps):
        batch = batch_of(
            [SequenceChunk(position=at, length=length, pages=pages) for at, length, pages in step]
        )
        inputs, tails = (
            pack_tokens(range(number, number + batch.rows)),
            [n if number else 1 for _, n, _ in step],
        )
        actual, expected = (
            model.forward_to_logits(range(1), inputs, batch, tails).rows for model in (ours, reference)
        )
        assert_close(torch.as_tensor(actual), expected, 0.04)  # Activations have 8 bits, as on a CPU.


def steps_of_an_8b(sizing):
    """Loads two layers of an 8B model on a fake GPU, and runs steps of every size.

    It returns the GPU, the kernel variants that the load compiled, and the architecture.
    """
    gpu, architecture = DryGpu(), synthetic_model.llama((2, *synthetic_model.LLAMA_3_8B[1:]))
    model = synthetic_model.hold(architecture, gpu, sizing.pages)
    compiled = set(gpu.variants)
    for rows in (1, 2, 5, 16, 17, 64, 65, 200, sizing.step_tokens):
        batch = batch_of([SequenceChunk(position=0, length=rows, pages=range(pages_for(rows)))])
        x = model.embed(np.zeros(rows, np.int64))
        model.run(range(2), x, to_device_batch(batch, gpu.device))
        model.logits(x[:64])
    return gpu, compiled, architecture


def test_no_step_needs_a_kernel_that_the_load_did_not_compile():
    gpu, compiled, _ = steps_of_an_8b(Sizing(context=2048, pages=128, step_tokens=512))
    assert set(gpu.variants) == compiled


@pytest.mark.parametrize("step_tokens", [256, 2048])
def test_the_planned_workspace_holds_a_step_and_the_graphs(step_tokens):
    sizing = Sizing(context=2048, pages=128, step_tokens=step_tokens)
    gpu, _, architecture = steps_of_an_8b(sizing)
    planned = MemoryModel(profile_of(architecture), sizing).workspace(2, "triton", 1)
    assert 32 << 20 < 2 * gpu.peak_scratch < planned - DRIVER_BYTES
