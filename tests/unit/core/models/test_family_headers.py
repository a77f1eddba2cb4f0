"""The newer published models without recurrent layers, by their headers: their sizes and their faults."""

import contextlib
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.errors import LayerlineError
from layerline.models.attention import QueryScale
from layerline.models.features import ExpertRouting
from layerline.models.gguf_header import Header, TensorInfo
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.protocol.model_location import ModelOptions
from support.headers import attention, experts, head_sizes, header, network, norms, routed
from support.published_shapes import kimi_k2


def add(file, **shapes):
    file.tensors.update({name: TensorInfo(name, shape, Type.F16, 0) for name, shape in shapes.items()})
    return file


def gemma4(sizes, period, keys, extra):
    layers, _, hidden, widths, heads, kv_heads, _ = sizes
    sliding = [(i + 1) % period > 0 for i in range(layers)]
    keys = keys | head_sizes(512) | {"attention.key_length_swa": 256, "attention.value_length_swa": 256}
    keys |= {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "final_logit_softcapping": 30.0}
    keys |= {"rope.dimension_count": 512, "rope.dimension_count_swa": 256}
    keys |= {"attention.sliding_window_pattern": sliding}

    def layer(i):
        size = 256 if sliding[i] else 512
        width, count = (value[i] if isinstance(value, list) else value for value in (widths, kv_heads))
        shapes = attention(hidden, heads * size, count * size) | network(hidden, width)
        shapes |= norms(hidden, "ffn", "post_attention", "post_ffw") | norms(size, "attn_q", "attn_k")
        if isinstance(kv_heads, list) and not sliding[i]:
            del shapes["attn_v"]
        return shapes | extra | {"layer_output_scale": (1,)}

    return add(header("gemma4", sizes, keys, layer, ()), **{"rope_freqs.weight": (256,)})


def gemma4_e2b():
    keys = {"attention.sliding_window": 512, "attention.shared_kv_layers": 20}
    keys |= {"embedding_length_per_layer_input": 256}
    extra = {"inp_gate": (256, 1536), "proj": (1536, 256), "post_norm": (1536,)}
    file = gemma4((35, 131072, 1536, [6144] * 15 + [12288] * 20, 8, 1, 262144), 5, keys, extra)
    shapes = {"token_embd": (262144, 8960), "model_proj": (8960, 1536), "proj_norm": (256,)}
    return add(file, **{f"per_layer_{role}.weight": shape for role, shape in shapes.items()})


def gemma4_26b():
    keys = {"attention.sliding_window": 1024, "attention.shared_kv_layers": 0}
    keys |= {"embedding_length_per_layer_input": 0, "expert_feed_forward_length": 704}
    keys |= {"expert_count": 128, "expert_used_count": 8}
    extra = {"ffn_gate_up_exps": (128, 1408, 2816), "ffn_down_exps": (128, 2816, 704)}
    extra |= {"ffn_gate_inp": (128, 2816)}
    extra |= dict.fromkeys(["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"], (2816,))
    file = gemma4((30, 262144, 2816, 2112, 16, [8, 8, 8, 8, 8, 2] * 5, 262144), 6, keys, extra)
    scales = {"ffn_gate_inp": (2816,), "ffn_down_exps": (128,)}
    return add(file, **{f"blk.{i}.{role}.scale": shape for i in range(30) for role, shape in scales.items()})


def glm45_air():
    keys = (
        head_sizes(128) | routed(128, 8, 1408, 1.0) | {"rope.dimension_count": 64, "nextn_predict_layers": 1}
    )
    shared = attention(4096, 12288, 1024) | norms(4096, "post_attention")
    shared |= {"attn_q.bias": (12288,), "attn_k.bias": (1024,), "attn_v.bias": (1024,)}
    sparse = experts(4096, 1408, 128) | network(4096, 1408, "_shexp") | {"exp_probs_b.bias": (128,)}
    predictor = dict.fromkeys(["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"], (4096,))
    predictor |= dict.fromkeys(["nextn.embed_tokens", "nextn.shared_head_head"], (151552, 4096))
    predictor |= {"nextn.eh_proj": (4096, 8192)}

    def layer(i):
        return shared | (sparse if i else network(4096, 10944)) | (predictor if i == 46 else {})

    return header("glm4moe", (47, 131072, 4096, 10944, 96, 8, 151552), keys, layer)


