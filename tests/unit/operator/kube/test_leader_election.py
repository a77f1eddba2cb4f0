"""Two operators contend for the Lease, and never both lead."""

import asyncio
import copy

from layerline_operator.kube.client import ApiDown, ApiRefusal
from layerline_operator.kube.leader_election import Lease

SECONDS = 0.6


class LeaseStore:
    """Stores one object under the API server's optimistic locking."""

    def __init__(self):
        self.lease, self.version = None, 0

    async def get(self, *_):
        seen = copy.deepcopy(self.lease)
        await asyncio.sleep(0)
        return seen

    async def create(self, body):
        if self.lease:
            raise ApiRefusal(409, "exists")
        self._store(body)

    async def replace(self, body):
        if body["metadata"]["resourceVersion"] != self.version:
            raise ApiRefusal(409, "changed")
        self._store(body)

    def _store(self, body):
        self.version += 1
        self.lease = body | {"metadata": {"resourceVersion": self.version}}


class CuttableConnection:
    """Passes calls on to the store until `cut` is set."""

    def __init__(self, store):
        self.store, self.cut = store, False

    def __getattr__(self, name):
        if self.cut:
            raise ApiDown("cut")
        return getattr(self.store, name)


async def test_a_leader_that_is_cut_off_stands_down_before_the_other_takes_over():
    store, history = LeaseStore(), []
    connections = {name: CuttableConnection(store) for name in "ab"}

    async def contend(name):
        lease = Lease(connections[name], "ns", name, SECONDS)
        await lease.acquire()
        history.append(f"{name} leads")
        await lease.keep()
        history.append(f"{name} stands down")

    tasks = [asyncio.create_task(contend(name)) for name in connections]
    await asyncio.sleep(2 * SECONDS)
    assert history == ["a leads"]
    connections["a"].cut = True
    async with asyncio.timeout(30):
        while len(history) < 3:
            await asyncio.sleep(0.01)
    assert history == ["a leads", "a stands down", "b leads"]
    tasks[1].cancel()


async def test_a_released_lease_or_ones_own_is_taken_without_waiting():
    store = LeaseStore()
    async with asyncio.timeout(30):
        await Lease(store, "ns", "a", 3600).acquire()
        restarted, other = Lease(store, "ns", "a", 3600), Lease(store, "ns", "b", 3600)
        await restarted.acquire()
        await other.release()
        assert store.lease["spec"]["holderIdentity"] == "a"
        await restarted.release()
        await other.acquire()
    assert store.lease["spec"]["holderIdentity"] == "b"
