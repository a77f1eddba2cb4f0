"""What is particular to loading and splitting the newer families: fused tensors and per-layer embeddings."""

from itertools import pairwise

import numpy as np
import pytest

from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.device_copies import to_host
from layerline_shard.model.forward_pass import pack_tokens
from layerline_shard.weights.fetcher import WeightFetcher
from support import ops
from support.range_server import range_server
from support.runtime import all_logits, architecture_of, hold_whole
from support.tiny import rewrite
from support.tiny_families import CLOSE, CONTEXT, EXACT_KV, errors, tiny_gguf, tiny_model, usual_error


@pytest.mark.parametrize("wire_type", ["f32", "f16", "bf16", "q8_0"])
def test_per_layer_embeddings_give_the_same_bits_on_any_split(wire_type):
    model = tiny_model("gemma4")
    held, rows = model.hold(options=ModelOptions(wire_type=wire_type)), len(model.tokens)
    batch = batch_of([SequenceChunk(length=rows, pages=range(pages_for(rows)))], CONTEXT)

    def logits(starts, tail):
        inputs = pack_tokens(model.tokens)
        for start, stop in pairwise(starts):
            inputs = to_host(held.forward(range(start, stop), inputs, batch).rows).tobytes()
            assert len(inputs) == rows * held.architecture.wire_bytes(wire_type)
        return to_host(held.forward_to_logits(range(starts[-1], 6), inputs, batch, [tail]).rows).copy()

    whole = logits([0], rows)
    assert usual_error(whole, model.expected) < 0.05
    for starts in ([0], [0, 1], [0, 1, 2]):
        for tail in (rows, 3):
            assert np.array_equal(logits(starts, tail), whole[-tail:]), (starts, tail)


def test_smollm3_has_rope_in_the_layers_that_its_file_lists(tmp_path):
    def only_in_the_odd_ones(metadata, _):
        metadata["smollm3.attention.rope_pattern"] = odd

    path = tiny_gguf("smollm3")
    odd = [i % 2 == 1 for i in range(architecture_of(path).layers)]
    layout = architecture_of(rewrite(path, tmp_path / "listed.gguf", only_in_the_odd_ones))
    assert [block.attention.rope is not None for block in layout.blocks] == odd


def fuse(metadata, tensors):
    """Joins what llama.cpp's converter does with --fuse-qkv and --fuse-gate-up-exps."""
    for last, parts, fused, axis in (
        ("attn_v", ("attn_q", "attn_k", "attn_v"), "attn_qkv", 0),
        ("ffn_up_exps", ("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps", 1),
    ):
        for name in [name for name in tensors if f".{last}." in name]:
            values = [tensors.pop(name.replace(last, part)) for part in parts]
            tensors[name.replace(last, fused)] = np.concatenate(values, axis)


@pytest.mark.parametrize("case", ["gemma4", "gemma4-moe", "glm4moe", "minimax-m2"])
def test_a_fused_tensor_is_fetched_in_one_request_and_gives_the_same_answer(tmp_path, case):
    model, backend = tiny_model(case), ops.backend(ops.NATIVE[0])
    path = rewrite(model.path, tmp_path / "fused.gguf", fuse)
    with range_server(tmp_path) as server:
        weights = WeightFetcher(server.location(path.name), backend)
        layout = weights.architecture()
        server.requests.clear()
        held = hold_whole(layout, weights, backend, CONTEXT, EXACT_KV)
    tensors = layout.tensors_for(range(layout.layers))
    assert any("attn_qkv" in tensor.name for tensor in tensors)
    assert (len(server.requests), server.sent) == (len(tensors), sum(tensor.size for tensor in tensors))
    assert errors(all_logits(held, model.tokens, CONTEXT), model.expected).max() < CLOSE
