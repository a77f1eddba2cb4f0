"""Tensor parallelism: what each rank is given, and which shards become a group."""

import random
from dataclasses import replace

import pytest

from layerline.control.desired_state import Member
from layerline.errors import LayerlineError
from layerline.models.profile import profile_of
from layerline.models.tensor_parallel import partition_for_rank
from layerline.planner.tp_groups import as_candidates, form_tp_groups
from layerline.protocol.links import Link
from layerline.protocol.model_location import ModelOptions
from support.control import Cluster, in_virtual_time, ready
from support.planning import model, shard, split_of
from support.runtime import architecture_of
from support.tiny import write_tiny_model


def names(groups):
    return [group.display_name for group in as_candidates(groups)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return architecture_of(write_tiny_model(tmp_path_factory.mktemp("groups") / "tiny.gguf", hidden=128))


def test_the_ranks_cuts_cover_each_matrix_once(tiny):
    def projections(model):
        return [*model.blocks[0].attention.projections, *model.blocks[0].dense.projections]

    for whole, *parts in zip(
        projections(tiny), *(projections(partition_for_rank(tiny, r, 2)) for r in (0, 1)), strict=True
    ):
        cells = [(r, c) for part in parts for run in part.cut.rows for r in run for c in part.cut.columns[0]]
        assert sorted(cells) == [
            (r, c) for r in range(whole.matrix.rows) for c in range(whole.matrix.columns)
        ]
        assert all(part.cut.columns[0].start % 32 == 0 for part in parts)


def test_a_rank_is_planned_with_its_own_part_of_the_kv_and_the_weights(tiny):
    whole, part = (profile_of(tiny, ModelOptions(tensor_parallel=degree)).layers[0] for degree in (1, 2))
    assert 2 * part.kv_bytes_per_token == whole.kv_bytes_per_token
    # The MLP's three blocks of columns go two and one.
    assert 0.5 * whole.weight_bytes < part.weight_bytes < 0.67 * whole.weight_bytes


def test_a_refusal_says_which_degrees_would_do(tiny, tmp_path):
    with pytest.raises(LayerlineError, match=r"degree of 4 .* 2 key heads; these would: 2$"):
        partition_for_rank(tiny, 0, 4)
    narrow = architecture_of(write_tiny_model(tmp_path / "narrow.gguf", hidden=96))
    with pytest.raises(LayerlineError, match=r"cut inside a Q8_0 block; no degree above 1 would"):
        partition_for_rank(narrow, 0, 2)


def test_like_shards_come_together_before_near_ones():
    shards = [shard(n, 900, likeness=like, machine=m) for n, like, m in ("aL1", "bS1", "cS2", "dL2")]
    assert names(form_tp_groups(shards, 2)) == ["a+d", "b+c"]


def test_of_like_shards_the_nearest_come_together():
    def links(one):
        return {
            other: Link(delay_seconds=0 if (one in "ac") == (other in "ac") else 0.01) for other in "abcd"
        }

    assert names(form_tp_groups([shard(name, 900, links=links(name)) for name in "abcd"], 2)) == [
        "a+c",
        "b+d",
    ]


def test_no_group_mixes_devices_and_none_is_left_unformed():
    for seed in range(100):
        choices = random.Random(seed)
        ranks = choices.randint(2, 4)
        shards = [
            shard(str(i), 900, device=choices.choice(["cpu", "cuda"]), likeness=choices.choice("xy"))
            for i in range(choices.randint(0, 10))
        ]
        groups, gpus = form_tp_groups(shards, ranks), sum(s.device == "cuda" for s in shards)
        assert all(len(group) == ranks and len({rank.device for rank in group}) == 1 for group in groups)
        assert len({rank.name for group in groups for rank in group}) == ranks * len(groups)
        assert len(groups) == gpus // ranks + (len(shards) - gpus) // ranks


def test_a_group_has_the_room_and_the_speed_of_its_weakest_rank():
    (group,) = as_candidates([[shard("a", 900, speed=1), shard("b", 500, speed=2)]])
    assert replace(group, name="b", followers=(), memory_pool=None) == shard("b", 500, speed=1)


@in_virtual_time
async def test_a_spare_takes_a_lost_ranks_place_and_the_other_group_stays():
    cluster = Cluster(model(ranks=2), a=600, b=600, c=600, d=600, e=600)
    cluster.want(spares={Member(name="", address="").group: 1})
    await cluster.settle()
    assert cluster.split == "a+b4 c+d4"
    standbys = {split_of(plan) for plan in cluster.coordinator.directive.standbys}
    assert standbys == {"e+b4 c+d4", "a+e4 c+d4", "a+b4 e+d4", "a+b4 c+e4"}
    cluster.lose("c")
    await cluster.settle()
    assert cluster.split == "a+b4 e+d4"


@in_virtual_time
async def test_with_no_spare_the_other_group_takes_the_layers():
    cluster = await ready(model(ranks=2), a=1000, b=1000, c=1000, d=1000)
    cluster.lose("b")
    await cluster.settle()
    assert [stage.names for stage in cluster.coordinator.plan.stages] == [("c", "d")]
