"""Runs a shard's process, from probing its device to shutting down on a signal."""

import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from layerline.rpc import tls
from layerline.rpc.health import HealthPort
from layerline_shard.device.probe import Probe
from layerline_shard.server.device_links import DeviceLinks
from layerline_shard.server.device_workers import DeviceWorkers
from layerline_shard.server.grpc_service import ShardServer
from layerline_shard.server.launch_config import LaunchConfig
from layerline_shard.weights.disk_cache.tensor_cache import open_cache

log = logging.getLogger(__name__)
# A step takes the GIL back after every op. With Python's default switch interval of 5 ms, a concurrent load
# would stall it for seconds.
_SWITCH_SECONDS = 0.0002


def run_shard(
    launch: LaunchConfig,
    other_devices: Sequence[str] = (),
    *,
    health_port: int | None = None,
    probe_threads: int | None = None,
    on_listening: Callable[[int], None] = lambda _: None,
) -> NoReturn:
    """Serves as a shard until a signal ends the process, with a device worker for each of `other_devices`.

    After SIGTERM it goes on serving while a coordinator needs it. SIGINT, or a second SIGTERM, ends it at
    once.
    """
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    sys.setswitchinterval(_SWITCH_SECONDS)
    if launch.tls_dir:
        tls.use(launch.tls_dir)
    cache = open_cache(launch.cache_dir, launch.cache_size, launch.cache_keep_free, enabled=launch.cache)
    health = HealthPort(launch.host, health_port) if health_port is not None else None
    device_workers = DeviceWorkers(launch, other_devices)
    probe = Probe(launch.device, backend=launch.backend, threads=probe_threads)
    mailboxes = launch.mailboxes or device_workers.mailboxes
    links = DeviceLinks(mailboxes) if mailboxes else None
    server = ShardServer(probe, launch.host, launch.port, health, cache, device_workers.ports, links)
    capabilities = probe.capabilities
    gc.freeze()  # a full collection over torch's objects would pause a step for 100 ms
    log.info(
        "listening on %s:%d: %s (%s), %g cores",
        launch.host,
        server.port,
        capabilities.device,
        capabilities.instruction_set,
        capabilities.cores,
    )
    on_listening(server.port)
    while not signals or (signals == [signal.SIGTERM] and (server.worker.needed or device_workers.alive)):
        server.worker.stopping = bool(signals)
        device_workers.supervise(stopping=bool(signals))
        time.sleep(0.1)
    server.close()
    # Tearing torch down would take half a second of CPU from the shards that go on serving beside this one.
    os._exit(0)
