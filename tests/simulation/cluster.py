"""A simulated Kubernetes cluster with one InferenceCluster, and the ways to edit and observe that."""

import asyncio
import random
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial

from layerline.control.report import Report
from layerline.models.profile import ModelProfile
from layerline.protocol.plan import shards_in
from layerline.spec.cluster import GROUP, KIND, VERSION
from simulation import clock
from simulation.clients import Clients
from simulation.fakes import model
from simulation.fakes.api_server import FakeApiServer
from simulation.fakes.kubelet import FakeKubelet
from simulation.fakes.network import Network
from simulation.fakes.operator import RESOURCE, OperatorProcess
from simulation.fakes.seams import faked
from simulation.fakes.shard import MemoryPool
from simulation.invariants import Invariants

_CONVERGENCE_SECONDS = 300
_DEFAULT_SPEC = {
    "limits": {"maxStepTokens": 32},
    "rollout": {"progressDeadlineSeconds": 30},
    "rebalance": {"minSamples": 20, "cooldownSeconds": 5},
}


@dataclass
class ClusterConfig:
    """The first spec of the resource, without its model, and the machines that it runs on."""

    spec: dict
    profile: ModelProfile = field(default_factory=lambda: model.profile(8, 128, 64 << 10))
    num_nodes: int = 3
    speeds: dict = field(default_factory=dict)  # The keys are the names of groups, and the default is 1.
    shared_memory: int | None = None  # If it is set, all shards draw on these bytes, as in local mode.
    overlaps: bool = False  # A shard with every layer takes a step before the last one's tokens are back.
    mixed_releases: bool = False  # A third of the shards' processes keep no sequence slots.


def shard_group(name, count, memory, **fields):
    """Returns an entry of `spec.shards`."""
    return {"name": name, "count": count, "resources": {"limits": {"memory": str(memory)}}, **fields}


def simulate(config, scenario, seed=0):
    """Runs `scenario(cluster)` from the first Ready. A failed check in any task ends it and is raised."""

    async def run(cluster):
        await cluster.until_ready()
        result = await scenario(cluster)
        if not cluster.outcome.done():
            cluster.outcome.set_result(result)

    async def main():
        with faked(seed):
            cluster = SimulatedCluster(config, seed)
            cluster.spawn(run(cluster))
            try:
                return await cluster.outcome
            finally:
                cluster.outcome.cancel()
                while others := asyncio.all_tasks() - {asyncio.current_task()}:
                    for task in others:
                        task.cancel()
                    await asyncio.wait(others)

    return clock.run(main())


