"""Chooses the coordinator pod that a replica's loop drives, and has any other hand its requests to it."""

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
    """The control loop's `Ports`."""

    def __init__(self, save: Callable[[Decision], Awaitable[None]]) -> None:
        self._save = save
        self._clients: dict[Pod, CoordinatorClient] = {}
        self._shards = ShardConnections()
        self._version = ""
        self._upgrading = False
        self.states: dict[Pod, CoordinatorState] = {}  # of those that answered

    async def observe(self, pods: Sequence[Pod], version: str, *, upgrading: bool) -> None:
        """`pods` are oldest first. A connection is kept for as long as its pod answers and is unchanged."""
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
        """The old coordinator, until its successor answers and no upgrade is under way."""

        def rank(pod: Pod) -> tuple[bool, bool]:
            blank, unwanted = self.states[pod].directive is None, not self._is_wanted(pod)
            return (blank, unwanted) if self._upgrading else (unwanted, blank)

        return min(self._able(), key=rank, default=None)

    @property
    def handing_over(self) -> bool:
        return any(self.states[pod].directive and not self._is_wanted(pod) for pod in self._able())

    @property
    def serving_address(self) -> str | None:
        serving = [pod for pod, state in self.states.items() if state.phase == "Serving"]
        return serving[-1].address(CONTROL_PORT) if serving else None

    @property
    def predecessor_serves(self) -> bool:
        return any(state.phase == "Serving" for pod, state in self.states.items() if pod != self.active)

    async def route(self, routing: Routing) -> None:
        for pod in self._able():
            if self.states[pod].routing != routing:
                try:
                    await self._clients[pod].route(routing)
                except LayerlineError:
                    # Given a directive now, a blank one might open to requests that are not for it.
                    if self.states[pod].directive is None:
                        del self.states[pod]

    async def hand_over(self, pods: Sequence[Pod]) -> list[Pod]:
        """Returns the pods that are no longer needed."""
        if successor := self.active:
            state = self.states[successor]
            # Ready, so that the Service has somewhere to send clients when the old one exits.
            if state.directive and (successor.ready or not state.routing.open):
                await self.hand_over_to(str(successor.address(CONTROL_PORT)))
        return [pod for pod in pods if not pod.leaving and self._is_spent(pod)]

    async def hand_over_to(self, address: str) -> None:
        for pod in self._able():
            if pod.address(CONTROL_PORT) != address and self.states[pod].directive:
                with contextlib.suppress(LayerlineError):  # the next pass tries again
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

    def _able(self) -> list[Pod]:
        return [pod for pod, state in self.states.items() if state.phase != "HandedOver"]

    def _client(self) -> CoordinatorClient:
        if self.active is None:
            raise LayerlineError(UNREACHABLE, "waiting for the coordinator")
        return self._clients[self.active]

    def _is_wanted(self, pod: Pod) -> bool:
        return not pod.leaving and pod.version == self._version

    def _is_spent(self, pod: Pod) -> bool:
        state = self.states.get(pod)
        if state is None:
            return not self._is_wanted(pod) and not pod.started
        first_choice = next(filter(self._is_wanted, self._able()), None)
        return (state.directive is None and pod != first_choice) or state.phase == "HandedOver"


async def _describe(client: CoordinatorClient) -> CoordinatorState | None:
    try:
        return await client.describe()
    except LayerlineError:
        return None
