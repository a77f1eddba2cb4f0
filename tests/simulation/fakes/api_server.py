"""A Kubernetes API server in memory, with the interface of the operator's `KubeClient`."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from layerline_operator.kube.client import ApiDown, ApiRefusal
from simulation.clock import now
from simulation.fakes.network import LATENCY
from simulation.fakes.process import current_process

API_SERVER = "api-server"  # This name stands for it in a network partition.
# A flaky server draws one of these for each call. Most calls must succeed, or no reconcile would get far.
_MISHAPS = ("request lost", "conflict", "conflict", "reply lost", "reply lost", *[None] * 7)
_START = datetime(2030, 1, 1, tzinfo=UTC)


class FakeApiServer:
    """Stores the objects of one namespace, and tells its watchers of every change.

    The operator calls the coroutines, which take time and can fail. The kubelet and the tests call the plain
    methods. A stored object is replaced and never changed, so readers need no copies.
    """

    name, silent = API_SERVER, False

    def __init__(self, network, rng):
        self.objects = {}  # The keys are pairs of a kind and a name.
        self.watchers = []  # Each is called with an object and with whether that was removed.
        self.version = 0  # This is the latest resourceVersion, and so the number of writes.
        self.flaky_until = 0.0  # Until this time, some of the operator's calls fail.
        self._network, self._random = network, rng

    async def get(self, kind, namespace, name):
        async with self._round_trip():
            return self.objects.get((kind, name))

    async def select(self, kind, namespace, labels, not_older_than=None):
        async with self._round_trip():
            return [body for body in self.list(kind) if labels.items() <= body["metadata"]["labels"].items()]

    async def create(self, body):
        async with self._round_trip(writing=True):
            if _key(body) in self.objects:
                raise ApiRefusal(HTTPStatus.CONFLICT, f"{_key(body)} already exists")
            return self.put(body)

    async def dry_run(self, body):
        async with self._round_trip():
            return body

    async def apply(self, body, subresource=""):
        async with self._round_trip(writing=True):
            return self.put(self.objects[_key(body)] | {"status": body["status"]} if subresource else body)

    async def delete(self, kind, namespace, name, grace_seconds=None):
        async with self._round_trip(writing=True):
            if kind == "Pod":
                self.delete_pod(name, grace_seconds)
            else:
                self.remove(kind, name)

    def list(self, kind):
        return [body for (of_kind, _), body in self.objects.items() if of_kind == kind]

    def put(self, body):
        """Creates or replaces an object, and returns it as it is stored."""
        self.version += 1
        created = self.objects.get(_key(body), body)["metadata"].get("creationTimestamp") or _timestamp()
        metadata = body["metadata"] | {"creationTimestamp": created, "resourceVersion": str(self.version)}
        stored = self.objects[_key(body)] = body | {"metadata": metadata}
        self._notify(stored, removed=False)
        return stored

    def remove(self, kind, name):
        if body := self.objects.pop((kind, name), None):
            self.version += 1
            metadata = body["metadata"] | {"resourceVersion": str(self.version)}
            self._notify(body | {"metadata": metadata}, removed=True)

    def delete_pod(self, name, grace_seconds=None):
        """Marks a pod for its kubelet to stop. A later call can only shorten the grace period."""
        if not (pod := self.objects.get(("Pod", name))):
            return
        metadata, spec = pod["metadata"], pod["spec"]
        grace = spec["terminationGracePeriodSeconds"] if grace_seconds is None else grace_seconds
        if not grace or "nodeName" not in spec or pod["status"]["phase"] == "Succeeded":
            self.remove("Pod", name)
        elif grace < metadata.get("deletionGracePeriodSeconds", grace + 1):
            marks = {"deletionTimestamp": _timestamp(grace), "deletionGracePeriodSeconds": grace}
            self.put(pod | {"metadata": metadata | marks})

    def _notify(self, body, removed):
        for watcher in list(self.watchers):
            watcher(body, removed)

    @asynccontextmanager
    async def _round_trip(self, *, writing=False):
        """Takes time both ways, so that an operator can die after a write that it never hears of."""
        await asyncio.sleep(LATENCY)
        mishap = self._random.choice(_MISHAPS) if now() < self.flaky_until else None
        if mishap == "request lost" or not self._network.carries(current_process.get(), self):
            raise ApiDown("the API server does not answer")
        if mishap == "conflict" and writing:
            raise ApiRefusal(HTTPStatus.CONFLICT, "the object has been modified; please try again")
        yield
        await asyncio.sleep(LATENCY)
        if mishap == "reply lost" and writing:
            raise ApiDown("the API server took the write, but its reply was lost")


def _key(body):
    return body["kind"], body["metadata"]["name"]


def _timestamp(seconds_ahead=0):
    """Returns a time with microseconds, unlike a real server, so that pods sort by their creation."""
    return (_START + timedelta(seconds=now() + seconds_ahead)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
