"""The scheduler and the kubelets of all nodes, which turn the API server's pods into simulated processes."""

import asyncio
from dataclasses import dataclass

from layerline.rpc.ports import CONTROL_PORT, SHARD_PORT, SOURCE_PORT
from layerline_operator.kube.cluster_ref import GROUP_LABEL, REPLICA_LABEL, ROLE_LABEL
from simulation.clock import later
from simulation.fakes.coordinator import CoordinatorProcess
from simulation.fakes.process import Process
from simulation.fakes.shard import ShardProcess
from simulation.fakes.source import SourceProcess

MISSING_IMAGE, CRASHING_IMAGE = "missing", "crashing"
_PROCESSES = {"shard": ShardProcess, "coordinator": CoordinatorProcess, "source": SourceProcess}
_PORTS = {"shard": SHARD_PORT, "coordinator": CONTROL_PORT, "source": SOURCE_PORT}
_BACK_OFF_SECONDS = 5.0
# After this long a lost node is removed, as a cloud's controller would do, and its pods with it.
_NODE_REMOVAL_SECONDS = 90.0


@dataclass(eq=False)
class Pod:
    """What the kubelet knows of a pod. It outlives the restarts of its process."""

    name: str
    role: str
    group: str
    replica: int
    container: dict
    node: str | None = None
    process: Process | None = None  # It is None until the container first starts.
    ready: bool = False
    leaving: bool = False
    restarts: int = 0
    oom_kills: int = 0
    last_exit: dict | None = None
    slowdown: float = 1.0
    faulted: bool = False  # A fault has struck it, so its clients may rightly lose their connections.
    saved_directive: object = None  # This stands for a coordinator's state file.

    @property
    def ip(self):
        """A name that is reserved never to resolve, so that no real client could reach anything by it."""
        return f"{self.name}.invalid"

    @property
    def address(self):
        return f"{self.ip}:{_PORTS[self.role]}"

    @property
    def running(self):
        return self.process is not None and self.process.alive and not self.process.silent

    def __repr__(self):
        return self.name


