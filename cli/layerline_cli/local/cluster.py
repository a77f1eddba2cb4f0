"""Runs the operator's control loop and a coordinator in one process."""

import asyncio
import contextlib
import ipaddress
import logging
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

import uvloop

from layerline.control.decision import Decision
from layerline.control.desired_state import DesiredState, Member
from layerline.control.loop import ControlLoop
from layerline.control.report import Report
from layerline.errors import TRANSIENT, LayerlineError
from layerline.models.profile import ModelProfile
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.directive import Directive
from layerline.protocol.links import Survey
from layerline.protocol.model_location import ModelLocation, ModelOptions
from layerline.protocol.shard_state import ShardState
from layerline.rpc import tls
from layerline.rpc.channels import join_address
from layerline.rpc.clients import describe_shard
from layerline.rpc.link_probe import survey_as_coordinator
from layerline.sources.options import SourceOptions
from layerline.sources.server.range_server import SourceServer
from layerline_cli.local.config import LocalConfig
from layerline_cli.local.model_source import resolve_model
from layerline_cli.local.shard_processes import ShardProcesses
from layerline_cli.progress import ProgressMeter, say
from layerline_coordinator.api.keys import Keys
from layerline_coordinator.server.http_server import serving_http
from layerline_coordinator.serving.coordinator import Coordinator

_BUSY_TICK_SECONDS = 0.1
_CALM_TICK_SECONDS = 1.0


