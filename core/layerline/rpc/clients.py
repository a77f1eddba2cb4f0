"""The asyncio clients for a shard's and a coordinator's gRPC services.

Each method sends one record. A refusal or a failure is raised as a `LayerlineError`. The proto file says what
each call does.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Self, TypeVar

import grpc

from layerline.key_files import KeyOverrides
from layerline.models.profile import ModelProfile
from layerline.protocol.coordinator_state import CoordinatorState, Routing, Successor
from layerline.protocol.directive import Check, Directive
from layerline.protocol.links import Survey, SurveyRequest
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.protocol.shard_requests import (
    ActivateRequest,
    Caller,
    FencedRequest,
    LoadRequest,
    PrefetchRequest,
    PullPagesRequest,
    ReadRowsRequest,
    ReleaseRequest,
    RendezvousAddress,
)
from layerline.protocol.shard_state import ShardState
from layerline.record import Record
from layerline.rpc.channels import ReloadingChannel
from layerline.rpc.documents import as_error, pack, unpack
from layerline.rpc.tls import Role

if TYPE_CHECKING:  # These two exist only in the generated type stubs.
    from layerline.protocol.proto.layerline_pb2_grpc import CoordinatorAsyncStub, ShardAsyncStub

ReplyT = TypeVar("ReplyT")

_DESCRIBE_SECONDS = 3.0
_SURVEY_SECONDS = 4.0
_REQUEST_SECONDS = 120.0


class _Client:
    """A connection to one peer, which must prove that it has the expected role."""

    def __init__(self, address: str, role: Role) -> None:
        self._peer = f"the {role} at {address}"
        self._connection = ReloadingChannel(address, role)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    async def _call(
        self, method: Callable[..., Awaitable[ReplyT]], request: Record, timeout: float | None
    ) -> ReplyT:
        try:
            return await method(pack(request), timeout=timeout)
        except grpc.RpcError as error:
            raise as_error(error, self._peer) from None


class ShardClient(_Client):
    """Calls one shard. Steps and other streams go through `stub` directly."""

    def __init__(self, address: str) -> None:
        super().__init__(address, "shard")

    @property
    def stub(self) -> "ShardAsyncStub":
        return services.ShardStub(self._connection.channel)

    async def describe(self, caller: Caller, timeout: float = _DESCRIBE_SECONDS) -> ShardState:
        return unpack(ShardState, await self._call(self.stub.Describe, caller, timeout))

    async def pull(self, request: PullPagesRequest) -> None:
        await self._call(self.stub.Pull, request, None)

    async def read_rows(self, request: ReadRowsRequest) -> bytes:
        chunk = await self._call(self.stub.ReadRows, request, _REQUEST_SECONDS)
        return chunk.data

    async def load(self, request: LoadRequest) -> None:
        # There is no deadline, because the shard gives up by itself when its source stalls.
        await self._call(self.stub.Load, request, None)

    async def prefetch(self, request: PrefetchRequest) -> None:
        await self._call(self.stub.Stage, request, None)

    async def release(self, request: ReleaseRequest) -> None:
        await self._call(self.stub.Release, request, _REQUEST_SECONDS)

    async def listen(self, request: FencedRequest) -> RendezvousAddress:
        return unpack(RendezvousAddress, await self._call(self.stub.Listen, request, _REQUEST_SECONDS))

    async def activate(self, request: ActivateRequest) -> None:
        await self._call(self.stub.Activate, request, _REQUEST_SECONDS)

    async def survey(self, addresses: Sequence[str]) -> Survey:
        request = SurveyRequest(addresses=tuple(addresses))
        return unpack(Survey, await self._call(self.stub.Survey, request, _SURVEY_SECONDS))


class CoordinatorClient(_Client):
    """Calls one coordinator's control service, for the operator or for another coordinator."""

    def __init__(self, address: str) -> None:
        super().__init__(address, "coordinator")

    @property
    def stub(self) -> "CoordinatorAsyncStub":
        return services.CoordinatorStub(self._connection.channel)

    async def describe(self) -> CoordinatorState:
        return unpack(CoordinatorState, await self._call(self.stub.Describe, Record(), _DESCRIBE_SECONDS))

    async def open_model(self, model: ModelLocation) -> ModelProfile:
        return unpack(ModelProfile, await self._call(self.stub.OpenModel, model, _REQUEST_SECONDS))

    async def apply(self, directive: Directive) -> None:
        await self._call(self.stub.Apply, directive, _DESCRIBE_SECONDS)

    async def hand_over(self, successor: Successor) -> None:
        await self._call(self.stub.HandOver, successor, _DESCRIBE_SECONDS)

    async def route(self, routing: Routing) -> None:
        await self._call(self.stub.Route, routing, _DESCRIBE_SECONDS)

    async def override_keys(self, overrides: KeyOverrides) -> None:
        await self._call(self.stub.OverrideKeys, overrides, _DESCRIBE_SECONDS)

    async def check(self, check: Check) -> None:
        """Runs the rollout's check on the model that serves, and raises `CheckFailed` if it fails."""
        await self._call(self.stub.Check, check, _REQUEST_SECONDS)

    async def survey(self, addresses: Sequence[str]) -> Survey:
        request = SurveyRequest(addresses=tuple(addresses))
        return unpack(Survey, await self._call(self.stub.Survey, request, _SURVEY_SECONDS))

    async def survey_from(self, origin: str | None, addresses: Sequence[str]) -> Survey:
        """Measures the links from the shard at `origin`, or from this coordinator if that is None."""
        return await (survey_from_shard(origin, addresses) if origin else self.survey(addresses))


async def describe_shard(address: str) -> ShardState:
    """Asks for a shard's state over a new connection, which no earlier failure has put into back-off."""
    async with ShardClient(address) as client:
        return await client.describe(Caller())


async def survey_from_shard(origin: str, addresses: Sequence[str]) -> Survey:
    """Has the shard at `origin` measure its links to `addresses`."""
    async with ShardClient(origin) as client:
        return await client.survey(addresses)
