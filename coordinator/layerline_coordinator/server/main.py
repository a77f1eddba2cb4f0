"""Runs the coordinator as a process of its own, which the operator drives."""

import asyncio
import logging
import signal
import time
from pathlib import Path

import grpc

from layerline.errors import LayerlineError
from layerline.protocol.directive import Directive
from layerline.protocol.plan_versions import upgrade_plans
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.record import save_record
from layerline.rpc.channels import OPTIONS, listen
from layerline.rpc.health import HealthPort
from layerline_coordinator.api.keys import Keys
from layerline_coordinator.server.control_service import ControlService
from layerline_coordinator.server.http_server import bind, serving_http
from layerline_coordinator.serving.coordinator import Coordinator

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_REJOIN_SECONDS = 2.0
# After SIGTERM, the process exits once it has had no request for this long. The wait is shorter when a
# successor has taken over.
_IDLE_SECONDS = 20.0
_IDLE_SECONDS_AFTER_HAND_OVER = 3.0


async def run_coordinator(
    host: str,
    port: int,
    control_port: int,
    health_port: int | None,
    state_file: Path | None,
    keys: Keys,
) -> None:
    """Serves until SIGTERM and the idle time after it. SIGINT or a second SIGTERM ends it at once."""

    def remember(directive: Directive) -> None:
        if state_file:
            save_record(state_file, directive)

    if state_file:
        keys.keep_overrides_in(state_file.with_suffix(".keys.json"))
    loop, signals = asyncio.get_running_loop(), list[int]()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.append, number)
    health = HealthPort(host, health_port) if health_port is not None else None
    coordinator = Coordinator(remember)
    control = grpc.aio.server(options=OPTIONS)
    services.add_CoordinatorServicer_to_server(ControlService(coordinator, keys), control)
    listen(control, host, control_port)

    async with serving_http(coordinator, bind(host, port), keys):
        await control.start()
        rejoining = asyncio.create_task(_rejoin(coordinator, state_file))
        log.info("listening on %s:%d", host, port)
        busy_at = loop.time()
        while not signals or (
            signals == [signal.SIGTERM] and loop.time() - busy_at < _idle_seconds_before_exit(coordinator)
        ):
            if health:
                # The pod stays ready in an outage, because a request is then held or told why it fails, which
                # a refused connection is not.
                health.set_ready(coordinator.served is not None and coordinator.traffic.routing.open)
            await asyncio.sleep(_POLL_SECONDS)
            if signals and coordinator.traffic.stopping_since is None:
                coordinator.traffic.stopping_since = time.monotonic()
            if coordinator.traffic.requests or not signals:
                busy_at = loop.time()
        rejoining.cancel()
    await control.stop(grace=1)
    if health:
        health.close()


def _idle_seconds_before_exit(coordinator: Coordinator) -> float:
    if coordinator.served is None:
        return 0.0
    supervisor = coordinator.served.supervisor
    states = supervisor.monitor.states_of(supervisor.directive.plan.assignments)
    # With every shard going too, the resource is being deleted and no successor will come.
    deleted = all(state.stopping for state in states)
    replaced = coordinator.successor or not coordinator.traffic.routing.open
    return _IDLE_SECONDS_AFTER_HAND_OVER if replaced or deleted else _IDLE_SECONDS


async def _rejoin(coordinator: Coordinator, state_file: Path | None) -> None:
    """After a restart, serves the last directive without waiting for the operator."""
    while state_file and state_file.exists() and coordinator.served is None:
        try:
            await coordinator.apply(
                Directive.model_validate(upgrade_plans(state_file.read_bytes())), unless_served=True
            )
        except LayerlineError as error:
            log.warning("cannot rejoin yet: %s", error)
            await asyncio.sleep(_REJOIN_SECONDS)
