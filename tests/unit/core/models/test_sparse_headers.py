"""Published models with sparse attention, by their headers: their caches, their plans and their faults."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheGroup
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.models.tensor_parallel import partition_for_rank
from layerline.planner.candidate import Limits
from layerline.planner.layout import plan_layout
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.wire_types import wire_row_bytes
from support.headers import attention, experts, head_sizes, header, hybrid_header, network, norms
from support.planning import shard


def feed_forward(i, hidden, width, count):
    routed = experts(hidden, width, count) | network(hidden, width, "_shexp") | {"exp_probs_b.bias": (count,)}
    return norms(hidden, "attn", "ffn") | (network(hidden, 12288) if i < 3 else routed)


def common_keys(width, count, used, heads, top_k):
    keys = {"expert_feed_forward_length": width, "expert_count": count, "expert_used_count": used}
    keys |= {"expert_shared_count": 1, "leading_dense_block_count": 3, "expert_gating_func": 2}
    indexer = {"head_count": heads, "key_length": 128, "top_k": top_k}
    return keys | {f"attention.indexer.{key}": value for key, value in indexer.items()}


def latent(hidden, rank, rotated):
    """Returns the keys, and the tensors of attention and of its indexer."""
    keys = head_sizes(512 + rotated, 512) | {"rope.dimension_count": rotated, "nextn_predict_layers": 1}
    keys |= {"attention.key_length_mla": 256, "attention.value_length_mla": 256}
    keys |= {"attention.q_lora_rank": rank, "attention.kv_lora_rank": 512}
    own = {"attn_q_a": (rank, hidden), "attn_q_b": (16384, rank), "attn_kv_a_mqa": (512 + rotated, hidden)}
    own |= {"attn_k_b": (64, 512, 256 - rotated), "attn_v_b": (64, 256, 512), "attn_output": (hidden, 16384)}
    indexer = {"attn_q_b": (4096, rank), "attn_k": (128, hidden), "proj": (32, hidden)}
    indexer |= {"k_norm": (128,), "k_norm.bias": (128,)}
    own |= norms(rank, "attn_q_a") | norms(512, "attn_kv_a")
    return keys, own, {f"indexer.{role}": shape for role, shape in indexer.items()}


def predictor(hidden):
    return {"nextn.eh_proj": (hidden, 2 * hidden), "nextn.enorm": (hidden,), "nextn.hnorm": (hidden,)}


def glm_5(context=202752, indexed=lambda _: True):
    keys, own, indexer = latent(6144, 2048, 64)

    def layer(i):
        ending = predictor(6144) if i == 78 else {}
        return feed_forward(i, 6144, 2048, 256) | own | (indexer if indexed(i) else {}) | ending

    keys |= common_keys(2048, 256, 8, 32, 2048)
    return header("glm-dsa", (79, context, 6144, 12288, 64, 1, 154880), keys, layer)


def glm_5_2():
    return glm_5(1 << 20, lambda i: i in (0, 1, *range(2, 79, 4)))


def glm_5_3_flash():
    keys, own, indexer = latent(4096, 1536, 0)
    indexer |= {"indexer_compressor_gate": (128, 4096), "indexer_compressor_ape": (4, 128)}
    delta = attention(4096, 8192, 8192) | {f"ssm_conv1d_{part}": (1, 8192, 1, 4) for part in "qkv"}
    delta |= {f"ssm_{p}_a": (128, 4096) for p in "fg"} | {f"ssm_{p}_b": (8192, 128) for p in "fg"}
    delta |= {"ssm_beta": (64, 4096), "ssm_a": (64,), "ssm_dt.bias": (8192,), "ssm_norm": (128,)}
    parts = {"fn": (24, 16384), "base": (24,), "scale": (3,)}
    connections = {f"hc_{block}_{part}": shape for block in ("attn", "ffn") for part, shape in parts.items()}
    kv_heads = np.array([int(i % 4 == 3 or i == 45) for i in range(46)])

    def layer(i):
        mixer = own | indexer if kv_heads[i] else delta
        return feed_forward(i, 4096, 2048, 288) | mixer | (predictor(4096) if i == 45 else connections)

    keys |= common_keys(2048, 288, 8, 32, 2048) | {"attention.indexer.kpool": 4}
    keys |= {"ssm.conv_kernel": 4, "kda.head_dim": 128, "kda.gate_lower_bound": -5.0}
    keys |= {"hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 20}
    keys |= {"hyper_connection.epsilon": 1e-6, "swiglu_clamp_exp": np.full(46, 10.0)}
    return hybrid_header("glm5-next", (46, 1 << 20, 4096, 12288, 64, kv_heads, 154880), keys, layer)


def minimax_m3():
    own = attention(6144, 8192, 512) | norms(128, "attn_q", "attn_k")
    indexer = {"indexer.q_proj": (512, 6144), "indexer.k_proj": (128, 6144)} | norms(
        128, "indexer.q", "indexer.k"
    )
    keys = common_keys(3072, 128, 4, 4, 16) | head_sizes(128) | {"rope.dimension_count": 64}
    keys |= {"attention.indexer.block_size": 128, "attention.indexer.local_blocks": 1}
    sizes = 60, 1 << 19, 6144, 12288, 64, 4, 200064
    return header(
        "minimax-m3",
        sizes,
        keys,
        lambda i: feed_forward(i, 6144, 3072, 128) | own | (indexer if i > 2 else {}),
    )


@pytest.mark.parametrize(
    ("make", "billions", "full", "window"),
    [
        (glm_5, 744, 2 * 78 * (576 + 128), 0),
        (glm_5_2, 744, 2 * (78 * 576 + 21 * 128), 0),
        (glm_5_3_flash, 313, 2 * 11 * (512 + 128 // 4), 4 * 11 * 256),  # Its name counts the MTP head too.
        (minimax_m3, 426, 2 * (60 * 4 * 256 + 57 * 128), 0),
    ],
)
def test_a_published_shape_is_read_with_the_caches_that_it_needs(make, billions, full, window):
    model = read_architecture(make())
    profile = profile_of(model)
    weights = sum(tensor.rows * tensor.columns for tensor in model.tensors_for(range(model.layers)))
    assert weights / 1e9 == pytest.approx(billions, abs=1)
    assert sum(layer.full_token_bytes for layer in profile.layers) == full
    assert sum(layer.window_token_bytes for layer in profile.layers) == window
    assert bool(profile.mtp) == (make is not minimax_m3)
    assert profile.cuts == list(range(model.layers + 1))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm5-next", "attention.indexer.index_share_mtp", True),
        ("glm5next", "expert_shared_feed_forward_length", 2048),
    ],
)
def test_glm_5_3_flash_is_read_in_the_forms_that_were_published_before_llama_cpps(name, key, value):
    file = glm_5_3_flash()
    metadata = {own.replace("glm5-next", name): held for own, held in file.metadata.items()}
    early = replace(file, metadata=metadata | {"general.architecture": name, f"{name}.{key}": value})
    assert replace(read_architecture(early), name="glm5-next") == read_architecture(file)


def test_a_minimax_m3_file_without_indexers_is_refused_as_too_early():
    file = minimax_m3()
    metadata = {key: value for key, value in file.metadata.items() if "indexer" not in key}
    with pytest.raises(LayerlineError, match="without the model's indexers; use a newer one"):
        read_architecture(replace(file, metadata=metadata))


def test_only_a_selection_that_layers_share_crosses_the_wire_and_repeated_indexers_are_not_loaded():
    assert read_architecture(glm_5()).wire_bytes("f32") == 4 * 6144
    model, repeating = read_architecture(glm_5_2()), read_architecture(glm_5(1 << 20))
    assert model.wire_bytes("f16") == wire_row_bytes("f16", 6144) + 4 * 2048
    assert repeating.tensors_for(range(78)) == model.tensors_for(range(78))


def test_the_recent_rows_stay_exact_and_without_a_window_pool_count_as_kv():
    profile = profile_of(read_architecture(glm_5_3_flash()), ModelOptions(key_type="q8_0", value_type="q8_0"))
    layer, unwindowed = profile.layers[3], profile.without_window_pool().layers[3]
    assert layer.cache_groups == (CacheGroup.FULL, CacheGroup.WINDOW) and profile.window == 4
    assert (layer.full_token_bytes, layer.window_token_bytes) == (16 * 34 + 34, 4 * 256)
    assert (unwindowed.full_token_bytes, unwindowed.window_token_bytes) == (16 * 34 + 34 + 4 * 256, 0)


def test_a_model_with_all_three_groups_spends_its_memory_on_the_context():
    profile = profile_of(read_architecture(glm_5_3_flash()))
    layout = plan_layout(profile, [shard(name, 200 << 10) for name in "abcd"], Limits())
    sizing = layout.sizing
    assert sizing.context == 1 << 20 and sizing.state_slots >= 25 and sizing.mtp
    assert 8 * 3 <= sizing.window_pages <= sizing.pages / 10
    caches = sum(
        16 * (sizing.pages * layer.full_token_bytes + sizing.window_pages * layer.window_token_bytes)
        + sizing.state_slots * layer.state_bytes
        for layer in profile.layers
    )
    head = 16 * sizing.pages * profile.mtp.kv_bytes_per_token
    assert sum(p.memory.kv for p in layout.placements if p.memory) == pytest.approx(caches + head, rel=1e-3)


def test_ranks_divide_minimaxs_selections_with_its_key_heads_and_each_has_all_of_glms():
    parts = [
        partition_for_rank(read_architecture(minimax_m3()), rank, 2).blocks[3].sparsity for rank in (0, 1)
    ]
    assert [(part.lists, part.indexer.query.cut.rows) for part in parts] == [
        (2, (range(256),)),
        (2, (range(256, 512),)),
    ]
    model = read_architecture(glm_5())
    assert partition_for_rank(model, 1, 4).blocks[3].sparsity == model.blocks[3].sparsity


@pytest.mark.parametrize(
    ("make", "key", "value", "complaint"),
    [
        (glm_5, "attention.indexer.types", np.arange(78) > 0, "layer 0 has no indexer"),
        (glm_5, "attention.indexer.types", np.ones(77, bool), "true or false for each layer"),
        (glm_5, "attention.indexer.key_length", 32, "cannot have 64 rotated"),
        (glm_5, "context_length", 1 << 25, "up to 16,777,216"),
        (glm_5_2, "attention.indexer.types", np.ones(78, bool), "blk.3.indexer.* is missing"),
        (glm_5_3_flash, "attention.indexer.kpool", 24, "pooled over 24 tokens"),
        (glm_5_3_flash, "attention.indexer.top_k", 2050, "not a multiple of its kpool"),
        (glm_5_3_flash, "attention.indexer.kpool_select_tail", False, "kpool_select_tail = False"),
        (minimax_m3, "attention.indexer.head_count", 8, "not one for each of 4 key heads"),
        (minimax_m3, "attention.indexer.local_blocks", 17, "from 0 to 16"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(make, key, value, complaint):
    file = make()
    file.metadata[f"{file.metadata['general.architecture']}.{key}"] = value
    with pytest.raises(LayerlineError, match=complaint):
        read_architecture(file)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([glm_5_2, glm_5_3_flash, minimax_m3]), st.data())
def test_any_setting_of_an_indexer_gives_a_profile_or_a_clear_error(make, data):
    file = make()
    keys = [key for key in file.metadata if "indexer" in key]
    key = data.draw(st.sampled_from([*keys, keys[0].replace("head_count", "types")]))
    file.metadata[key] = data.draw(
        st.sampled_from([0, 1, 3, 32, -1, 1 << 40, 0.5, "a", True, [], [[1]] * 78])
    )
    with contextlib.suppress(LayerlineError):
        assert profile_of(read_architecture(file)).layers
