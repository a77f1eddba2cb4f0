"""How a node is made to pull a shard's new image."""

from dataclasses import replace

from layerline_operator.children.image_prepull import ImagePrePuller
from layerline_operator.kube.pods import Pod, read_pod
from support.fake_kube import CLUSTER, FakeKube
from support.operator_inputs import (
    NO_IMAGE,
    SECOND,
    template_with,
)


async def test_a_new_image_is_pulled_once_on_each_node_by_a_pod_that_needs_no_gpu():
    kube, group = FakeKube(), {"name": "a", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    prepuller, wanted = (
        ImagePrePuller(CLUSTER, kube.children, SECOND),
        template_with(SECOND, shards=[group]).shards(CLUSTER, 0),
    )
    shards = [Pod(f"a{i}", group="a", image="shard:1", node=f"n{i % 2}", started=True) for i in range(3)]

    async def pulled(**fields):
        return await prepuller.pull(
            shards, wanted, [replace(read_pod(p), **fields) for p in kube.objects.values()]
        )

    assert not await pulled()
    assert not await pulled(problem=NO_IMAGE)
    pods = sorted(map(read_pod, kube.objects.values()), key=lambda pod: pod.node)
    assert [(pod.node, pod.image) for pod in pods] == [("n0", "shard:2"), ("n1", "shard:2")]
    assert "gpu" not in str(kube.objects)
    assert await pulled(ended=True)
    assert await pulled()
    assert kube.objects == {}
