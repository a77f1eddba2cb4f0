"""What a pod's spec says of its memory and its GPUs."""

import pytest

from layerline.spec.pod_resources import ShardResources
from layerline.spec.shards import ShardGroup

GIB = 1 << 30


def memory(amount):
    return {"memory": amount}


def template(pod=None, *others, **resources):
    return {"spec": {"containers": [*others, {"name": "shard", "resources": resources}]} | (pod or {})}


SIDECAR = {"name": "other", "resources": {"requests": memory("1Gi")}}


@pytest.mark.parametrize(
    ("resources", "pod_template", "expected"),
    [
        ({"limits": {"memory": "2Gi", "cpu": "1500m"}}, {}, (2 * GIB, 2 * GIB, 1.5)),
        ({"requests": memory("1Gi")}, {}, (GIB,)),
        ({"requests": memory(0), "limits": memory("1Gi")}, {}, (None, GIB)),
        ({"limits": memory("2Gi")}, template(requests=memory("1Gi")), (GIB, 2 * GIB)),
        ({"limits": memory("2Gi")}, template(limits=memory(None)), ()),
        ({}, template({}, SIDECAR), ()),
        ({}, template({"resources": {"limits": memory("3Gi")}}, SIDECAR), (None, 2 * GIB)),
        ({}, {"spec": {"containers": [3, {"name": "shard", "resources": {"limits": "x"}}]}}, ()),
    ],
)
def test_a_pod_template_counts_and_only_for_the_shards_container(resources, pod_template, expected):
    group = ShardGroup.model_validate({"name": "a", "resources": resources, "podTemplate": pod_template})
    assert group.shard_resources == ShardResources(*expected)


def test_a_share_of_a_card_is_not_counted_as_cards():
    limits = {"nvidia.com/gpu": "2", "nvidia.com/gpumem": 3000}
    assert ShardGroup(name="a", resources={"limits": limits}).gpus == {"nvidia.com/gpu": 2}
