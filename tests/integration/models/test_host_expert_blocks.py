"""Runs each kind of expert block with Triton as the card, and its routed experts in host memory."""

import contextlib

import numpy as np
import pytest
import torch

from layerline.protocol.model_location import ModelOptions
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.model.expert_placement import ExpertPlacement
from layerline_shard.model.feed_forward import FeedForwardBlocks
from layerline_shard.model.layer_loader import LayerLoader
from support.host_experts import VARIANTS, layers_with_experts
from support.ops import on
from support.tiny_families import errors, loaded, tiny_gguf


def first_expert_block(name, backend, on_host):
    """Returns a function from rows and their tokens to the block's output."""
    weights, ops = loaded(tiny_gguf(name), backend)
    model = weights.architecture()
    index = layers_with_experts(model)[0]
    placement = ExpertPlacement(model, ops, ModelOptions(), contextlib.nullcontext(), lambda: None)
    placement.plan([index] if on_host else [], 1)
    blocks = FeedForwardBlocks(model.blocks[index], LayerLoader(model, weights, ops, None, placement))
    assert placement.on_host == [index] * on_host

    def run(rows, tokens):
        batch = batch_of([SequenceChunk(length=len(tokens), pages=[0])], tokens=tokens)
        x = on(ops, rows[:, : model.hidden])
        blocks.run(x, out := torch.zeros_like(x), ops.upload(batch) if backend == "triton" else batch)
        return out.cpu().numpy()

    return run


@pytest.mark.long
@pytest.mark.parametrize("name", VARIANTS)
def test_triton_agrees_with_the_reference_and_gives_a_row_the_same_bits_alone(name):
    rows, tokens = np.random.default_rng(0).standard_normal((5, 1024)), [3, 50, 7, 7, 99]
    run = first_expert_block(name, "triton", on_host=True)
    together, expected = run(rows, tokens), first_expert_block(name, "reference", on_host=False)(rows, tokens)
    assert np.median(errors(together, expected)) < 0.005
    assert np.array_equal(np.concatenate([run(rows[:1], tokens[:1]), run(rows[1:], tokens[1:])]), together)
