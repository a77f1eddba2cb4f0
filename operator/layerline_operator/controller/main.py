"""Starts the operator's process: the watches, leader election, the health endpoint and the metrics.

kopf is used only to watch, because its other handlers would add finalizers and annotations to the resources.
"""

import asyncio
import logging
import os
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

import kopf
import uvloop
from kubernetes.aio.config import ConfigException

from layerline.errors import LayerlineError
from layerline.spec.cluster import GROUP, PLURAL, VERSION
from layerline_operator.controller.manager import Manager
from layerline_operator.controller.metrics import serve_metrics
from layerline_operator.controller.process_tuning import tune_process
from layerline_operator.kube.client import KubeClient
from layerline_operator.kube.cluster_ref import CLUSTER_LABEL, ClusterRef
from layerline_operator.kube.leader_election import Lease
from layerline_operator.manifests.base_pod import OperatorConfig

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def run_operator(
    *, namespace: str | None, config: OperatorConfig, health_port: int, metrics_port: int
) -> None:
    """Runs the operator until SIGTERM. It manages `namespace`, or all namespaces if that is None."""
    # These loggers would write a line for every event and every probe.
    for name in ("kopf.objects", "aiohttp.access"):
        logging.getLogger(name).setLevel(logging.WARNING)
    tune_process()
    uvloop.run(_serve(namespace, config, health_port, metrics_port))


async def _serve(namespace: str | None, config: OperatorConfig, health_port: int, metrics_port: int) -> None:
    try:
        # The Lease has a client of its own, so that a renewal never queues behind other calls.
        kube, lease_client = await KubeClient.connect(), await KubeClient.connect()
    except ConfigException as error:
        raise LayerlineError("NoCluster", f"not in a pod, and no usable kubeconfig: {error}") from None
    if _OWN_NAMESPACE.exists():
        config = replace(config, operator_namespace=_OWN_NAMESPACE.read_text().strip())
    lease_namespace = namespace or config.operator_namespace
    # A restarted container has the same name and id, and so takes its lease back at once.
    manager = Manager(
        kube, Lease(lease_client, lease_namespace, f"{socket.gethostname()}-{os.getpid()}"), config
    )
    serve_metrics(metrics_port, manager.resources)
    stop = asyncio.Event()
    leading = asyncio.create_task(manager.run())
    leading.add_done_callback(lambda _: stop.set())
    try:
        await kopf.operator(
            registry=_handlers(manager, stop),
            settings=_settings(),
            standalone=True,
            clusterwide=namespace is None,
            namespaces=[namespace] if namespace else [],
            liveness_endpoint=f"http://0.0.0.0:{health_port}/healthz",
            stop_flag=stop,
        )
    finally:
        leading.cancel()
        await asyncio.wait([leading])
        await kube.close()
        await lease_client.close()
    if not leading.cancelled():
        leading.result()


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # Scanning would need permission to watch CRDs and namespaces.
    settings.watching.label_selectors["pods"] = CLUSTER_LABEL
    settings.watching.server_timeout = 600
    settings.networking.connect_timeout = 10
    return settings


def _handlers(manager: Manager, stop: asyncio.Event) -> kopf.OperatorRegistry:
    """Returns the kopf handlers that pass changes of resources and pods on to the manager."""
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def on_resource(*, event: kopf.RawEvent, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        if event["type"] == "DELETED":
            manager.remove(metadata["uid"])
        else:
            manager.add(ClusterRef(metadata["namespace"], metadata["name"], metadata["uid"]))

    @kopf.on.event("v1", "pods", registry=registry)
    async def on_pod(*, meta: kopf.Meta, **_: Any) -> None:
        for owner in meta.get("ownerReferences", ()):
            manager.wake(owner["uid"], meta["resourceVersion"])

    @kopf.on.cleanup(registry=registry)
    async def on_exit(**_: Any) -> None:
        stop.set()  # Otherwise kopf would wait 5 s for its own task, which is waiting for this flag.
        await manager.stop_reconciling()

    return registry
