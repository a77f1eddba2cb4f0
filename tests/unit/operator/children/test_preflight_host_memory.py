"""Pods whose GPUs need the pod's own memory: for routed experts, or because they have no other."""

import pytest

from layerline.quantity import parse_bytes
from support.gpu_probes import GIB, expert_model, gpu_state
from support.sized_world import CARDS_MIB, SizedWorld, group, layers
from support.world import operated, until

pytestmark = pytest.mark.slow


class HostWorld(SizedWorld):
    """A layer has 1,050 MiB, and a card that is labelled `spark` is integrated."""

    def profile_of(self, location):
        return expert_model(int(location.content))

    def state_of(self, shard):
        pod = self.objects["Pod", shard.partition(":")[0]]
        request = pod["spec"]["containers"][0]["resources"]["requests"]["memory"]
        return gpu_state(
            shard, CARDS_MIB.get(pod["spec"]["nodeSelector"]["card"]), parse_bytes(request) >> 20
        )


@pytest.fixture
async def world(monkeypatch):
    monkeypatch.setattr("layerline.control.rollout_deadline._FAULT_GRACE_SECONDS", 0.05)
    async with operated(HostWorld(), monkeypatch) as world:
        yield world


async def test_a_large_request_is_all_that_host_experts_need_and_an_edit_may_not_take_it_away(world):
    (shard,) = (await world.start(shards=[group("gpu", 16 * GIB, card="large")]))["shards"]
    assert (shard["hostExperts"], shard["plannedHostMemory"]) == ([0, 1, 2, 3, 4, 5], "6.0 GiB")
    assert (await world.edit(shards=[group("gpu", 12 * GIB, card="large")]))["phase"] == "Ready"
    await world.edit(shards=[group("gpu", 4 * GIB, card="large")])
    assert "routed experts in host memory" in world.condition("Ready")["message"] and not world.deleted


async def test_a_pod_that_finds_an_integrated_gpu_is_replaced_once_by_one_that_requests_the_models_memory(
    world,
):
    await world.start(shards=[group("gpu", card="spark")], model=layers(8))
    await until(lambda: world.status["phase"] == "Ready")
    assert 8 * 1050 + 2 * GIB < world.requests()["gpu"] < 8 * 1050 + 5.5 * GIB
    assert len([name for name in world.created if "-gpu-" in name]) == 2
    assert world.status["stepRows"] == 256
