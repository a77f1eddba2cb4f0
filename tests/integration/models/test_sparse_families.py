"""What is particular to the families with an indexer: rarer settings, and their checkpoints' other forms."""

import json
import shutil

import pytest
import transformers

from layerline.convert.conversion import convert
from layerline.errors import LayerlineError
from support.checkpoints import save_case
from support.family_checkpoints import edit_checkpoint
from support.runtime import all_logits
from support.sparse_checkpoints import SPARSE_CASES
from support.tiny_families import (
    CLOSE,
    CONTEXT,
    FAR,
    NEAR,
    errors,
    judged,
    tiny_gguf,
    tiny_model,
    usual_error,
)


def copy_of(case, folder):
    return shutil.copytree(tiny_gguf(case).parent, folder / "copy", ignore=shutil.ignore_patterns("*.gguf"))


def converted(folder):
    convert(folder, folder / "model.gguf", "F16", name="tiny")
    return (folder / "model.gguf").read_bytes()


def test_minimax_ranks_blocks_whose_scores_are_all_negative(tmp_path):
    def with_small_blocks(_, settings):
        small = {"sparse_block_size": 2, "sparse_topk_blocks": 12, "sparse_local_block": 2}
        settings["text_config"]["sparse_attention_config"] |= small

    edit_checkpoint(folder := copy_of("minimax-m3", tmp_path), with_small_blocks)
    model = judged(folder)
    assert errors(model.logits(), model.expected).max() < CLOSE
    assert errors(model.logits(without=["indexer's ReLU"]), model.expected).max() > FAR


@pytest.mark.long
@pytest.mark.parametrize("pool", [2, 16, 32])
def test_keys_may_be_pooled_over_part_of_a_page_or_over_several(tmp_path, pool):
    model = judged(save_case(tmp_path, "glm5-next", index_kpool=pool, index_topk=32))
    for backend in ("native", "reference"):
        assert errors(model.logits(backend), model.expected).max() < CLOSE
    assert errors(model.logits(without=["selection"]), model.expected).max() > FAR


@pytest.mark.long
@pytest.mark.parametrize(("case", "first_dropping"), [("glm-dsa", 16), ("glm5-next", 19), ("minimax-m3", 24)])
def test_triton_agrees_with_transformers_where_positions_are_dropped(case, first_dropping):
    model, dropping = tiny_model(case), slice(first_dropping, first_dropping + 5)
    actual = all_logits(model.hold("triton"), model.tokens[: dropping.stop], CONTEXT)
    assert usual_error(actual[dropping], model.expected[dropping]) < NEAR
    assert usual_error(model.logits(without=["selection"])[dropping], model.expected[dropping]) > FAR


@pytest.mark.long
@pytest.mark.parametrize("case", SPARSE_CASES)
def test_a_checkpoint_under_transformers_own_names_gives_the_same_file(tmp_path, case):
    def without_predictor(tensors, _):
        for name in [name for name in tensors if ".layers.4." in name]:
            del tensors[name]

    edit_checkpoint(folder := copy_of(case, tmp_path), without_predictor)
    expected, (name,) = converted(folder), json.loads((folder / "config.json").read_text())["architectures"]
    getattr(transformers, name).from_pretrained(folder).save_pretrained(folder, save_original_format=False)
    assert converted(folder) == expected


@pytest.mark.parametrize(
    "pattern", [{"index_topk_pattern": "FSSF"}, {"index_topk_freq": 3, "index_skip_topk_offset": 1}]
)
def test_glms_other_ways_to_say_which_layers_have_an_indexer(tmp_path, pattern):
    edit_checkpoint(
        folder := copy_of("glm-dsa", tmp_path), lambda _, s: s.update(pattern, indexer_types=None)
    )
    assert converted(folder) == tiny_gguf("glm-dsa").read_bytes()


@pytest.mark.parametrize(
    ("case", "change", "complaint"),
    [
        ("glm-dsa", {"indexer_types": ["full"]}, "for each layer"),
        ("glm-dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("glm5-next", {"index_kpool": 6}, "pooled over 6"),
        ("glm5-next", {"index_kpool_always_select_tail": False}, "select_tail"),
        ("glm5-next", {"qk_rope_head_dim": 32}, "qk_rope_head_dim"),
        ("minimax-m3", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("minimax-m3", {"moe_layer_freq": [1, 0, 1]}, "some dense ones"),
        ("minimax-m3", {"sparse_attention_config": {"sparse_init_block": 1}}, "sparse_init_block"),
    ],
)
def test_what_a_gguf_cannot_say_is_not_converted(tmp_path, case, change, complaint):
    edit_checkpoint(folder := copy_of(case, tmp_path), lambda _, s: s.get("text_config", s).update(change))
    with pytest.raises(LayerlineError, match=complaint):
        converted(folder)
