"""A real operator over an API server, pods and coordinators that are all in memory."""

import asyncio
import threading
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

from layerline.errors import UNREACHABLE, LayerlineError
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.links import Survey
from layerline.protocol.plan import shards_in
from layerline.rpc.clients import CoordinatorClient, ShardClient
from layerline.sources.status import SourceStatus
from layerline.spec.cluster import GROUP, KIND, VERSION
from layerline_operator.children import coordinator_pods, rollout_check, shard_connections, source_pods
from layerline_operator.controller import reconcile_loop
from layerline_operator.controller.manager import Manager
from layerline_operator.kube.cluster_ref import CLUSTER_LABEL, ROLE_LABEL, ClusterRef
from layerline_operator.manifests.base_pod import OperatorConfig
from support.fake_kube import FakeKube
from support.planning import LOCATION, model, state

TIMEOUT_SECONDS = 60  # Only a failing test waits this long.


class World(FakeKube):
    """A cluster in which a pod runs as soon as it is created, and has its name for an address.

    `hangs` names the kind of call that never returns for a resource called `stuck`. The next call to each
    address in `failing` fails.
    """

    def __init__(self):
        super().__init__()
        self.writes, self.dialled, self.asked, self.open = [], Counter(), Counter(), set()
        self.coordinators = {}
        self.hangs, self.hanging, self.failing = None, threading.Event(), set()
        lease = SimpleNamespace(acquire=_nothing, keep=asyncio.Event().wait, release=_nothing)
        self.manager = Manager(self, lease, OperatorConfig(operator="operator", shard="shard"))

    def add(self, name):
        self.objects[KIND, name] = {
            "apiVersion": f"{GROUP}/{VERSION}",
            "metadata": {"namespace": "team", "name": name, "uid": name, "generation": 1},
            "spec": {"model": {"uri": "hf://some/model"}, "shards": [{"name": "all", "count": 2}]},
        }
        self.manager.add(ClusterRef("team", name, name))

    def is_ready(self, name):
        return self.objects[KIND, name].get("status", {}).get("phase") == "Ready"

    def shards(self):
        return [address for address in self.dialled if "-all-" in address]

    async def reconciles(self, count):
        """Waits until the operator has asked a shard for its state `count` more times."""
        shard = self.shards()[0]
        wanted = self.asked[shard] + count
        await until(lambda: self.asked[shard] >= wanted)

    async def reach(self, what, name):
        if what == self.hangs and name.startswith("stuck"):
            self.hanging.set()
            await asyncio.Event().wait()

    async def select(self, kind, namespace, labels):
        found = await super().select(kind, namespace, labels)
        return [body for body in found if body["metadata"]["labels"][CLUSTER_LABEL] == labels[CLUSTER_LABEL]]

    async def apply(self, body, subresource=""):
        name = body["metadata"]["name"]
        self.writes.append((body["kind"], name))
        await self.reach("the API server", name)
        if subresource:
            self.objects[KIND, name] = self.objects[KIND, name] | {"status": body["status"]}
            return self.objects[KIND, name]
        if body["kind"] == "Pod":
            container = {"name": body["metadata"]["labels"][ROLE_LABEL], "started": True}
            body["status"] = {
                "podIP": name,
                "conditions": [{"type": "Ready", "status": "True"}],
                "containerStatuses": [container | {"state": {"running": {}}}],
            }
        return await super().apply(body)

    create = apply

    async def ask_source(self, pod, headers=None):
        await self.reach("a source", pod.name)
        return SourceStatus(location=self.location_of(pod))

    def location_of(self, source):
        return LOCATION

    def profile_of(self, location):
        return model()

    def state_of(self, shard):
        return state(shard, 600)


class FakeConnection:
    """Stands in for the gRPC client of a shard or a coordinator."""

    def __init__(self, world, address):
        self._world, self._address = world, address
        world.dialled[address] += 1
        world.open.add(self)

    async def close(self):
        self._world.open.discard(self)

    async def describe(self, *caller):
        world, address = self._world, self._address
        assert self in world.open
        world.asked[address] += 1
        await world.reach("a shard" if caller else "a coordinator", address)
        if address in world.failing:
            world.failing.remove(address)
            raise LayerlineError(UNREACHABLE, "no answer")
        if caller:
            return world.state_of(address)
        blank = dict.fromkeys(("directive", "plan", "changing_to", "problem"))
        return world.coordinators.setdefault(
            address, CoordinatorState(phase="Idle", epoch=0, device_plans=True, **blank)
        )

    async def open_model(self, location):
        return self._world.profile_of(location)

    async def survey_from(self, origin, addresses):
        return Survey(links={})

    async def route(self, routing):
        self._change(routing=routing)
        pod = self._world.objects["Pod", self._address.partition(":")[0]]
        pod["status"]["conditions"] = [{"type": "Ready", "status": str(routing.open)}]
        self._world.manager.wake(pod["metadata"]["labels"][CLUSTER_LABEL])

    async def apply(self, directive):
        directive = directive.upgrade.directive if directive.upgrade else directive
        whole = all(("Pod", shard.name) in self._world.objects for shard in shards_in(directive.plan.stages))
        self._change(phase="Serving" if whole else "Interrupted", directive=directive, plan=directive.plan)

    async def hand_over(self, successor):
        self._change(phase="HandedOver")

    async def check(self, check):
        pass

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()

    def _change(self, **fields):
        states = self._world.coordinators
        states[self._address] = states[self._address].model_copy(update=fields)


async def _nothing():
    pass


async def until(check):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not check():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def operated(world, monkeypatch):
    """Runs the world's operator, with almost no pause between its reconciles."""
    for module, client in (
        (shard_connections, ShardClient),
        (coordinator_pods, CoordinatorClient),
        (rollout_check, CoordinatorClient),
    ):
        monkeypatch.setattr(module, client.__name__, lambda address: FakeConnection(world, address))
    monkeypatch.setattr(source_pods, "ask_source", world.ask_source)
    for name, value in (("_PAUSE_SECONDS", {}), ("_RESTING_SECONDS", 0.005), ("_LEAST_PAUSE_SECONDS", 0)):
        monkeypatch.setattr(reconcile_loop, name, value)
    running = asyncio.create_task(world.manager.run())
    try:
        yield world
    finally:
        running.cancel()
        await asyncio.wait([running])