def minimax_m2():
    keys = head_sizes(128) | {"expert_count": 256, "expert_used_count": 8, "expert_gating_func": 2}
    keys |= {"expert_feed_forward_length": 1536, "rope.dimension_count": 64, "rope.freq_base": 5e6}
    layer = attention(3072, 6144, 1024) | experts(3072, 1536, 256) | {"exp_probs_b.bias": (256,)}
    layer |= norms(3072, "ffn") | norms(6144, "attn_q") | norms(1024, "attn_k")
    return header("minimax-m2", (62, 196608, 3072, 1536, 48, 8, 200064), keys, lambda _: layer)


def muse_glimmer():
    keys = head_sizes(128) | {"final_logit_softcapping": 20.0, "logit_scale": 0.196}
    keys |= {"attention.sliding_window": 2048, "attention.sliding_window_pattern": [1, 1, 1, 0] * 13}
    layer = attention(6656, 4096, 256) | network(6656, 19968) | {"attn_gate": (4096, 6656)}
    layer |= norms(6656, "ffn", "post_attention", "post_ffw") | norms(128, "attn_q", "attn_k")
    return header("muse-glimmer", (52, 131072, 6656, 19968, 32, 2, 202048), keys, lambda _: layer)


def ministral_8b():
    keys = head_sizes(128) | {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}
    keys |= {"rope.scaling.original_context_length": 16384, "rope.scaling.yarn_log_multiplier": 1.0}
    keys |= {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0}
    keys |= {"attention.temperature_scale": 0.1, "rope.dimension_count": 128}
    layer = attention(4096, 4096, 1024) | network(4096, 14336) | norms(4096, "ffn")
    return header("mistral3", (34, 262144, 4096, 14336, 32, 8, 131072), keys, lambda _: layer)


def smollm3():
    layer = attention(2048, 2048, 512) | network(2048, 11008) | norms(2048, "ffn")
    keys = {"rope.dimension_count": 128, "rope.freq_base": 5e6}
    return header("smollm3", (36, 65536, 2048, 11008, 16, 4, 128256), keys, lambda _: layer, ())


# The parameters of each model's text, in billions.
PUBLISHED = {
    gemma4_e2b: 4.65,
    gemma4_26b: 25.2,
    glm45_air: 106,
    kimi_k2: 1026,
    minimax_m2: 229,
    muse_glimmer: 27.9,
    ministral_8b: 8.49,
    smollm3: 3.08,
}


@pytest.mark.parametrize("make", PUBLISHED)
def test_the_profile_counts_each_tensor_that_a_shard_loads_once(make):
    model = read_architecture(make())
    profile = profile_of(model)
    held = sum(part.weight_bytes for part in [*profile.layers, profile.head])
    held += 0 if profile.tied else profile.embedding_bytes
    assert held == pytest.approx(sum(t.size for t in model.tensors_for(range(model.layers))), rel=1e-3)
    assert held / 2e9 == pytest.approx(PUBLISHED[make], rel=0.01)


def test_only_the_first_stage_reads_the_per_layer_table_and_a_token_reads_one_row_of_it():
    model = read_architecture(gemma4_e2b())
    table, profile = model.tensors["per_layer_token_embd.weight"], profile_of(model)
    assert table in model.tensors_for(range(1)) and table not in model.tensors_for(range(1, 35))
    assert profile.layers[0].idle_bytes == table.size and profile.wire_bytes == 4 * (1536 + 8960)
    assert [layer.kv_source for layer in model.blocks] == [None] * 15 + [13, 13, 13, 13, 14] * 4
    assert not any(".attn_k" in t.name or ".attn_v" in t.name for t in model.tensors_for(range(15, 35)))


