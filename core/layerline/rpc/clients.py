"""How the parts call each other: ports, records as documents, and refusals as statuses."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Self, TypeVar

import grpc
from pydantic import ValidationError

from layerline.errors import UNREACHABLE, LayerlineError, Problem
from layerline.key_files import KeyOverrides
from layerline.links import Survey, SurveyOrder
from layerline.location import ModelLocation
from layerline.models.profile import ModelProfile
from layerline.plan import Check, Directive
from layerline.proto import layerline_pb2_grpc as services
from layerline.proto.layerline_pb2 import Document
from layerline.record import Record
from layerline.rpc.channels import ReloadingChannel
from layerline.rpc.tls import Role
from layerline.states import (
    ActivateOrder,
    Caller,
    CoordinatorState,
    Door,
    LoadOrder,
    Order,
    PullOrder,
    ReleaseOrder,
    Routing,
    RowsOrder,
    ShardState,
    StageOrder,
    Successor,
)

if TYPE_CHECKING:
    from layerline.proto.layerline_pb2_grpc import CoordinatorAsyncStub, ShardAsyncStub

RecordT = TypeVar("RecordT", bound=Record)
ReplyT = TypeVar("ReplyT")

# Rises with each release that changes the protocol, which must go on working with the one before it.
PROTOCOL = 1

SHARD_PORT = 7000
CONTROL_PORT = 7001
HEALTH_PORT = 7002
SOURCE_PORT = 7003
HTTP_PORT = 8080

REFUSAL = grpc.StatusCode.FAILED_PRECONDITION
CALL_NOT_ALLOWED = grpc.StatusCode.PERMISSION_DENIED, "the caller's certificate does not allow this call"
EPOCH_KEY = "layerline-epoch"
_DESCRIBE_SECONDS = 3.0
_SURVEY_SECONDS = 4.0
_REQUEST_SECONDS = 120.0


def pack(record: Record) -> Document:
    return Document(json=record.model_dump_json(), protocol=PROTOCOL)


def unpack(kind: type[RecordT], document: Document) -> RecordT:
    if abs(document.protocol - PROTOCOL) > 1:
        raise LayerlineError(
            "IncompatiblePeer",
            f"one pod speaks protocol {document.protocol} and another {PROTOCOL}; "
            "only neighbouring releases work together, so upgrade one release at a time",
        )
    try:
        return kind.model_validate_json(document.json)
    except ValidationError as error:
        raise LayerlineError(
            "IncompatiblePeer", f"a peer sent a {kind.__name__} that this release cannot read"
        ) from error


def as_error(error: grpc.RpcError, peer: str) -> LayerlineError:
    if error.code() == REFUSAL:
        problem = unpack(Problem, Document(json=error.details() or "", protocol=PROTOCOL))
        return LayerlineError(problem.reason, problem.message)
    if error.code() in (grpc.StatusCode.UNKNOWN, grpc.StatusCode.UNIMPLEMENTED, CALL_NOT_ALLOWED[0]):
        return LayerlineError("PeerFailed", f"{peer} failed: {error.details()}")
    if re.search("ssl|tls|handshak|certificate", error.details() or "", re.IGNORECASE):
        return LayerlineError(UNREACHABLE, f"the TLS handshake with {peer} failed")
    return LayerlineError(UNREACHABLE, f"{peer} does not answer")


class _Client:
    def __init__(self, address: str, role: Role) -> None:
        self._peer = f"the {role} at {address}"
        self._line = ReloadingChannel(address, role)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._line.close()

    async def _call(
        self, method: Callable[..., Awaitable[ReplyT]], request: Record, timeout: float | None
    ) -> ReplyT:
        try:
            return await method(pack(request), timeout=timeout)
        except grpc.RpcError as error:
            raise as_error(error, self._peer) from None


class ShardClient(_Client):
    def __init__(self, address: str) -> None:
        super().__init__(address, "shard")

    @property
    def stub(self) -> "ShardAsyncStub":
        return services.ShardStub(self._line.channel)

    async def describe(self, caller: Caller, timeout: float = _DESCRIBE_SECONDS) -> ShardState:
        return unpack(ShardState, await self._call(self.stub.Describe, caller, timeout))

    async def pull(self, order: PullOrder) -> None:
        await self._call(self.stub.Pull, order, None)

    async def read_rows(self, order: RowsOrder) -> bytes:
        chunk = await self._call(self.stub.ReadRows, order, _REQUEST_SECONDS)
        return chunk.data

    async def load(self, order: LoadOrder) -> None:
        # No deadline: the shard gives up by itself when its source stalls.
        await self._call(self.stub.Load, order, None)

    async def stage(self, order: StageOrder) -> None:
        await self._call(self.stub.Stage, order, None)

    async def release(self, order: ReleaseOrder) -> None:
        await self._call(self.stub.Release, order, _REQUEST_SECONDS)

    async def listen(self, order: Order) -> Door:
        return unpack(Door, await self._call(self.stub.Listen, order, _REQUEST_SECONDS))

    async def activate(self, order: ActivateOrder) -> None:
        await self._call(self.stub.Activate, order, _REQUEST_SECONDS)

    async def survey(self, addresses: Sequence[str]) -> Survey:
        order = SurveyOrder(addresses=tuple(addresses))
        return unpack(Survey, await self._call(self.stub.Survey, order, _SURVEY_SECONDS))


class CoordinatorClient(_Client):
    def __init__(self, address: str) -> None:
        super().__init__(address, "coordinator")

    @property
    def stub(self) -> "CoordinatorAsyncStub":
        return services.CoordinatorStub(self._line.channel)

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
        """Raises `CheckFailed`."""
        await self._call(self.stub.Check, check, _REQUEST_SECONDS)

    async def survey(self, addresses: Sequence[str]) -> Survey:
        order = SurveyOrder(addresses=tuple(addresses))
        return unpack(Survey, await self._call(self.stub.Survey, order, _SURVEY_SECONDS))

    async def survey_from(self, origin: str | None, addresses: Sequence[str]) -> Survey:
        """As the control loop asks for one."""
        return await (survey_from_shard(origin, addresses) if origin else self.survey(addresses))


async def describe_shard(address: str) -> ShardState:
    """Over a connection of its own, which no earlier failure has put into back-off."""
    async with ShardClient(address) as client:
        return await client.describe(Caller())


async def survey_from_shard(origin: str, addresses: Sequence[str]) -> Survey:
    async with ShardClient(origin) as client:
        return await client.survey(addresses)
