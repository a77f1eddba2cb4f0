"""Published models with recurrent layers, by their headers: their sizes, their ranks, and their faults."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.errors import LayerlineError
from layerline.models.features import ExpertRouting, StateRule, StateShape
from layerline.models.gguf_header import TensorInfo
from layerline.models.profile import profile_of
from layerline.models.recurrent import Recurrent
from layerline.models.registry import read_architecture
from layerline.models.tensor_parallel import partition_for_rank
from support.headers import attention, experts, head_sizes, hybrid_header, network, norms


def ssm(heads, key_heads, value_size):
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": key_heads, "time_step_rank": heads}
    return {f"ssm.{key}": value for key, value in (sizes | {"inner_size": heads * value_size}).items()}


def qwen(name, sizes, value_heads, keys, feed_forward):
    _, _, hidden, _, heads, kv_heads, _ = sizes
    values, shared = 128 * value_heads, feed_forward | norms(hidden, "attn", "post_attention")
    full = attention(hidden, 256 * heads, 256 * kv_heads) | norms(256, "attn_q", "attn_k")
    full |= {"attn_q": (512 * heads, hidden)}
    linear = {"ssm_conv1d": (4096 + values, 4), "ssm_out": (hidden, values), "ssm_norm": (128,)}
    linear |= {"ssm_a": (value_heads,), "ssm_dt.bias": (value_heads,)}
    if name == "qwen3next":  # As first converted, with no interval and with the projections together.
        linear |= {"ssm_in": (4096 + 2 * values, hidden), "ssm_ba": (2 * value_heads, hidden)}
    else:
        linear |= {"attn_qkv": (4096 + values, hidden), "attn_gate": (values, hidden)}
        linear |= {"ssm_alpha": (value_heads, hidden), "ssm_beta": (value_heads, hidden)}
        keys |= {"full_attention_interval": 4, "rope.dimension_sections": np.array([11, 11, 10, 0])}
    keys |= head_sizes(256) | ssm(value_heads, 16, 128) | {"rope.dimension_count": 64, "rope.freq_base": 1e7}
    return hybrid_header(name, sizes, keys, lambda i: shared | (full if i % 4 == 3 else linear))


def qwen_with_experts(name, sizes, count, used):
    keys = {"expert_count": count, "expert_used_count": used}
    keys |= {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512}
    layer = experts(2048, 512, count) | network(2048, 512, "_shexp") | {"ffn_gate_inp_shexp": (2048,)}
    return qwen(name, sizes, 32, keys, layer)


def qwen35_27b():
    return qwen("qwen35", (64, 262144, 5120, 17408, 24, 4, 248320), 48, {}, network(5120, 17408))


def qwen35_35b():
    file = qwen_with_experts("qwen35moe", (40, 262144, 2048, 0, 16, 2, 248320), 256, 8)
    del file.metadata["qwen35moe.feed_forward_length"]
    return file


def qwen3_next_80b():
    return qwen_with_experts("qwen3next", (48, 262144, 2048, 5120, 16, 2, 151936), 512, 10)


def kimi_linear_48b():
    """Returns the header as llama-quantize leaves it, without the small tensors' leading axes."""
    kv_heads = np.array([i % 4 == 3 or i == 26 for i in range(27)], int)
    keys = head_sizes(576, 72) | {"attention.key_length_mla": 192, "attention.value_length_mla": 128}
    keys |= {"attention.kv_lora_rank": 512, "rope.dimension_count": 64, "rope.freq_base": 1e4}
    keys |= {"ssm.conv_kernel": 4, "kda.head_dim": 128, "leading_dense_block_count": 1}
    keys |= {"expert_count": 256, "expert_used_count": 8, "expert_feed_forward_length": 1024}
    keys |= {"expert_shared_count": 1, "expert_weights_scale": 2.446, "expert_gating_func": 2}
    keys |= {"expert_group_used_count": 1, "vocab_size": 163840}
    linear = attention(2304, 4096, 4096) | {f"ssm_conv1d_{part}": (4096, 1, 4) for part in "qkv"}
    linear |= {"ssm_f_a": (128, 2304), "ssm_f_b": (4096, 128), "ssm_g_a": (128, 2304), "ssm_g_b": (4096, 128)}
    linear |= {"ssm_beta": (32, 2304), "ssm_a": (32, 1), "ssm_dt.bias": (4096,), "ssm_norm": (128,)}
    full = {"attn_q": (6144, 2304), "attn_kv_a_mqa": (576, 2304), "attn_output": (2304, 4096)}
    full |= {"attn_k_b": (32, 512, 128), "attn_v_b": (32, 128, 512)} | norms(512, "attn_kv_a")
    routed = experts(2304, 1024, 256) | network(2304, 1024, "_shexp") | {"exp_probs_b.bias": (256,)}

    def layer(i):
        mlp = routed if i else network(2304, 9216)
        return norms(2304, "attn", "ffn") | mlp | (full if kv_heads[i] else linear)

    return hybrid_header("kimi-linear", (27, 1 << 20, 2304, 9216, 32, kv_heads, 163840), keys, layer)


