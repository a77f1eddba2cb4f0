"""The storage that the whole operator gives the pods of a model with an n-gram table."""

import pytest

from layerline.protocol.shard_state import Disk
from layerline.quantity import parse_bytes
from support.sized_world import SizedWorld, group, layers
from support.world import operated, until

pytestmark = pytest.mark.slow

GIB = 1 << 30
PAIR = [group("a", 700), group("b", 700)]
WITH_TABLE, WITHOUT = layers(7), layers(8)


def cache_size(pod):
    arguments = pod["spec"]["containers"][0]["args"]
    return next((int(one.partition("=")[2]) for one in arguments if one.startswith("--cache-size")), 1 << 40)


class TableWorld(SizedWorld):
    """The model of seven layers has a table of 100 GiB in its second. A shard reports its cache's limit."""

    def profile_of(self, location):
        usual = super().profile_of(location)
        first, second, *others = usual.layers
        second = second.model_copy(update={"disk_bytes": 100 * GIB * (len(usual.layers) == 7)})
        return usual.model_copy(update={"layers": (first, second, *others)})

    def state_of(self, shard):
        disk = Disk(pool=shard, room=cache_size(self.objects["Pod", shard.partition(":")[0]]))
        return super().state_of(shard).model_copy(update={"disk": disk})

    def requested_gib(self):
        requests = (pod["spec"]["containers"][0]["resources"]["requests"] for pod in self.pods())
        return sorted(parse_bytes(own.get("ephemeral-storage", 0)) // GIB for own in requests)

    async def ready_with(self, requested_gib):
        await until(lambda: self.status["phase"] == "Ready" and self.requested_gib() == requested_gib)


@pytest.fixture
async def world(monkeypatch):
    async with operated(TableWorld(), monkeypatch) as world:
        yield world


@pytest.mark.parametrize("shards", [PAIR, [group("a", count=2)]], ids=["sized", "unsized"])
async def test_default_storage_has_room_for_the_table(world, shards):
    await world.start(shards=shards, model=WITH_TABLE)
    await world.ready_with([100, 100])


async def test_a_new_model_brings_its_room_which_stays_until_a_later_edit(world):
    await world.start(shards=PAIR, model=WITHOUT)
    larger = [group("a", 800), group("b", 800)]
    for edit, requested in ({"model": WITH_TABLE}, 100), ({"model": WITHOUT}, 100), ({"shards": larger}, 0):
        status = await world.edit(**edit)
        assert status["rollout"]["phase"] != "RolledBack", world.condition("Ready")
        await world.ready_with([requested] * 2)


async def test_a_group_that_is_pinned_away_from_the_table_gets_no_room(world):
    pins = {"start": 0, "end": 3}, {"start": 3, "end": 7}
    await world.start(
        shards=[own | {"layers": pin} for own, pin in zip(PAIR, pins, strict=True)], model=WITH_TABLE
    )
    await world.ready_with([0, 100])


async def test_a_size_that_is_too_small_is_kept_and_refused(world):
    await world.start(shards=PAIR, model=WITH_TABLE, cache={"storage": {"size": "50Gi"}})
    assert "for want of disk" in world.condition("Ready")["message"] and world.requested_gib() == [50, 50]
