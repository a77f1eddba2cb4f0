"""No pod takes a GPU for a model that no coordinator has accepted."""

import asyncio

import pytest

from layerline.errors import SOURCE_UNAVAILABLE, LayerlineError
from layerline.sources.status import SourceStatus
from support.sized_world import NAME, SizedWorld, group, layers
from support.world import operated, until

pytestmark = pytest.mark.slow

CARD = group("gpu", 2048, card="large")
CPU = group("cpu", 2000)
BAD = layers(9)
REFUSAL = LayerlineError("UnsupportedModel", "the tensor blk.0.odd.weight is not supported")


class RefusingWorld(SizedWorld):
    """`BAD` is refused by the source, as an architecture is, or by the coordinator, as a tokenizer is."""

    refuser, error = "coordinator", REFUSAL

    async def ask_source(self, pod, headers=None):
        if self.refuser == "source" and self.location_of(pod).content == "9":
            return SourceStatus(problem=self.error.problem)
        return await super().ask_source(pod, headers)

    def profile_of(self, location):
        if location.content == "9":
            raise self.error
        return super().profile_of(location)

    def groups_created(self):
        return [name for name in ("cpu", "gpu", "more") for pod in self.created if f"-{name}-" in pod]

    def change(self, **fields):
        """Makes an edit, and does not wait for its outcome."""
        return asyncio.ensure_future(self.edit(**fields))


@pytest.fixture
async def world(monkeypatch):
    monkeypatch.setattr("layerline.control.rollout_deadline._FAULT_GRACE_SECONDS", 0.05)
    async with operated(RefusingWorld(), monkeypatch) as world:
        yield world


def in_template(**pod_spec):
    return group("gpu", 2048, podTemplate={"spec": pod_spec})


@pytest.mark.parametrize(
    ("refuser", "gpu"),
    [
        ("source", CARD),
        ("coordinator", CARD),
        ("coordinator", group("gpu", card="large")),
        ("source", in_template(containers=[{"name": "shard", "resources": {"limits": {"amd.com/gpu": 1}}}])),
        ("source", in_template(resourceClaims=[{"name": "card", "resourceClaimTemplateName": "card"}])),
    ],
)
async def test_a_first_model_that_is_refused_takes_no_gpu_and_the_next_does(world, refuser, gpu):
    world.refuser = refuser
    await world.start(shards=[gpu, CPU], model=BAD)
    await asyncio.sleep(0.03)
    assert "blk.0.odd.weight" in world.condition("Ready")["message"]
    assert world.groups_created() == ["cpu"]
    assert (await world.edit(model=layers(8)))["phase"] == "Ready"


@pytest.mark.parametrize(
    "edit",
    [
        {"shards": [CARD, group("more", 2048, card="large")]},
        {"shards": [CARD | {"count": 2}]},
        {"shards": [group("gpu", 3000, card="large")]},
        {"rollout": {"maxSurge": 1}},
        {"replicas": 2},
    ],
)
async def test_an_edit_to_a_refused_model_takes_no_gpu_while_the_old_one_serves(world, edit):
    await world.start(shards=[CARD])
    (pod,) = world.pods()
    await world.edit(model=BAD, **edit)
    assert "blk.0.odd.weight" in world.condition("Ready")["message"]
    assert world.condition("Available")["status"] == "True" and pod in world.pods()
    # A further replica does get its GPU, for the old model.
    assert len(world.groups_created()) == len(world.pods()) - 1 <= ("replicas" in edit)


async def test_a_model_that_was_named_with_no_replicas_is_judged_at_the_scale_up(world):
    world.add(NAME)
    world.objects["InferenceCluster", NAME]["spec"] = {"model": BAD, "shards": [CARD], "replicas": 0}
    await until(lambda: world.status.get("phase") == "Stopped")
    editing = world.change(replicas=2)
    await until(lambda: world.status["phase"] == "Failed")
    editing.cancel()
    assert "blk.0.odd.weight" in world.condition("Ready")["message"] and not world.pods()


async def test_the_old_model_gets_a_lost_gpu_back_while_the_new_one_cannot_be_read(world):
    await world.start(shards=[CARD])
    world.error = LayerlineError(SOURCE_UNAVAILABLE, "the origin is down")
    editing = world.change(model=BAD, shards=[CARD | {"count": 2}])
    await until(lambda: world.status["rollout"]["phase"] == "Progressing")
    await world.delete("Pod", "team", world.pods()[0]["metadata"]["name"])
    world.manager.wake(NAME)
    await until(world.pods)
    await asyncio.sleep(0.05)
    editing.cancel()
    assert world.groups_created() == ["gpu"]
