"""How long a replica that is scaled away waits for a stream that no other replica can take."""

import time
from types import SimpleNamespace

import pytest

from layerline.spec.cluster import KIND
from layerline_operator.children import replica_drain
from support.sized_world import NAME, SizedWorld, group
from support.world import FakeConnection, operated, until


async def some_reconciles(world):
    (address,) = world.coordinators
    wanted = world.asked[address] + 4
    await until(lambda: world.asked[address] >= wanted or not world.pods())


@pytest.mark.parametrize(("rollout", "pods_left"), [({}, 1), ({"drainSeconds": 5}, 0)])
async def test_only_an_explicit_limit_ends_the_wait(monkeypatch, rollout, pods_left):
    async with operated(SizedWorld(), monkeypatch) as world:
        await world.start(shards=[group("a", 2000)], rollout=rollout)
        for address, seen in world.coordinators.items():
            world.coordinators[address] = seen.model_copy(update={"requests": 1})
        world.objects[KIND, NAME]["spec"] = world.objects[KIND, NAME]["spec"] | {"replicas": 0}
        world.manager.wake(NAME)
        await until(lambda: not any(seen.routing.open for seen in world.coordinators.values()))

        await some_reconciles(world)
        monkeypatch.setattr(replica_drain, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 1000))
        await some_reconciles(world)
        assert len(world.pods()) == pods_left


async def test_an_idle_replica_goes_though_its_coordinator_stays_ready(monkeypatch):
    async def route(peer, routing):
        peer._change(routing=routing)

    async with operated(SizedWorld(), monkeypatch) as world:
        await world.start(shards=[group("a", 2000)])
        monkeypatch.setattr(FakeConnection, "route", route)
        world.objects[KIND, NAME]["spec"] = world.objects[KIND, NAME]["spec"] | {"replicas": 0}
        world.manager.wake(NAME)
        await until(lambda: not any(seen.routing.open for seen in world.coordinators.values()))

        await some_reconciles(world)
        assert world.pods()
        monkeypatch.setattr(replica_drain, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 1000))
        await some_reconciles(world)
        assert not world.pods()