NANO_PATTERN = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"


def nemotron3_nano():
    kinds = np.array(list(NANO_PATTERN))
    keys = head_sizes(128) | ssm(64, 8, 64) | {"rope.dimension_count": 84, "rope.freq_base": 1e4}
    keys |= {"rope.scaling.finetuned": False, "attention.layer_norm_epsilon": 1e-5}
    keys |= {"expert_count": 128, "expert_used_count": 6, "expert_group_count": 1}
    keys |= {"expert_feed_forward_length": 1856, "expert_shared_feed_forward_length": 3712}
    keys |= {"expert_shared_count": 1, "expert_weights_norm": True, "expert_weights_scale": 2.5}
    mamba = {"ssm_in": (10304, 2688), "ssm_out": (2688, 4096), "ssm_norm": (8, 512), "ssm_dt.bias": (64,)}
    mamba |= {"ssm_conv1d": (6144, 4), "ssm_conv1d.bias": (6144,), "ssm_a": (64, 1), "ssm_d": (64, 1)}
    routed = experts(2688, 1856, 128) | network(2688, 3712, "_shexp") | {"exp_probs_b.bias": (128,)}
    del routed["ffn_gate_exps"], routed["ffn_gate_shexp"]
    blocks = {"M": mamba, "E": routed, "*": attention(2688, 4096, 256)}
    sizes = (52, 1 << 20, 2688, 1856 * (kinds == "E"), 32, 2 * (kinds == "*"), 131072)
    return hybrid_header("nemotron_h_moe", sizes, keys, lambda i: blocks[kinds[i]] | norms(2688, "attn"))


# The billions of parameters in the publishers' names or cards, the recurrent layers, and their state's shape.
PUBLISHED = {
    qwen35_27b: (27, 48, StateShape(StateRule.DELTA, 48, 16, 128, 128, 4)),
    qwen35_35b: (35, 30, StateShape(StateRule.DELTA, 32, 16, 128, 128, 4)),
    qwen3_next_80b: (80, 36, StateShape(StateRule.DELTA, 32, 16, 128, 128, 4)),
    kimi_linear_48b: (48, 20, StateShape(StateRule.CHANNEL_DELTA, 32, 32, 128, 128, 4)),
    nemotron3_nano: (31.6, 23, StateShape(StateRule.MAMBA2, 64, 8, 128, 64, 4)),
}


def recurrent_blocks(model):
    return [layer.attention for layer in model.blocks if isinstance(layer.attention, Recurrent)]


@pytest.mark.parametrize("make", PUBLISHED)
def test_the_layout_and_the_profile_have_the_published_sizes(make):
    model, (billions, layers, shape) = read_architecture(make()), PUBLISHED[make]
    assert [block.shape for block in recurrent_blocks(model)] == [shape] * layers
    profile = profile_of(model)
    held = profile.embedding_bytes + sum(part.weight_bytes for part in (*profile.layers, profile.head))
    assert held / 2e9 == pytest.approx(billions, rel=0.03)
    assert held == pytest.approx(sum(tensor.size for tensor in model.tensors.values()), rel=0.001)
    assert sum(layer.state_bytes for layer in profile.layers) == layers * shape.slot_bytes
    assert set(model.tensors_for(range(model.layers))) == set(model.tensors.values())


