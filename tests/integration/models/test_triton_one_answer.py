"""Tests that whole quantised models have one answer on a GPU, or under Triton's interpreter without one."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from layerline.convert.conversion import convert
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, StateSlots
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.model.forward_pass import pack_tokens
from support.checkpoints import save_case
from support.family_runs import some_tokens
from support.ops import on
from support.runtime import hold_whole
from support.tiny_families import ROUNDED, loaded, usual_error

# The rows that pad a graph's step hold anything.
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")

SEQUENCES, CONTEXT = 3, 272
END = 258  # Attention's second split starts at position 256.


class Model(NamedTuple):
    case: str
    quantization: str
    changes: dict
    # The interpreter is slow, so the sequences go on from here, with random keys and values behind them.
    start: int = END - 18


_SMALL = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "hidden_size": 64,
    "intermediate_size": 32,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
QUICK = {
    "dense": Model("qwen3", "Q4_0", _SMALL),
    "experts": Model("mixtral", "Q8_0", _SMALL | {"num_local_experts": 3}),
    "hybrid": Model("qwen3next", "Q8_0", _SMALL | _HYBRID),
}
LONG = {
    "dense from the start": QUICK["dense"]._replace(start=0),
    "windows and sinks": Model("gpt-oss", "Q8_0", _SMALL),
    "latent": Model("deepseek-v3", "Q8_0", {"num_hidden_layers": 2, "hidden_size": 64}),
    "sparse": Model("glm-dsa", "Q8_0", {}, END - 10),
}


class Runner:
    """Runs sequence 0 of a model in given steps. Its neighbours have their own tokens, pages and states."""

    def __init__(self, path, backend, start):
        weights, ops = loaded(path, backend)
        self.model = hold_whole(weights.architecture(), weights, ops, SEQUENCES * CONTEXT, None, SEQUENCES)
        self.layers, self.done = range(self.model.architecture.layers), [start] * SEQUENCES
        if start:
            self._invent_past(batch_of([_chunk(sequence, 0, start) for sequence in range(SEQUENCES)]), ops)

    def _invent_past(self, batch, ops):
        rng = np.random.default_rng(0)
        self.model.kv.mark_written(self.layers, batch)
        for cache in (cache for layer in self.layers for cache in self.model.kv[layer]):
            cache.tensor.zero_()
            if isinstance(cache, LayerCache):
                kv = cache.shape
                shapes = ((batch.rows, kv.heads, size) for size in (kv.key_size, kv.value_size))
                cache.store(batch, *(on(ops, rng.standard_normal(shape)) for shape in shapes))

    def logits(self, steps, *, split=False, graph_rows=0):
        """Returns its logits at each position. A step maps sequences to the lengths of their chunks."""
        found = []
        for step in steps:
            chunks, tokens = [], []
            for sequence, length in step.items():
                chunks.append(_chunk(sequence, self.done[sequence], length))
                if sequence == 0:
                    own = slice(len(tokens), len(tokens) + length)
                tokens += some_tokens(sequence, CONTEXT)[self.done[sequence] :][:length]
                self.done[sequence] += length
            batch, inputs = batch_of(chunks, CONTEXT, tokens, graph_rows), pack_tokens(tokens)
            if split:
                inputs = _on_host(self.model.forward(self.layers[:1], inputs, batch).rows).tobytes()
            output = self.model.forward_to_logits(self.layers[split:], inputs, batch, list(step.values()))
            found.append(_on_host(output.rows)[own].copy())
        return np.concatenate(found)


def _chunk(sequence, position, length):
    pages = range(sequence, SEQUENCES * pages_for(position + length), SEQUENCES)
    state = StateSlots(source=sequence, target=sequence, position=position)
    return SequenceChunk(position=position, length=length, pages=pages, state=state)


def _on_host(rows):
    return torch.as_tensor(rows).cpu().numpy()


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.long) for name in LONG)])
def test_the_logits_have_the_same_bits_alone_batched_chunked_and_split(tmp_path, name):
    case, quantization, changes, start = (QUICK | LONG)[name]
    path, tokens = tmp_path / "model.gguf", END - start
    convert(save_case(tmp_path, case, **changes), path, quantization, name="tiny")
    alone, expected = (Runner(path, ops, start).logits([{0: tokens}]) for ops in ("triton", "reference"))
    assert usual_error(alone, expected) < ROUNDED

    # The first step is padded, unless it is too long for a graph. The last replays the one before it.
    steps = [{1: 2, 0: tokens - 2, 2: 1}, {0: 1}, {0: 1}]
    if name in LONG or torch.cuda.is_available():
        steps[:1] = {1: 3, 0: tokens - 7}, {0: 2, 1: 1}, {2: 1, 0: 3}
    np.testing.assert_array_equal(
        Runner(path, "triton", start).logits(steps, split=True, graph_rows=32), alone
    )
