"""Chooses the coordinator pod that a replica's control loop drives, and has any other hand over to it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence

from layerline.control.decision import Decision
from layerline.errors import UNREACHABLE, LayerlineError
from layerline.models.profile import ModelProfile
from layerline.protocol.coordinator_state import CoordinatorState, Routing, Successor
from layerline.protocol.directive import Directive
from layerline.protocol.links import Survey
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.shard_state import ShardState
from layerline.rpc.clients import CoordinatorClient
from layerline.rpc.ports import CONTROL_PORT
from layerline_operator.children.shard_connections import ShardConnections
from layerline_operator.kube.pods import Pod


class CoordinatorPods:
    """The connections to one replica's coordinator pods, of which there are two during a hand-over.

    It implements the control loop's `Ports`, and directs those calls to the `active` coordinator. A
    coordinator is called blank until it has a directive.
    """

    def __init__(self, save: Callable[[Decision], Awaitable[None]]) -> None:
        self._save = save
        self._clients: dict[Pod, CoordinatorClient] = {}
        self._shards = ShardConnections()
        self._version = ""
        self._upgrading = False
        self.states: dict[Pod, CoordinatorState] = {}  # This holds only the pods that answered.

    async def observe(self, pods: Sequence[Pod], version: str, *, upgrading: bool) -> None:
        """Asks each pod for its state. `pods` are oldest first, and `version` is that of the wanted pod.

        A connection is kept for as long as its pod answers and is unchanged.
        """
        await self._shards.sweep()
        for pod in [pod for pod in self._clients if pod not in pods or pod not in self.states]:
            await self._clients.pop(pod).close()
        self._version, self._upgrading = version, upgrading
        self._clients = {
            pod: self._clients.get(pod) or CoordinatorClient(address)
            for pod in pods
            if (address := pod.address(CONTROL_PORT))
        }
        states = await asyncio.gather(*map(_describe, self._clients.values()))
        self.states = {pod: state for pod, state in zip(self._clients, states, strict=True) if state}

    @property
    def active(self) -> Pod | None:
        """The pod to drive. It stays the old one until the successor answers and no upgrade is under way."""

        def rank(pod: Pod) -> tuple[bool, bool]:
            blank, unwanted = self.states[pod].directive is None, not self._is_wanted(pod)
            return (blank, unwanted) if self._upgrading else (unwanted, blank)

        return min(self._usable(), key=rank, default=None)

    @property
    def handing_over(self) -> bool:
        """Whether a pod that is outdated or terminating has yet to hand its requests over."""
        return any(self.states[pod].directive and not self._is_wanted(pod) for pod in self._usable())

    @property
    def serving_address(self) -> str | None:
        """The control address of the newest pod that serves."""
        serving = [pod for pod, state in self.states.items() if state.phase == "Serving"]
        return serving[-1].address(CONTROL_PORT) if serving else None

    @property
    def predecessor_serves(self) -> bool:
        """Whether a pod other than the active one serves."""
        return any(state.phase == "Serving" for pod, state in self.states.items() if pod != self.active)

    async def route(self, routing: Routing) -> None:
        """Sends `routing` to each pod that has another."""
        for pod in self._usable():
            if self.states[pod].routing != routing:
                try:
                    await self._clients[pod].route(routing)
                except LayerlineError:
                    # If a blank pod were given a directive now, it might accept requests that are not meant
                    # for it.
                    if self.states[pod].directive is None:
                        del self.states[pod]

    async def hand_over(self, pods: Sequence[Pod]) -> list[Pod]:
        """Has the other pods hand over to the active one if that is ready, and returns those that may go."""
        if successor := self.active:
            state = self.states[successor]
            # The successor must be Ready, or the Service would have no endpoint once the old pod exits.
            if state.directive and (successor.ready or not state.routing.open):
                await self.hand_over_to(str(successor.address(CONTROL_PORT)))
        return [pod for pod in pods if not pod.leaving and self._is_obsolete(pod)]

    async def hand_over_to(self, address: str) -> None:
        """Tells every other pod that has a directive to pass its requests to the coordinator at `address`."""
        for pod in self._usable():
            if pod.address(CONTROL_PORT) != address and self.states[pod].directive:
                with contextlib.suppress(LayerlineError):  # The next reconcile tries again.
                    await self._clients[pod].hand_over(Successor(address=address))
                    self.states[pod] = await self._clients[pod].describe()

    async def close(self) -> None:
        clients, self._clients = self._clients, {}
        for client in clients.values():
            await client.close()
        await self._shards.close()

    async def describe_shard(self, address: str) -> ShardState:
        return await self._shards.describe(address)

    async def describe_coordinator(self) -> CoordinatorState:
        return await self._client().describe()

    async def survey(self, origin: str | None, addresses: Sequence[str]) -> Survey:
        return await self._client().survey_from(origin, addresses)

    async def open_model(self, model: ModelLocation) -> ModelProfile:
        return await self._client().open_model(model)

    async def apply(self, directive: Directive) -> None:
        await self._client().apply(directive)

    async def save(self, decision: Decision) -> None:
        await self._save(decision)

    def _usable(self) -> list[Pod]:
        return [pod for pod, state in self.states.items() if state.phase != "HandedOver"]

    def _client(self) -> CoordinatorClient:
        if self.active is None:
            raise LayerlineError(UNREACHABLE, "waiting for the coordinator")
        return self._clients[self.active]

    def _is_wanted(self, pod: Pod) -> bool:
        return not pod.leaving and pod.version == self._version

    def _is_obsolete(self, pod: Pod) -> bool:
        state = self.states.get(pod)
        if state is None:
            return not self._is_wanted(pod) and not pod.started
        first_choice = next(filter(self._is_wanted, self._usable()), None)
        return (state.directive is None and pod != first_choice) or state.phase == "HandedOver"


async def _describe(client: CoordinatorClient) -> CoordinatorState | None:
    try:
        return await client.describe()
    except LayerlineError:
        return None
