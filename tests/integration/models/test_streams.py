"""Streams of several residuals and carried columns, as they pass from stage to stage."""

from functools import cache
from itertools import pairwise

import gguf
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
from support.mtp_heads import MtpStage, part
from support.ops import sigmoid
from support.tiny import rewrite
from support.tiny_families import BACKENDS, CLOSE, CONTEXT, Tiny, errors, tiny_gguf, tiny_model, usual_error

HIDDEN, STREAMS, RANK, LAYERS = 128, 4, 32, 3
WIRE_TYPES = ["f32", "f16", "bf16", "q8_0"]


def connected_mistral(model):
    """Lays out Mistral's layers, with whichever connections the file's keys are for.

    An MTP layer has gated connections, as in qwen4exp, or else none, as in glm5-next.
    """
    model.reserve_mtp_layers()
    gated = model.has("hyper_connection.low_rank")
    connections = GatedConnections(model) if gated else HyperConnections(model, lagging=True)
    rope = model.rope(halves=False)

    def layer(i):
        plain = Layer(model.attention(i, rope), model.input_norm(i, "ffn_norm"), model.mlp(i))
        return connections.around(i, plain) if gated or i < model.layers else plain

    return model.build(layer, head_connection=connections.head())


@cache
def connected_file(kind):
    rng, width, mixes = np.random.default_rng(0), STREAMS * HIDDEN, (2 + STREAMS) * STREAMS

    def edit(metadata, tensors):
        del metadata["llama.attention.sliding_window"]
        metadata |= {"llama.block_count": LAYERS + 1, "llama.nextn_predict_layers": 1}
        # The MTP layer's blocks add nothing, so that its logits show what it was given.
        for name in [name for name in tensors if name.startswith("blk.0.")]:
            tensors[name.replace("0", str(LAYERS))] = 0 * tensors[name]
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
        for block in (f"blk.{i}.hc_{role}" for i in range(LAYERS + 1) for role in ("attn", "ffn")):
            shapes |= {f"{block}_{role}": shape for role, shape in own.items()}
        state = (STREAMS, HIDDEN) if kind == "gated" else (HIDDEN,)
        own = {"enorm": (HIDDEN,), "hnorm": state, "eh_proj": (HIDDEN, 2 * HIDDEN)}
        shapes |= {f"blk.{LAYERS}.nextn.{role}": shape for role, shape in own.items()}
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


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", ["lagging", "gated"], indirect=True)
def test_the_mtp_head_takes_every_stream_or_else_their_sum(model, backend):
    stage, tokens = MtpStage(model.path, backend), model.tokens
    (sample,), (logits,) = stage.run(part(tokens, 0, len(tokens), count=2))
    weights = {t.name.removesuffix(".weight"): t.data for t in gguf.GGUFReader(model.path).tensors}
    own = {name.rpartition(".")[2]: values for name, values in weights.items() if ".nextn." in name}
    held, gated = model.hold(backend), "output_hc_up" in weights

    def norm(x, weight):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + held.architecture.norm_epsilon) * weight

    def gated_mean(streams):
        normed = norm(streams, weights["output_hc_norm"].reshape(STREAMS, -1))
        short = weights["output_hc_down"] @ normed.ravel() / STREAMS
        return (
            normed * sigmoid(weights["output_hc_up"] @ (short * sigmoid(short))).reshape(STREAMS, -1)
        ).mean(0)

    rows = held.embed(np.array(tokens))
    held.run(range(LAYERS), rows, batch_of([part(tokens, 0, len(tokens))[0]], CONTEXT))
    streams, carried = np.split(rows[-1].double().numpy(), [STREAMS * HIDDEN])
    state = streams.reshape(STREAMS, -1)
    if not gated:
        state = norm(carried[None] @ state, weights["output_norm"])
    for token, actual in zip([sample.token, sample.draft[0]], logits, strict=True):
        embedded = np.broadcast_to(norm(weights["token_embd"][token], own["enorm"]), state.shape)
        state = np.hstack([embedded, norm(state, own["hnorm"])]) @ own["eh_proj"].T
        state = state if gated else norm(state, weights["output_norm"])
        expected = weights["output"] @ (gated_mean(state) if gated else state[0])
        assert errors(actual[None], expected[None]).max() < CLOSE


@pytest.mark.long
@pytest.mark.parametrize("model", ["kimi-k3", "lagging", "gated"], indirect=True)
def test_triton_agrees_across_a_cut(model):
    logits, _ = logits_and_sizes(model.hold("triton"), model.tokens[:3], [0, 1], 2)
    assert errors(logits, model.expected[1:3]).max() < 0.01