def test_what_the_files_leave_unsaid_is_as_in_the_publishers_configs():
    kimi, nemotron = (read_architecture(make()) for make in (kimi_linear_48b, nemotron3_nano))
    assert kimi.ropes == nemotron.ropes == []
    assert kimi.blocks[-1].experts.routing == ExpertRouting(256, 8, True, True, 2.446, group_best=2)
    assert nemotron.blocks[-1].experts.routing == ExpertRouting(128, 6, True, True, 2.5, group_best=2)


def test_a_list_of_recurrent_layers_overrides_the_interval():
    file = qwen35_35b()
    file.metadata["qwen35moe.attention.recurrent_layers"] = np.arange(40) % 4 < 3
    file.metadata["qwen35moe.full_attention_interval"] = 7
    assert read_architecture(file).caches == read_architecture(qwen35_35b()).caches


def test_each_of_nemotrons_layers_may_use_its_own_number_of_experts():
    file, used = nemotron3_nano(), [(kind == "E") * (2 + i % 5) for i, kind in enumerate(NANO_PATTERN)]
    file.metadata["nemotron_h_moe.expert_used_count"] = np.array(used)
    layers = read_architecture(file).blocks
    assert [layer.experts.routing.used if layer.experts else 0 for layer in layers] == used


def quantized(file):
    for name, tensor in file.tensors.items():
        if len(tensor.shape) > 1 and tensor.columns % 256 == 0 and "norm" not in name:
            file.tensors[name] = replace(tensor, type=Type.Q4_K)
    return read_architecture(file)


@pytest.mark.parametrize(
    ("make", "ranks"),
    [(qwen35_27b, 4), (qwen35_35b, 2), (qwen3_next_80b, 2), (kimi_linear_48b, 4), (nemotron3_nano, 2)],
)
def test_ranks_divide_a_k_type_between_its_blocks_and_keep_each_head_with_its_key_head(make, ranks):
    model = quantized(make())
    whole = recurrent_blocks(model)[0]
    shape = whole.shape

    def key_head(head, shape):
        return head % shape.key_heads if whole.tiled else head * shape.key_heads // shape.heads

    columns, channels = [], []
    for rank in range(ranks):
        own = recurrent_blocks(partition_for_rank(model, rank, ranks))[0]
        assert all(run.start % 256 == len(run) % 256 == 0 for run in own.output.cut.columns)
        columns += [column for run in own.output.cut.columns for column in run]
        channels += [channel for run in own.channel_runs() for channel in run]
        heads = [head for run in own.head_runs(1) for head in run]
        assert [key_head(head, shape) for head in heads] == [
            rank * own.shape.key_heads + key_head(head, own.shape) for head in range(own.shape.heads)
        ]
    assert sorted(columns) == list(range(shape.heads * shape.value_size))
    assert sorted(channels) == list(range(shape.conv_channels))


def test_a_degree_that_does_not_divide_a_recurrent_block_is_refused():
    block = recurrent_blocks(quantized(qwen35_27b()))[0]
    assert block.obstacle(8) is None
    assert "16 key heads" in block.obstacle(3)
    assert "inside a Q4_K block" in block.obstacle(16)
    with pytest.raises(LayerlineError, match=r"16 key heads; these would: 2, 4$"):
        partition_for_rank(quantized(qwen35_27b()), 0, 3)