def test_what_the_files_leave_unsaid_is_as_in_the_publishers_configs():
    assert read_architecture(minimax_m2()).blocks[0].experts.routing == ExpertRouting(
        256, 8, True, group_best=2
    )
    assert [layer.rope is None for layer in read_architecture(smollm3()).blocks] == [0, 0, 0, 1] * 9
    block = read_architecture(ministral_8b()).blocks[0].attention
    assert (block.query_scale, block.rope.magnitude) == (QueryScale(16384, 0.1), 1)


def test_a_predictor_is_laid_out_apart_from_the_model():
    model = read_architecture(glm45_air())
    assert model.layers == 46 and model.mtp.layer.experts.routing == model.blocks[-1].experts.routing
    assert model.mtp.output.name == "blk.46.nextn.shared_head_head.weight"
    assert set(model.tensors.values()) - set(model.tensors_for(range(46))) == set(model.mtp.stored.values())
    file = glm45_air()
    del file.tensors["blk.46.nextn.embed_tokens.weight"]
    assert read_architecture(file).mtp.embedding == model.embedding


@pytest.mark.parametrize("change", [None, {"shape": (8, 8)}, {"type": Type.I32}])
def test_a_file_whose_predictor_is_missing_or_odd_is_served_without_it(change):
    file, name = glm45_air(), "blk.46.nextn.eh_proj.weight"
    tensor = file.tensors.pop(name)
    if change:
        file.tensors[name] = replace(tensor, **change)
    assert read_architecture(file).mtp is None
    del file.tensors["blk.45.attn_q.weight"]
    with pytest.raises(LayerlineError, match=r"blk\.45\.attn_q\.weight is missing"):
        read_architecture(file)


def test_a_file_with_only_a_predictor_is_named_as_one():
    file = glm45_air()
    for name in [name for name in file.tensors if name.startswith("blk.") and not name.startswith("blk.46.")]:
        del file.tensors[name]
    with pytest.raises(LayerlineError, match="only a head for multi-token prediction"):
        read_architecture(file)


def test_encoders_in_a_file_are_passed_over_and_a_projector_alone_is_named():
    file = add(
        gemma4_26b(), **dict.fromkeys(["v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.0.weight"], (8, 8))
    )
    file.metadata.update({"gemma4.vision.block_count": 27, "gemma4.audio.block_count": 12})
    assert profile_of(read_architecture(file)) == profile_of(read_architecture(gemma4_26b()))
    with pytest.raises(LayerlineError, match="only a projector"):
        read_architecture(Header({"general.architecture": "clip"}, {}))


@pytest.mark.parametrize(
    ("make", "key", "value"),
    [
        (gemma4_e2b, "gemma4.attention.shared_kv_layers", 32),
        (gemma4_e2b, "gemma4.feed_forward_length", [6144] * 34),
        (gemma4_26b, "gemma4.rope.dimension_count_swa", 255),
        (gemma4_26b, "gemma4.attention.causal", False),
        (glm45_air, "glm4moe.nextn_predict_layers", 47),
        (muse_glimmer, "muse-glimmer.logit_scale", -1.0),
        (ministral_8b, "mistral3.expert_count", 8),
        (smollm3, "smollm3.attention.sliding_window", 4096),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(make, key, value):
    file = make()
    file.metadata[key] = value
    with pytest.raises(LayerlineError, match=key):
        read_architecture(file)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(make=st.sampled_from(list(PUBLISHED)), data=st.data())
def test_any_value_of_any_key_is_refused_or_profiled(make, data):
    file = make()
    odd = st.sampled_from([0, 1, 1 << 31, 1e-300, [0] * 30, [1] * 35, [], ["a"]])
    values = odd | st.integers(-2, 300) | st.floats() | st.booleans() | st.text(max_size=2)
    file.metadata[data.draw(st.sampled_from(sorted(file.metadata)))] = data.draw(values)
    with contextlib.suppress(LayerlineError):
        profile = profile_of(
            read_architecture(file), ModelOptions(tensor_parallel=data.draw(st.integers(1, 2)))
        )
        assert all(0 < layer.read_bytes <= layer.weight_bytes for layer in profile.layers)
