"""Plays the scheduler and the kubelets for one namespace: each pod gets a loopback address and a stand-in."""

import asyncio
import base64
import contextlib
import itertools
import os
from datetime import UTC, datetime
from functools import partial

import grpc
from aiohttp import web

from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.quantity import parse_bytes
from layerline.rpc import tls
from layerline.rpc.channels import OPTIONS, listen
from layerline.rpc.ports import CONTROL_PORT, SHARD_PORT, SOURCE_PORT
from layerline.sources.status import STATUS_PATH
from layerline_operator.kube.cluster_ref import CLUSTER_LABEL, ROLE_LABEL
from operator_scale_fake_pods import Coordinator, Shard, source_status

_NODES = 100
_numbers = itertools.count()


class Kubelet:
    """`gate(resource, role, method)` is awaited before a stand-in answers."""

    def __init__(self, api, namespace, gate):
        self._api, self._gate = api, gate
        self._path = f"/api/v1/namespaces/{namespace}"

    async def run(self):
        deleted = {}  # an event for each pod
        async with asyncio.TaskGroup() as pods:
            async for _, pod in self._api.watch(f"{self._path}/pods"):
                name = pod["metadata"]["name"]
                if name not in deleted:
                    deleted[name] = asyncio.Event()
                    pods.create_task(self._run_pod(pod, deleted[name]))
                if "deletionTimestamp" in pod["metadata"]:
                    deleted[name].set()

    async def _run_pod(self, pod, deleted):
        name, number = pod["metadata"]["name"], next(_numbers)
        # A range of this process's own, since the ports are fixed.
        ip, path = (
            f"127.{16 + os.getpid() % 200}.{number // 250}.{1 + number % 250}",
            f"{self._path}/pods/{name}",
        )
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": f"node-{number % _NODES}"}}
        await self._api.call("POST", f"{path}/binding", binding)
        async with self._serving(pod, ip, number):
            await self._api.call("PATCH", f"{path}/status", {"status": _running(pod, ip)})
            await deleted.wait()
        await self._api.call("DELETE", f"{path}?gracePeriodSeconds=0")

    @contextlib.asynccontextmanager
    async def _serving(self, pod, ip, number):
        labels = pod["metadata"]["labels"]
        gate = partial(self._gate, labels[CLUSTER_LABEL], role := labels[ROLE_LABEL])
        if role == "source":
            async with _source(ip, gate, await self._mounted_certificates(pod)):
                yield
            return
        server = grpc.aio.server(options=OPTIONS)
        if role == "shard":
            memory = parse_bytes(pod["spec"]["containers"][0]["resources"]["limits"]["memory"])
            services.add_ShardServicer_to_server(Shard(gate, ip, memory, 1 + number % 7 / 4), server)
        else:
            services.add_CoordinatorServicer_to_server(Coordinator(gate), server)
        certificates = await self._mounted_certificates(pod)
        tls.use_in_task(lambda: certificates)
        listen(server, ip, SHARD_PORT if role == "shard" else CONTROL_PORT)
        await server.start()
        try:
            yield
        finally:
            await server.stop(None)

    async def _mounted_certificates(self, pod):
        [name] = [volume["secret"]["secretName"] for volume in pod["spec"]["volumes"] if "secret" in volume]
        data = (await self._api.call("GET", f"{self._path}/secrets/{name}"))["data"]
        authorities, own, key = (
            base64.b64decode(data[file]).decode() for file in ("ca.crt", "tls.crt", "tls.key")
        )
        return tls.Certificates(authorities=authorities, certificate=own, key=key)


@contextlib.asynccontextmanager
async def _source(ip, gate, certificates):
    async def answer(request):
        await gate("Status")
        return web.Response(text=source_status(f"mtls://{ip}:{SOURCE_PORT}/model").model_dump_json())

    app = web.Application()
    app.router.add_get(STATUS_PATH, answer)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, ip, SOURCE_PORT, ssl_context=tls.context_for(certificates, server=True)).start()
    try:
        yield
    finally:
        await runner.cleanup()


def _running(pod, ip):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    containers = [
        {"name": c["name"], "image": c["image"], "imageID": "", "restartCount": 0}
        | {"ready": True, "started": True, "state": {"running": {"startedAt": now}}}
        for c in pod["spec"]["containers"]
    ]
    kinds = ("PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready")
    return {
        "phase": "Running",
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "startTime": now,
        "conditions": [{"type": kind, "status": "True", "lastTransitionTime": now} for kind in kinds],
        "containerStatuses": containers,
    }