@pytest.mark.parametrize(
    ("make", "key", "value", "message"),
    [
        (qwen35_27b, "ssm.v_head_reordered", False, "v_head_reordered"),
        (qwen3_next_80b, "ssm.v_head_reordered", True, "v_head_reordered"),
        (qwen35_35b, "norm_top_k_prob", False, "norm_top_k_prob"),
        (qwen35_27b, "attention.head_count_kv", [0, 0, 2, 4] * 16, "head_count_kv must be"),
        (qwen35_27b, "ssm.group_count", 5, "48 heads cannot share 5 key heads"),
        (qwen35_27b, "ssm.inner_size", 6145, "inner_size is 6145"),
        (qwen35_27b, "ssm.state_size", 1 << 20, "head size is 1048576"),
        (qwen35_27b, "ssm.conv_kernel", 1, "spans 1 tokens"),
        (qwen35_27b, "ssm.time_step_rank", 1 << 30, "time_step_rank must be"),
        (qwen35_27b, "full_attention_interval", 0, "full_attention_interval must be"),
        (qwen35_27b, "attention.recurrent_layers", np.array([True]), "recurrent_layers must be"),
        (qwen35_27b, "ssm.dt_b_c_rms", True, "dt_b_c_rms"),
        (qwen35_35b, "expert_weights_scale", 2.0, "expert_weights_scale"),
        (kimi_linear_48b, "kda.head_dim", 72, "head size is 72"),
        (kimi_linear_48b, "kda.gate_lower_bound", 5.0, "gate_lower_bound"),
        (kimi_linear_48b, "attention.head_count_kv", np.array([0, 1]), "head_count_kv must be"),
        (nemotron3_nano, "expert_used_count", 0, "is 0 for layer 1"),
        (nemotron3_nano, "expert_feed_forward_length", 0, "expert_feed_forward_length"),
        (nemotron3_nano, "rope.scaling.type", "yarn", "rope.scaling.type"),
    ],
)
def test_an_odd_setting_is_refused_by_name(make, key, value, message):
    file = make()
    file.metadata[f"{file.metadata['general.architecture']}.{key}"] = value
    with pytest.raises(LayerlineError, match=message):
        read_architecture(file)


@pytest.mark.parametrize(
    ("make", "name", "shape", "message"),
    [
        (qwen35_27b, "blk.0.ssm_a", None, "is missing"),
        (qwen35_27b, "blk.0.ssm_conv1d.weight", (4, 10240), "has shape"),
        (qwen35_27b, "blk.0.ssm_conv1d.bias", (10240,), "is not part"),
        (qwen35_27b, "blk.0.ssm_dt", (48,), "is not part"),
        (qwen35_27b, "blk.3.ssm_a", (48,), "is not part"),
        (qwen3_next_80b, "blk.0.ssm_ba.weight", (32, 2048), "has shape"),
        (kimi_linear_48b, "blk.0.attn_q.bias", (4096,), "is not part"),
        (nemotron3_nano, "blk.0.ssm_in.weight", None, "is missing"),
        (nemotron3_nano, "blk.0.ssm_norm.weight", (4096,), "has shape"),
    ],
)
def test_an_odd_tensor_is_refused_by_name(make, name, shape, message):
    file = make()
    file.tensors.pop(name, None)
    if shape:
        file.tensors[name] = TensorInfo(name, shape, Type.F32, 0)
    with pytest.raises(LayerlineError, match=f"{name}'? {message}"):
        read_architecture(file)


@pytest.mark.parametrize("make", PUBLISHED)
def test_any_tensor_that_is_missing_misshapen_or_of_an_odd_type_is_refused_by_name(make):
    file, rng = make(), np.random.default_rng(0)
    for name in rng.choice(sorted(file.tensors.keys() - {"output.weight"}), 6, replace=False):
        tensor, others = file.tensors[name], {key: t for key, t in file.tensors.items() if key != name}
        changes = [replace(tensor, type=Type.Q1_0), replace(tensor, shape=(1 << 40, *tensor.shape))]
        changes += [] if name.endswith(".bias") else [None]  # Biases are optional.
        odd = changes[rng.integers(len(changes))]
        with pytest.raises(LayerlineError, match=name):
            read_architecture(replace(file, tensors=others | ({name: odd} if odd else {})))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(make=st.sampled_from(list(PUBLISHED)), data=st.data())
def test_any_value_of_any_key_is_refused_or_profiled(make, data):
    file = make()
    odd = st.sampled_from([0, 1, 1 << 30, 1 << 31, 1e-300, np.array([0, 1]), np.array([]), ["a"] * 64])
    values = odd | st.integers(-2, 300) | st.floats() | st.booleans() | st.text(max_size=2)
    file.metadata[data.draw(st.sampled_from(sorted(file.metadata)))] = data.draw(values)
    with contextlib.suppress(LayerlineError):
        layers = profile_of(read_architecture(file)).layers
        assert all(0 <= layer.idle_bytes < layer.weight_bytes for layer in layers)
