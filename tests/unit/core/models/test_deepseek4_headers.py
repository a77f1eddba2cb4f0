"""DeepSeek V4 and V4.1 Flash by their headers: their caches, where they can be cut, and their faults."""

import contextlib
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerline.errors import LayerlineError
from layerline.models.profile import profile_of
from layerline.models.registry import read_architecture
from layerline.models.tensor_parallel import partition_for_rank
from layerline.protocol.wire_types import wire_row_bytes
from support.published_shapes import deepseek_v4_flash, deepseek_v41_flash


def with_keys(file, keys):
    name = file.metadata["general.architecture"]
    return replace(file, metadata=file.metadata | {f"{name}.{key}": value for key, value in keys.items()})


def test_v4_flash_has_its_published_size_and_can_be_cut_anywhere():
    model = read_architecture(deepseek_v4_flash())
    profile = profile_of(model)
    weights = sum(tensor.rows * tensor.columns for tensor in model.tensors_for(range(43)))
    assert round(weights / 1e9) == 284 and profile.cuts == list(range(44)) and profile.window == 128
    # Every page has room for a row of 128 tokens.
    assert sum(layer.full_token_bytes for layer in profile.layers) == 2 * (21 * 640 // 4 + 20 * 512 // 16)
    recent = 21 * 4 * (512 + 128) + 20 * 2 * 512
    assert sum(layer.window_token_bytes for layer in profile.layers) == 43 * 2 * 512 + 4 * recent
    assert profile.wire_bytes == 4 * 4 * 4096


def test_v41_flash_keeps_enough_copies_of_its_rows_to_be_cut_every_four_layers():
    model = read_architecture(deepseek_v41_flash())
    profile = profile_of(model)
    assert profile.cuts == [0, 1, 2, 5, 8, 11, 14, 17, 20, 24, 28, 32, 36, 40]
    by_two, by_one = 6 * 512 + 3 * 128, 5 * (512 + 128)
    assert sum(layer.full_token_bytes for layer in profile.layers) == by_two + 2 * by_one
    # The carried columns hold a connection's weights, a row, its key, the selection and the candidates.
    assert model.wire_bytes("f16") == wire_row_bytes("f16", 4 * 5120) + 4 * (4 + 512 + 128 + 512 + 2048)


@pytest.mark.parametrize(("make", "layers"), [(deepseek_v4_flash, 43), (deepseek_v41_flash, 40)])
def test_a_file_that_declares_an_mtp_layer_and_has_none_keeps_its_last_layer(make, layers):
    model = read_architecture(with_keys(make(), {"nextn_predict_layers": 1}))
    assert model.layers == layers and not model.mtp
    read = *model.tensors_for(range(layers)), *model.disk_tables(range(layers))
    assert {tensor.name for tensor in read} == model.tensors.keys()


def test_ranks_divide_whole_groups_of_heads():
    model = read_architecture(deepseek_v4_flash())
    whole, part = model.blocks[2].attention, partition_for_rank(model, 3, 4).blocks[2].attention
    assert (part.heads, part.first_head, part.groups.matrix.shape) == (16, 48, (2, 1024, 4096))
    assert (part.compressed, part.caches) == (whole.compressed, whole.caches)
    with pytest.raises(LayerlineError, match="8 groups of heads; these would: 2, 4, 8"):
        partition_for_rank(model, 0, 3)


@pytest.mark.parametrize("key", ["expert_gating_func", "expert_weights_norm", "expert_weights_scale"])
def test_other_families_routing_is_not_assumed(key):
    file = deepseek_v4_flash()
    del file.metadata[f"deepseek4.{key}"]
    with pytest.raises(LayerlineError, match=f"{key} is missing"):
        read_architecture(file)


def test_the_groups_matrices_may_be_stored_as_a_stack():
    file, name = deepseek_v4_flash(), "blk.0.attn_output_a.weight"
    stacked = replace(file, tensors=file.tensors | {name: replace(file.tensors[name], shape=(8, 1024, 4096))})
    assert (
        read_architecture(stacked).blocks[0].attention.groups
        == read_architecture(file).blocks[0].attention.groups
    )


@pytest.mark.parametrize(
    ("make", "key", "value", "complaint"),
    [
        (deepseek_v4_flash, "attention.compress_ratios", [0] * 42, "a ratio for each layer"),
        (deepseek_v4_flash, "attention.compress_ratios", [24] * 43, "pooled over 24 tokens"),
        (deepseek_v4_flash, "attention.compress_ratios", [1] * 43, "layer 0 cannot have a .* ratio of 1"),
        (deepseek_v4_flash, "attention.head_count_kv", 2, "one key head"),
        (deepseek_v4_flash, "attention.output_group_count", 6, "64 heads cannot be in 6"),
        (deepseek_v4_flash, "attention.indexer.key_length", 32, "64 dimensions that rotate"),
        (deepseek_v4_flash, "rope.scaling.attn_factor", 2.0, "attn_factor = 2.0"),
        (deepseek_v4_flash, "expert_gating_func", 2, "square root of softplus"),
        (deepseek_v4_flash, "hash_layer_count", 4, "blk.3.ffn_gate_tid2eid.weight is missing"),
        (
            deepseek_v41_flash,
            "attention.kv_source_layers",
            [1, 2, 20],
            "layer 1, whose compression ratio is 0",
        ),
        (deepseek_v41_flash, "attention.kv_source_layers", [2, 8, 14], "layer 20 follows no layer"),
        (deepseek_v41_flash, "attention.indexer.source_layers", [2, 20], "layer 8 follows no layer"),
        (deepseek_v41_flash, "attention.indexer.candidate_source_layer", 14, "later indexers' ratio"),
        (deepseek_v41_flash, "attention.indexer.candidate_top_k_blocks", 64, "too few rows"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(make, key, value, complaint):
    with pytest.raises(LayerlineError, match=complaint):
        read_architecture(with_keys(make(), {key: value}))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sets(st.integers(2, 39)))
def test_wherever_v41_has_indexers_a_layer_reads_a_close_copy_of_its_own_sources_rows(further):
    file, sources = deepseek_v41_flash(), [2, 8, 14, 20]
    tensors = {
        name: t for name, t in file.tensors.items() if not name.endswith(("attn_q_b.weight", "proj.weight"))
    }
    tensors |= {name: t for name, t in file.tensors.items() if "indexer" not in name}
    indexed = sorted({*sources, *further})
    for name in (f"blk.{{}}.indexer.{role}.weight" for role in ("attn_q_b", "proj")):
        tensors |= {
            name.format(i): replace(file.tensors[name.format(2)], name=name.format(i)) for i in indexed
        }
    model = read_architecture(
        replace(with_keys(file, {"attention.indexer.source_layers": indexed}), tensors=tensors)
    )
    assert max(end - start for start, end in pairwise(profile_of(model).cuts)) <= 4
    for i, layer in enumerate(model.blocks[2:], 2):
        holder = i if layer.kv_source is None else layer.kv_source
        assert max(j for j in indexed if j <= i) <= holder <= i and len(model.blocks[holder].caches) > 1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from([deepseek_v4_flash, deepseek_v41_flash]), st.data())
def test_any_setting_of_attention_gives_a_profile_or_a_clear_error(make, data):
    file = make()
    key = data.draw(
        st.sampled_from([key for key in file.metadata if ".attention." in key or ".rope." in key])
    )
    values = [0, 1, 3, 32, -1, 1 << 40, 0.5, "a", True, [], [3], [2] * 44, [4] * 44, [[1]] * 44]
    file.metadata[key] = data.draw(st.sampled_from(values))
    with contextlib.suppress(LayerlineError):
        assert profile_of(read_architecture(file)).layers
