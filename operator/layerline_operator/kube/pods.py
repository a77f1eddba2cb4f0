"""Reduces a pod from the API server to the facts that the operator decides by."""

from dataclasses import dataclass

from layerline.errors import DEVICE_FULL_EXIT, Problem
from layerline.rpc.channels import join_address
from layerline.spec.pod_resources import ShardResources, shard_resources
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import (
    AVOIDS_ANNOTATION,
    GROUP_LABEL,
    REPLICA_LABEL,
    ROLE_LABEL,
    SOURCE_TLS_ANNOTATION,
    TEMPLATE_ANNOTATION,
)
from layerline_operator.kube.key_secrets import KeySecret, mounted_secrets

UNSCHEDULABLE = "Unschedulable"
# A deletion with this grace period both kills a frozen process and marks the pod as written off.
WRITE_OFF_SECONDS = 1

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_CRASHES_IN_A_LOOP = 2


@dataclass(frozen=True)
class Pod:
    """A snapshot of one of a resource's pods. Two snapshots are equal only if nothing in them has changed."""

    name: str
    role: str = "shard"
    group: str = ""
    replica: int = 0
    version: str = ""  # This is the version of its `PodTemplate`.
    image: str = ""
    created: str = ""
    node: str | None = None
    ip: str | None = None
    acknowledged: bool = False  # Its node's kubelet has taken it on.
    started: bool = False  # Its container runs and listens, as far as the API server knows.
    ready: bool = False
    restarts: int = 0
    oom_kills: frozenset[str] = frozenset()  # These are container ids. The API shows only the last two.
    leaving: bool = False  # It is terminating.
    # It was deleted without grace. Nothing waits for it, though on a lost node it stays listed.
    written_off: bool = False
    ended: bool = False  # It will never run again, for example because the kubelet evicted or refused it.
    avoids_nodes: bool = False  # It was created with an affinity that excludes suspect nodes.
    pinned: bool = False  # It is a source that was told which revision to serve.
    key_secrets: tuple[KeySecret, ...] = ()  # These are the Secrets that a coordinator has mounted.
    source_tls: bool = False  # It was created to serve or read a model under mutual TLS.
    resources: ShardResources = ShardResources()  # noqa: RUF009  (it is frozen)
    problem: Problem | None = None

    def address(self, port: int) -> str | None:
        return join_address(self.ip, port) if self.ip else None

    @property
    def unschedulable(self) -> bool:
        return self.problem is not None and self.problem.reason == UNSCHEDULABLE

    @property
    def lacks_room(self) -> bool:
        """Whether it is unschedulable for want of resources, which another pod's deletion may free."""
        return self.unschedulable and self.problem is not None and "Insufficient" in self.problem.message


def read_pod(body: Document) -> Pod:
    metadata, status = body["metadata"], body.get("status", {})
    labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
    role, replica = labels.get(ROLE_LABEL, ""), labels.get(REPLICA_LABEL, "")
    container: Document = next((c for c in status.get("containerStatuses", ()) if c["name"] == role), {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    leaving = "deletionTimestamp" in metadata
    return Pod(
        name=metadata["name"],
        role=role,
        group=labels.get(GROUP_LABEL, ""),
        replica=int(replica) if replica.isdecimal() else 0,
        version=annotations.get(TEMPLATE_ANNOTATION, ""),
        image=body["spec"]["containers"][0].get("image", ""),
        created=metadata.get("creationTimestamp", ""),
        node=body["spec"].get("nodeName"),
        ip=status.get("podIP"),
        acknowledged="startTime" in status,
        started=bool(container.get("started")) and "running" in container.get("state", {}),
        ready=conditions.get("Ready", {}).get("status") == "True",
        restarts=container.get("restartCount", 0),
        oom_kills=frozenset(
            end.get("containerID", "")
            for end in _terminations(container)
            if end.get("reason") == "OOMKilled" or end.get("exitCode") == DEVICE_FULL_EXIT
        ),
        leaving=leaving,
        written_off=leaving and metadata.get("deletionGracePeriodSeconds", 0) <= WRITE_OFF_SECONDS,
        ended=status.get("phase") in ("Failed", "Succeeded"),
        avoids_nodes=AVOIDS_ANNOTATION in annotations,
        pinned=any(word.startswith("--pinned") for word in body["spec"]["containers"][0].get("args", ())),
        key_secrets=mounted_secrets(body),
        source_tls=SOURCE_TLS_ANNOTATION in annotations,
        resources=shard_resources(body["spec"]),
        problem=_problem(f"pod {metadata['name']}", status, conditions.get("PodScheduled", {})),
    )


def _terminations(container: Document) -> list[Document]:
    states = (container.get("state", {}), container.get("lastState", {}))
    return [state["terminated"] for state in states if "terminated" in state]


def _problem(pod: str, status: Document, scheduled: Document) -> Problem | None:
    """Returns why the pod cannot run, if it cannot.

    The wording stays the same while the kubelet alternates between trying and backing off, so that the status
    is not rewritten each time.
    """
    if status.get("phase") == "Failed":
        why = status.get("message") or status.get("reason") or "its container ended"
        return Problem(reason="PodFailed", message=f"{pod} failed: {why}")
    if scheduled.get("reason") == UNSCHEDULABLE:
        why = scheduled.get("message", "").partition(" preemption:")[0].partition(" no new claims to")[0]
        return Problem(reason=UNSCHEDULABLE, message=f"{pod} cannot be scheduled: {why}")
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting, terminations = container.get("state", {}).get("waiting", {}), _terminations(container)
        if waiting.get("reason") in _PULL_FAILURES:
            message = f"{pod} cannot pull the image {container['image']}; its Events say why"
            return Problem(reason="ImagePullFailed", message=message)
        if waiting.get("reason") in _START_FAILURES:
            return Problem(reason="CannotStart", message=f"{pod} cannot start: {waiting.get('message')}")
        crashing = container.get("restartCount", 0) >= _CRASHES_IN_A_LOOP and not container.get("started")
        if crashing and terminations and terminations[0].get("exitCode"):
            if terminations[0].get("reason") == "OOMKilled":
                message = f"{pod} keeps running out of memory; raise its limit"
                return Problem(reason="OutOfMemory", message=message)
            message = f"{pod} keeps exiting with code {terminations[0]['exitCode']}; its log says why"
            return Problem(reason="CrashLoop", message=message)
    return None
