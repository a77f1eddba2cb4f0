"""An API server that only stores what it is given."""

from layerline_operator.children.client import ChildClient
from layerline_operator.kube.cluster_ref import ClusterRef

CLUSTER = ClusterRef("team", "smol", "uid-1")


class FakeKube:
    """Has the methods of `KubeClient` over a dictionary. `children` is a real `ChildClient` on top of it."""

    def __init__(self):
        self.objects = {}
        self.graces = {}  # This has the grace period with which each name was deleted.
        self.children = ChildClient(self, CLUSTER)

    async def get(self, kind, namespace, name):
        return self.objects.get((kind, name))

    async def select(self, kind, namespace, labels):
        return [body for (of_kind, _), body in self.objects.items() if of_kind == kind]

    async def apply(self, body):
        self.objects[body["kind"], body["metadata"]["name"]] = body
        return body

    create = apply

    async def dry_run(self, body):
        return body

    async def delete(self, kind, namespace, name, grace_seconds=None):
        self.graces[name] = grace_seconds
        self.objects.pop((kind, name), None)
