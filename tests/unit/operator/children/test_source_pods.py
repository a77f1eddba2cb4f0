"""When a source pod is replaced."""

from layerline_operator.children.source_pods import SourcePods
from layerline_operator.policy.lost_pods import LostPodDetector
from layerline_operator.state.records import ModelPin
from support.fake_kube import CLUSTER, FakeKube
from support.operator_inputs import (
    FIRST,
    SECOND,
    spec_with,
)
from support.planning import LOCATION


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


async def test_a_new_source_is_told_the_pin_and_its_digest():
    kube, model = FakeKube(), spec_with(model={"uri": "hf://org/repo"}).model
    pins = {"key": ModelPin(model=model, location=LOCATION, stated_digest="sha256:1")}
    sources = SourcePods(CLUSTER, kube.children, FIRST, LostPodDetector())
    await sources.ensure_pods({"key": model}, pins, update=False)
    (pod,) = kube.objects.values()
    assert {"--pinned=r", "--pinned-digest=sha256:1"} <= set(pod["spec"]["containers"][0]["args"])
