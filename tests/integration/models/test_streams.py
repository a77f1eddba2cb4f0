"""Streams of several residuals and carried columns, as they pass from stage to stage."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from layerline.models.connection_builder import GatedConnections, HyperConnections
from layerline.models.layout import Layer
from layerline.models.registry import ARCHITECTURES
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, StateSlots
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.device_copies import to_host
from layerline_shard.model.forward_pass import pack_tokens
from support.tiny import rewrite
from support.tiny_families import CLOSE, CONTEXT, Tiny, errors, tiny_gguf, tiny_model, usual_error

HIDDEN, STREAMS, RANK, LAYERS = 128, 3, 32, 3
WIRE_TYPES = ["f32", "f16", "bf16", "q8_0"]


def connected_mistral(model):
    """Lays out Mistral's layers, with whichever connections the file's keys are for."""
    if model.has("hyper_connection.low_rank"):
        connections = GatedConnections(model)
    else:
        connections = HyperConnections(model, lagging=True)
    rope, window = model.rope(halves=False), model.window()

    def layer(i):
        return Layer(model.attention(i, rope, window=window), model.input_norm(i, "ffn_norm"), model.mlp(i))

    return model.build(lambda i: connections.around(i, layer(i)), head_connection=connections.head())


@cache
def connected_file(kind):
    rng, width, mixes = np.random.default_rng(0), STREAMS * HIDDEN, (2 + STREAMS) * STREAMS

    def edit(metadata, tensors):
        if kind == "lagging":
            keys, shapes = {"sinkhorn_iterations": 5, "epsilon": 1e-6}, {}
            own = {"fn": (mixes, width), "base": (mixes,), "scale": (3,)}
        else:
            keys, own = {"low_rank": RANK}, {"norm": (width,), "down": (RANK, width), "up": (width, RANK)}
            shapes = {f"output_hc_{role}": shape for role, shape in own.items()}
            own["inject"] = (STREAMS, width)
            for name in [name for name in tensors if name.endswith("_norm.weight")]:
                del tensors[name]
        metadata |= {f"llama.hyper_connection.{k}": v for k, v in (keys | {"count": STREAMS}).items()}
        for block in (f"blk.{i}.hc_{role}" for i in range(LAYERS) for role in ("attn", "ffn")):
            shapes |= {f"{block}_{role}": shape for role, shape in own.items()}
        for name, shape in shapes.items():
            values = rng.normal(name.endswith("norm"), shape[-1] ** -0.5, shape)
            tensors[f"{name}.weight"] = values.astype(np.float32)

    return rewrite(tiny_gguf("mistral"), tiny_gguf("mistral").with_name(f"{kind}.gguf"), edit)


@pytest.fixture
def model(request, monkeypatch):
    if request.param == "kimi-k3":
        return tiny_model("kimi-k3")
    monkeypatch.setitem(ARCHITECTURES, "llama", connected_mistral)
    model = Tiny(connected_file(request.param), list(range(3, 43)), None)
    model.expected = model.logits("reference")
    return model


def logits_and_sizes(held, tokens, starts, tail):
    """Runs stages that start at these layers. It also returns the bytes for each token at each cut."""
    chunk = SequenceChunk(length=len(tokens), pages=range(pages_for(len(tokens))), state=StateSlots())
    batch, inputs, sizes = batch_of([chunk], CONTEXT, tokens), pack_tokens(tokens), []
    for start, stop in pairwise(starts):
        inputs = to_host(held.forward(range(start, stop), inputs, batch).rows).tobytes()
        sizes.append(len(inputs) / len(tokens))
    last = range(starts[-1], held.architecture.layers)
    return to_host(held.forward_to_logits(last, inputs, batch, [tail]).rows).copy(), sizes


@pytest.mark.parametrize("wire_type", WIRE_TYPES)
@pytest.mark.parametrize("model", ["kimi-k3", "lagging", "gated"], indirect=True)
def test_any_split_gives_the_same_bits(model, wire_type):
    held = model.hold(options=ModelOptions(wire_type=wire_type, key_type="f32", value_type="f32"))
    layout, tokens = held.architecture, model.tokens
    whole, _ = logits_and_sizes(held, tokens, [0], len(tokens))
    assert usual_error(whole, model.expected) < (CLOSE if wire_type == "f32" else 0.05)
    for starts in ([0], [0, 1], range(layout.layers)):
        for tail in (len(tokens), 3):
            logits, sizes = logits_and_sizes(held, tokens, starts, tail)
            assert np.array_equal(logits, whole[-tail:]), (starts, tail)
    assert max(sizes) == layout.wire_bytes(wire_type)


@pytest.mark.parametrize(
    "model,streams,carried",
    [("kimi-k3", [2, 2, 3, 3], 0), ("lagging", [STREAMS] * 2, STREAMS)],
    indirect=["model"],
)
def test_only_streams_in_use_are_sent_and_carried_columns_stay_float32(model, streams, carried):
    held = model.hold(options=ModelOptions(wire_type="bf16"))
    _, sizes = logits_and_sizes(held, model.tokens, range(held.architecture.layers), 1)
    assert sizes == [2 * HIDDEN * count + 4 * carried for count in streams]


@pytest.mark.long
@pytest.mark.parametrize("model", ["kimi-k3", "lagging", "gated"], indirect=True)
def test_triton_agrees_across_a_cut(model):
    logits, _ = logits_and_sizes(model.hold("triton"), model.tokens[:3], [0, 1], 2)
    assert errors(logits, model.expected[1:3]).max() < 0.01
