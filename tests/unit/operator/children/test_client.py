"""How a resource's pods are deleted."""

from layerline_operator.kube.pods import Pod
from support.fake_kube import FakeKube


async def test_a_pod_that_is_still_starting_is_deleted_without_its_grace_period():
    kube = FakeKube()
    for pod in (Pod("serving", started=True), Pod("starting")):
        await kube.children.retire(pod)
    assert kube.graces == {"serving": None, "starting": 1}