class FakeKubelet:
    """Schedules pods, starts, probes, restarts and stops their processes, and reports their status."""

    def __init__(self, cluster, num_nodes):
        self.pods = {}  # The keys are names, in the order of creation.
        self.nodes = [f"node-{number}" for number in range(num_nodes)]
        self.has_room = True  # While it is false, new shard pods are unschedulable.
        self._cluster, self._api = cluster, cluster.api
        self._tasks = {}  # Each pod has one task, which either runs it or stops it.
        self._api.watchers.append(self._on_change)

    def crash(self, pod, restart_after, reason="Error"):
        """Kills a pod's process, and starts another after the given seconds."""
        pod.faulted = True
        self._exit(pod, reason)
        if not pod.leaving:
            self._replace_task(pod, self._run(pod, restart_after))

    def force_delete(self, pod):
        """Removes a pod and kills its process at once."""
        pod.faulted = True
        self._api.delete_pod(pod.name, grace_seconds=0)

    def evict(self, pod):
        """Deletes a pod gracefully, as a node drain does. Returns False if its budget forbids that."""
        (budget,) = self._api.list("PodDisruptionBudget")
        healthy = sum(other.ready and not other.leaving for other in self.pods.values())
        allowed = pod.role == "source" or not pod.ready or healthy > budget["spec"]["minAvailable"]
        if allowed:
            self._api.delete_pod(pod.name)
        return allowed

    def lose_node(self, node):
        """Turns a node off for good and adds an empty one. The status of its pods stays as it was."""
        self.nodes[self.nodes.index(node)] += "-new"
        for pod in [pod for pod in self.pods.values() if pod.node == node]:
            pod.faulted = True
            if pod.process:
                pod.process.silent = True
            self._forget(pod)
            later(_NODE_REMOVAL_SECONDS, self._api.remove, "Pod", pod.name)

    def _on_change(self, body, removed):
        if body["kind"] != "Pod":
            return
        metadata, labels = body["metadata"], body["metadata"]["labels"]
        pod = self.pods.get(metadata["name"])
        if pod and removed:
            self._forget(pod)
        elif pod and "deletionTimestamp" in metadata and not pod.leaving:
            pod.leaving = True
            self._replace_task(pod, self._stop(pod))
        elif not (pod or removed or "status" in body):
            replica, container = int(labels.get(REPLICA_LABEL, 0)), body["spec"]["containers"][0]
            pod = Pod(metadata["name"], labels[ROLE_LABEL], labels[GROUP_LABEL], replica, container)
            self.pods[pod.name] = pod
            self._replace_task(pod, self._admit(pod, body["spec"].get("nodeName")))
        if pod and not removed and (grace := metadata.get("deletionGracePeriodSeconds")):
            later(grace, self._end_grace_period, pod)

    async def _admit(self, pod, node):
        if pod.role == "shard" and not self.has_room:
            message = f"0/{len(self.nodes)} nodes are available: Insufficient memory."
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
            self._put_status(pod, {"phase": "Pending", "conditions": [condition | {"message": message}]})
            while not self.has_room:
                await asyncio.sleep(0.5)
        pod.node = node if node in self.nodes else min(self.nodes, key=lambda node: self._load(node, pod))
        if pod.container["image"] == MISSING_IMAGE:
            self._report(pod, waiting="ImagePullBackOff")
        elif pod.role == "puller":
            self._report(pod)
            await asyncio.sleep(1)
            self._put_status(pod, {"phase": "Succeeded"})
        else:
            self._report(pod)
            await self._run(pod, self._cluster.random.uniform(0.5, 6 if pod.role == "shard" else 1.5))

    def _load(self, node, pod):
        """Counts the pod's like on a node, over which its topology spread constraint would spread it."""
        there = [other for other in self.pods.values() if other.node == node and other.role == pod.role]
        return sum(other.replica == pod.replica for other in there), len(there)

    async def _run(self, pod, delay):
        """Starts the pod's container after the delay, and then probes its readiness."""
        await asyncio.sleep(delay)
        while pod.container["image"] == CRASHING_IMAGE:
            self._exit(pod, "Error")
            await asyncio.sleep(_BACK_OFF_SECONDS)
            pod.restarts += 1
        pod.restarts += pod.process is not None
        pod.process = self._cluster.network.hosts[pod.address] = _PROCESSES[pod.role](self._cluster, pod)
        self._report(pod)
        while probe := pod.container.get("readinessProbe"):
            await asyncio.sleep(probe["periodSeconds"])
            if pod.running and pod.ready != pod.process.ready:
                pod.ready = pod.process.ready
                self._report(pod)

    async def _stop(self, pod):
        if pod.process and pod.process.alive:
            await asyncio.wait([pod.process.spawn(pod.process.terminate())])
        self._api.remove("Pod", pod.name)

    def _end_grace_period(self, pod):
        if pod.name in self.pods:
            self._api.remove("Pod", pod.name)

    def _exit(self, pod, reason):
        if pod.process:
            pod.process.kill()
        pod.ready = False
        pod.oom_kills += reason == "OOMKilled"
        pod.last_exit = {"reason": reason, "exitCode": 137, "containerID": f"{pod.name}-{pod.restarts}"}
        self._report(pod, waiting="CrashLoopBackOff")

    def _forget(self, pod):
        del self.pods[pod.name]
        self._tasks.pop(pod).cancel()
        if pod.process:
            pod.process.kill()

    def _replace_task(self, pod, coroutine):
        if pod in self._tasks:
            self._tasks[pod].cancel()
        self._tasks[pod] = self._cluster.spawn(coroutine)

    def _report(self, pod, waiting="ContainerCreating"):
        started = pod.process is not None and pod.process.alive
        container = {
            "name": pod.role,
            "image": pod.container["image"],
            "started": started,
            "restartCount": pod.restarts,
            "state": {"running": {}} if started else {"waiting": {"reason": waiting}},
            "lastState": {"terminated": pod.last_exit} if pod.last_exit else {},
        }
        status = {
            "phase": "Running" if pod.process else "Pending",
            "startTime": "",
            "conditions": [{"type": "Ready", "status": str(pod.ready)}],
            "containerStatuses": [container],
        }
        self._put_status(pod, status | ({"podIP": pod.ip} if pod.process else {}))

    def _put_status(self, pod, status):
        body = self._api.objects["Pod", pod.name]
        spec = body["spec"] | ({"nodeName": pod.node} if pod.node else {})
        self._api.put(body | {"spec": spec, "status": status})