class SimulatedCluster:
    """Holds the fake Kubernetes, the operator and the clients, and what has been observed of them."""

    def __init__(self, config, seed):
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(
            lambda _, context: self.fail(context.get("exception") or AssertionError(context["message"]))
        )
        self.config, self.random = config, random.Random(seed)
        self.outcome = loop.create_future()
        self.log = []  # It has pairs of a time and what happened then.
        self._tasks = set()

        self.versions = {}  # These are all that have been published, by their content.
        self.offline = set()  # No source can read the versions that have these contents.
        self.disk_seconds = 0.05  # Loading a prefetched layer takes this long.
        self.shared_memory = MemoryPool("host", config.shared_memory) if config.shared_memory else None
        self.tp_groups = {}  # The keys are their rendezvous addresses.

        self.report = Report("Pending")  # This is the latest of any replica's control loop.
        self.loads, self.reloads = [], []  # Both have pairs of a pod and a layer.
        self.num_reports = self.num_recompute_steps = self.num_tokens_ahead = 0

        self.network = Network()
        self.api = FakeApiServer(self.network, self.random)
        self.api.watchers.append(self._log_event)
        self.kubelet = FakeKubelet(self, config.num_nodes)
        self.invariants = Invariants(self)
        self.api.watchers.append(partial(self._check, self.invariants.check_write))
        self.clients = Clients(self)
        metadata = {"namespace": RESOURCE.namespace, "name": RESOURCE.name, "uid": RESOURCE.uid}
        resource = {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": KIND,
            "metadata": metadata | {"generation": 0},
        }
        self.api.put(resource | {"spec": _merged(_DEFAULT_SPEC, config.spec)})
        self.first_version = self.publish()
        self.operator, self._operator_start = OperatorProcess(self), None

    def spawn(self, coroutine):
        """Runs the coroutine outside all processes. An exception fails the simulation."""
        return self.watch(asyncio.create_task(coroutine, context=Context()))

    def watch(self, task):
        """Returns the task, whose exception will now fail the simulation."""

        def done(_):
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self.fail(task.exception())

        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    def fail(self, error):
        """Ends the run with this error, and adds the end of the log to it."""
        if not self.outcome.done():
            error.add_note("\n".join(f"{time:9.3f} {what}" for time, what in self.log[-60:]))
            self.outcome.set_exception(error)

    def note(self, what):
        """Adds a line to the log, which a failure shows."""
        self.log.append((round(clock.now(), 3), what))

    def note_report(self, report):
        self.report = report
        self.num_reports += 1
        self._check(self.invariants.check_report, report)

    def note_directive(self, pod, directive):
        plan, upgrade = directive.plan, directive.upgrade
        stages = " ".join(f"{stage.display_name}:{stage.layers}" for stage in plan.stages)
        towards = upgrade and (upgrade.directive.plan.split, bool(upgrade.sharing))
        self.note(f"{pod} gets {plan.model.revision} {stages}, {plan.sizing}, {directive.vacate} {towards}")
        self._check(self.invariants.check_directive, pod.replica, directive)

    def edit(self, **patch):
        """Changes the spec by a JSON merge patch."""
        resource = self._resource
        if (spec := _merged(resource["spec"], patch)) != resource["spec"]:
            self.note(f"edit {patch}")
            metadata = resource["metadata"] | {"generation": resource["metadata"]["generation"] + 1}
            self.api.put(resource | {"metadata": metadata, "spec": spec})

    def edit_group(self, name, **patch):
        """Changes one entry of `spec.shards` by a JSON merge patch."""
        self.edit(shards=[_merged(g, patch) if g["name"] == name else g for g in self.spec["shards"]])

    def publish(self, profile=None, flaw=""):
        """Makes a new version of the model, edits the spec to name it, and returns it."""
        version = model.ModelVersion(len(self.versions), profile or self.config.profile, flaw)
        self.versions[version.content] = version
        self.note(f"version {version.number} has {len(version.profile.layers)} layers {flaw}")
        self.request_version(version)
        return version

    def request_version(self, version):
        """Edits the spec to name a version that has been published."""
        self.edit(model={"uri": version.uri}, parallelism={"tensor": version.profile.ranks})

    def set_image(self, role, image):
        """Sets the image of the coordinator or of all shards. None goes back to the operator's default."""
        patch = {"podTemplate": image and {"spec": {"containers": [{"name": role, "image": image}]}}}
        if role == "coordinator":
            self.edit(coordinator=patch)
        else:
            self.edit(shards=[_merged(group, patch) for group in self.spec["shards"]])

    def image(self, role):
        """Returns what `set_image` has set."""
        placement = self.spec.get("coordinator", {}) if role == "coordinator" else self.spec["shards"][0]
        return (
            placement["podTemplate"]["spec"]["containers"][0]["image"] if "podTemplate" in placement else None
        )

    async def send_directive(self, directive):
        """Gives `coordinator` a directive that the operator has not made."""
        await self.coordinator_pod.process.create_task(self.coordinator.apply(directive))

    def restart_operator(self, after):
        """Kills the operator wherever it is, and starts another after the given seconds."""

        def start():
            self.operator = OperatorProcess(self)

        if self.operator.alive:
            self.operator.kill()
        else:
            self._operator_start.cancel()
        self._operator_start = clock.later(after, start)

    @property
    def spec(self):
        return self._resource["spec"]

    @property
    def status(self):
        return self._resource.get("status", {})

    @property
    def phase(self):
        """The resource's phase, or None until the operator has seen the latest edit."""
        seen = self.status.get("observedGeneration") == self._resource["metadata"]["generation"]
        return self.status["phase"] if seen else None

    @property
    def rollout_phase(self):
        """The latest rollout's phase, or None while the status is stale or the operator is halted."""
        return self.phase and self.status.get("rollout", {}).get("phase")

    @property
    def rollout_number(self):
        return self.status.get("rollout", {}).get("number")

    @property
    def requested_version(self):
        return next(version for version in self.versions.values() if version.uri == self.spec["model"]["uri"])

    @property
    def event_reasons(self):
        return [event["reason"] for event in self.api.list("Event")]

    def condition(self, kind):
        """Returns the status condition of this type, or None."""
        return next((c for c in self.status.get("conditions", ()) if c["type"] == kind), None)

    def stored_state(self):
        """Returns what the operator keeps in its ConfigMaps."""
        return [body["data"] for body in self.api.list("ConfigMap")]

    def version_of(self, revision):
        """Returns the version that a revision names, whatever options the revision adds to it."""
        return self.versions[revision.partition("+")[0]]

    def pods(self, role="shard", replica=None):
        """Returns the pods of a role that are on live nodes or wait for one, oldest first."""
        return [p for p in self.kubelet.pods.values() if p.role == role and replica in (None, p.replica)]

    @property
    def coordinator_pod(self):
        """The oldest coordinator pod, which in most tests is the only one."""
        return self.pods("coordinator")[0]

    @property
    def coordinator(self):
        return self.coordinator_pod.process.coordinator

    @property
    def state(self):
        return self.coordinator.describe()

    @property
    def stages(self):
        """The pods that serve under `coordinator`, in the order of the pipeline."""
        plan, pods = self.state.plan or self.state.directive.plan, self.kubelet.pods
        return [pods[shard.name] for shard in shards_in(plan.stages) if shard.name in pods]

    @property
    def split(self):
        """The pod and the number of layers of each stage."""
        stages = self.state.plan.stages
        return [(pod, len(stage.layers.indices)) for pod, stage in zip(self.stages, stages, strict=True)]

    async def until(self, condition, what):
        """Waits for the condition. If it does not come, the run fails with "it never" and `what`."""
        deadline = clock.now() + _CONVERGENCE_SECONDS
        while not condition():
            assert clock.now() < deadline, f"it never {what}: {self.condition('Ready')}"
            await asyncio.sleep(0.25)

    async def until_reported(self, condition, what):
        """Waits for the condition, but first for a whole reconcile that began after this call."""
        wanted = self.num_reports + 2 * self.status.get("replicas", 1) + 1
        await self.until(lambda: self.num_reports >= wanted, "reconciles")
        await self.until(condition, what)

    async def until_ready(self):
        await self.until_reported(lambda: self.phase == "Ready", "turns Ready")

    @property
    def _resource(self):
        return self.api.objects[KIND, RESOURCE.name]

    def _check(self, check, *arguments):
        """The operator would catch an exception and report it as its own fault, so it is not raised there."""
        try:
            check(*arguments)
        except AssertionError as error:
            self.fail(error)

    def _log_event(self, body, _):
        if body["kind"] == "Event":
            self.note(f"{body['reason']}: {body['message']}")


def _merged(document, patch):
    """Returns the document after a JSON merge patch, in which None removes a key."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(document) if isinstance(document, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merged(merged.get(key), value)
    return merged