class _LocalPorts:
    """Does the control loop's I/O. It calls the coordinator directly, and the shards over gRPC."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    async def describe_shard(self, address: str) -> ShardState:
        return await describe_shard(address)

    async def describe_coordinator(self) -> CoordinatorState:
        return self._coordinator.describe()

    async def survey(self, origin: str | None, addresses: Sequence[str]) -> Survey:
        return await survey_as_coordinator(origin, addresses)

    async def open_model(self, model: ModelLocation) -> ModelProfile:
        return await self._coordinator.open_model(model)

    async def apply(self, directive: Directive) -> None:
        await self._coordinator.apply(directive)

    async def save(self, decision: Decision) -> None:
        """The loop and the coordinator end together here, so there is nobody to save it for."""


class LocalCluster:
    """A coordinator, and the control loop that keeps its model served on local mode's shards."""

    def __init__(self, config: LocalConfig, model: ModelLocation, children: ShardProcesses) -> None:
        self.coordinator = Coordinator(settings=config.api)
        self._config = config
        self._children = children
        self._loop = ControlLoop(_LocalPorts(self.coordinator))
        self._desired = DesiredState(
            model=model,
            members=(),
            spares={"": config.spares},
            limits=config.limits.with_batch_limits(config.api),
            patience=config.timeouts,
            shortcuts=config.engine_options,
            api=config.api,
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once the model is served, and keeps it served."""
        await self._start()
        reconciling = asyncio.create_task(self._keep_serving())
        # Asking for the result gets a crash logged.
        reconciling.add_done_callback(lambda main_task: main_task.cancelled() or main_task.result())
        try:
            yield
        finally:
            reconciling.cancel()

    async def _start(self) -> None:
        """Runs the loop until the model serves. Raises if it fails, or the shards stay silent too long."""
        deadline = asyncio.get_running_loop().time() + self._config.connect_seconds
        with ProgressMeter() as progress:
            while (report := await self._tick()).phase != "Ready":
                progress.show_measured("Loading", report.progress)
                problem = report.problem
                stuck = problem and (report.phase == "Pending" or problem.reason in TRANSIENT)
                if problem and (
                    report.phase == "Failed" or (stuck and asyncio.get_running_loop().time() > deadline)
                ):
                    silent = [
                        f"{m.name} at {m.address}" for m in self._members() if m.name not in report.shards
                    ]
                    message = f"no answer from {', '.join(silent)}" if stuck and silent else problem.message
                    if stuck and silent and self._config.remote:
                        message += "; a shard's --tls-dir and the file's tls_dir must be both set, or neither"
                    raise LayerlineError(problem.reason, message)
                await asyncio.sleep(_BUSY_TICK_SECONDS)

    async def _keep_serving(self) -> None:
        problem = None
        while True:
            report = await self._tick()
            if report.problem and report.problem != problem:
                say(report.problem.message)
            problem = report.problem
            await asyncio.sleep(_CALM_TICK_SECONDS if report.phase == "Ready" else _BUSY_TICK_SECONDS)

    def _members(self) -> tuple[Member, ...]:
        return self._config.remote + self._children.members()

    async def _tick(self) -> Report:
        """Runs the loop once, prints its events, and raises if the shards are misconfigured."""
        members = self._members()
        report = await self._loop.tick(self._desired.model_copy(update={"members": members}))
        # A child that is being started again has no address yet, and a device's process is no member.
        addresses = {member.name: member.address or "" for member in members}
        self.coordinator.failed_shards = {
            name: addresses.get(name, "") for name, health in report.health.items() if health == "Failed"
        }
        names: dict[str, str] = {}
        for name, state in report.shards.items():
            if self._config.tls_dir and not state.source_tls:
                message = f"{name} is of an earlier release, which cannot fetch under TLS; upgrade it first"
                raise LayerlineError("IncompatiblePeer", message)
            if (twin := names.setdefault(state.incarnation, name)) != name:
                raise LayerlineError("InvalidSpec", f"{twin} and {name} are two addresses of one shard")
        for event in report.events:
            say(event.message)
        return report


LocalTask = Callable[[LocalCluster], Coroutine[Any, Any, None]]


def run_locally(
    config: LocalConfig,
    children: ShardProcesses,
    source_options: SourceOptions,
    options: ModelOptions,
    task: LocalTask,
) -> None:
    """Resolves the model, serves its bytes to the shards, and runs the task until it ends or SIGTERM."""

    async def run(model: ModelLocation) -> None:
        cluster, main_task = LocalCluster(config, model, children), asyncio.current_task()
        assert main_task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, main_task.cancel)
        try:
            await task(cluster)
        finally:
            await cluster.coordinator.close()

    # The loop reports what a user needs to know; the coordinator's own warnings would say it twice.
    logging.basicConfig(level=logging.ERROR, format="%(message)s")
    if config.remote:
        tls.use(config.tls_dir)
    else:
        tls.use_on_loopback(children.certificates["coordinator"])
    model, host = resolve_model(config.model, source_options), _address_seen_by(config.remote)
    with contextlib.closing(SourceServer(host, 0, secrets.token_urlsafe(), tls.between_machines)) as source:
        source.model = model
        location = source.location_of(model, host).model_copy(update={"options": options})
        with contextlib.suppress(asyncio.CancelledError):
            uvloop.run(run(location if config.remote else model.with_local_parts(location)))


async def serve_http(cluster: LocalCluster, listener: socket.socket, keys: Keys) -> None:
    async with serving_http(cluster.coordinator, listener, keys), cluster.running():
        say(f"serving on http://{join_address(*listener.getsockname()[:2])}")
        await asyncio.Event().wait()


def _address_seen_by(shards: tuple[Member, ...]) -> str:
    """Returns this machine's address on the way to the shards, where they will fetch their tensors."""
    for shard in shards:
        host, _, port = (shard.address or "").rpartition(":")
        try:
            family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[
                0
            ]
            with socket.socket(family, kind) as route:
                route.connect(address)  # Connecting a UDP socket sends nothing.
                own: str = route.getsockname()[0]
        except (OSError, UnicodeError) as error:
            raise LayerlineError(
                "Unreachable", f"no route to {shard.name} at {shard.address}: {error}"
            ) from None
        if not ipaddress.ip_address(own).is_loopback:
            return own
    return "127.0.0.1"
