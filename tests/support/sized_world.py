"""A world whose shards report what their pods give them, and whose coordinators notice a lost shard."""

from layerline.protocol.plan import shards_in
from layerline.protocol.shard_state import Gpu
from layerline.quantity import parse_bytes
from layerline.spec.cluster import KIND
from layerline_operator.kube.client import ApiRefusal
from layerline_operator.kube.cluster_ref import GROUP_LABEL, ROLE_LABEL
from support.planning import LOCATION, MIB, model, state
from support.world import World, until

NAME = "smol"
NODE_MIB = 16384
PROCESS_MIB = 150
HOST_MIB = 900  # A GPU's process takes this much host memory.
CARDS_MIB = {"tiny": 300, "small": 1024, "large": 4096}  # The keys are the labels of the GPUs' nodes.


def group(name, mib=None, count=1, card=None, **fields):
    limits = ({"memory": f"{mib}Mi"} if mib else {}) | ({"nvidia.com/gpu": 1} if card else {})
    placed = {"nodeSelector": {"card": card}} if card else {}
    return (
        {"name": name, "count": count}
        | ({"resources": {"limits": limits}} if limits else {})
        | placed
        | fields
    )


def layers(count):
    """Returns `spec.model` for a model with this many layers of 100 MiB."""
    return {"uri": f"hf://some/{count}"}


class SizedWorld(World):
    """A world with one resource. `defaults` stands for a LimitRange, and `full` for a quota with no room."""

    def __init__(self):
        super().__init__()
        self.defaults, self.full, self.context = {}, False, 4096
        self.created, self.deleted = [], []

    async def start(self, **spec):
        self.add(NAME)
        self.objects[KIND, NAME]["spec"] = {"model": layers(8)} | spec
        return await self.settled()

    async def edit(self, **fields):
        """Returns the status once the rollout has ended. `created` and `deleted` start afresh."""
        self.created, self.deleted, body = [], [], self.objects[KIND, NAME]
        metadata = body["metadata"] | {"generation": body["metadata"]["generation"] + 1}
        self.objects[KIND, NAME] = body | {"spec": body["spec"] | fields, "metadata": metadata}
        self.manager.wake(NAME)
        return await self.settled()

    async def settled(self):
        def is_settled():
            status, generation = self.status, self.objects[KIND, NAME]["metadata"]["generation"]
            if status.get("observedGeneration") != generation:
                return False
            first_failed = status["phase"] == "Failed" and not status["readyReplicas"] and generation == 1
            return status["phase"] == "Ready" or status["rollout"]["phase"] == "RolledBack" or first_failed

        await until(is_settled)
        return self.status

    @property
    def status(self):
        return self.objects[KIND, NAME].get("status", {})

    def condition(self, kind):
        return next(condition for condition in self.status["conditions"] if condition["type"] == kind)

    def pods(self, role="shard"):
        bodies = [body for (kind, _), body in self.objects.items() if kind == "Pod"]
        return [body for body in bodies if body["metadata"]["labels"][ROLE_LABEL] == role]

    def requests(self):
        """Returns the shard pods' memory requests in MiB, by group."""
        return {pod["metadata"]["labels"][GROUP_LABEL]: _mib(pod, "requests") for pod in self.pods()}

    async def dry_run(self, body):
        if self.full:
            raise ApiRefusal(403, "exceeded quota")
        return self._admitted(body)

    async def create(self, body):
        if body["kind"] == "Pod":
            self.created.append(body["metadata"]["name"])
            body = self._admitted(body)
        return await self.apply(body)

    async def delete(self, kind, namespace, name, grace_seconds=None):
        if kind == "Pod":
            self.deleted.append(name)
        await super().delete(kind, namespace, name, grace_seconds)
        for address, seen in self.coordinators.items():
            if seen.plan and name in [shard.name for shard in shards_in(seen.plan.stages)]:
                self.coordinators[address] = seen.model_copy(update={"phase": "Interrupted"})

    def location_of(self, source):
        uri = self.objects["Pod", source.name]["spec"]["containers"][0]["args"][-1]
        return LOCATION.model_copy(update={"content": uri.rpartition("/")[2]})

    def profile_of(self, location):
        ranks = location.options.tensor_parallel
        whole = model(int(location.content), self.context)
        part = whole.layers[0].model_copy(update={"weight_bytes": 100 * MIB // ranks})
        return whole.model_copy(update={"layers": (part,) * len(whole.layers), "ranks": ranks})

    def state_of(self, shard):
        pod = self.objects["Pod", shard.partition(":")[0]]
        told = any("valueFrom" in variable for variable in pod["spec"]["containers"][0]["env"])
        card = CARDS_MIB.get(pod["spec"]["nodeSelector"].get("card"))
        mib = card or (told and _mib(pod, "requests")) or _mib(pod, "limits") or NODE_MIB
        process = 0 if card else PROCESS_MIB
        blank = state(shard, mib, free=mib - process)
        gpus = {"device": "cuda:0", "gpus": (Gpu(name="card", total_bytes=mib * MIB, free_bytes=mib * MIB),)}
        return blank.model_copy(
            update={
                "memory": blank.memory.model_copy(
                    update={"process": process * MIB, "host_used": bool(card) * HOST_MIB * MIB}
                ),
                "capabilities": blank.capabilities.model_copy(update=gpus if card else {}),
            }
        )

    def _admitted(self, pod):
        container, *others = pod["spec"]["containers"]
        own = container.get("resources", {})
        resources = {
            "limits": self.defaults.get("limits", {}) | own.get("limits", {}),
            "requests": self.defaults.get("requests", {}) | own.get("limits", {}) | own.get("requests", {}),
        }
        return pod | {"spec": pod["spec"] | {"containers": [container | {"resources": resources}, *others]}}


def _mib(pod, kind):
    return parse_bytes(pod["spec"]["containers"][0]["resources"][kind].get("memory", 0)) // MIB
