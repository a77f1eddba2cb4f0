"""When a source pod is replaced."""

from layerline_operator.children.source_pods import SourcePods
from layerline_operator.policy.lost_pods import LostPodDetector
from support.fake_kube import CLUSTER, FakeKube
from support.operator_inputs import (
    FIRST,
    SECOND,
    spec_with,
)


async def test_a_source_is_replaced_for_an_edit_but_for_a_release_only_if_asked():
    kube = FakeKube()

    async def image_after(config, update=False, **model):
        sources = SourcePods(CLUSTER, kube.children, config, LostPodDetector())
        await sources.observe(await kube.children.pods())
        await sources.ensure_pods(
            {"key": spec_with(model={"uri": "hf://org/repo"} | model).model}, {}, update=update
        )
        (pod,) = await kube.children.pods()
        return pod.image

    assert await image_after(FIRST) == await image_after(SECOND) == "operator:1"
    assert await image_after(SECOND, update=True) == "operator:2"
    assert await image_after(FIRST, source={"nodeSelector": {"disk": "ssd"}}) == "operator:1"
