"""Defines how the coordinator reaches a shard. The simulation puts fakes behind the same two protocols."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Protocol

import grpc

from layerline.errors import UNREACHABLE, LayerlineError
from layerline.protocol.proto.layerline_pb2 import Step, StepResult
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
from layerline.rpc.clients import ShardClient
from layerline.rpc.documents import EPOCH_KEY, as_error


class StepStream(Protocol):
    """Carries steps to a shard, and brings results and breaks to the callbacks that `attach` was given."""

    greeting: StepResult  # It says what the shard's stage can do.

    def send(self, step: Step) -> None: ...

    def close(self) -> None:
        """Ends the stream. No callback comes after this."""


class ShardLink(Protocol):
    """Makes the calls of `ShardClient` on one shard, and opens streams of steps to it."""

    async def describe(self, caller: Caller, timeout: float) -> ShardState: ...
    async def load(self, request: LoadRequest) -> None: ...
    async def prefetch(self, request: PrefetchRequest) -> None: ...
    async def release(self, request: ReleaseRequest) -> None: ...
    async def pull(self, request: PullPagesRequest) -> None: ...
    async def read_rows(self, request: ReadRowsRequest) -> bytes: ...
    async def listen(self, request: FencedRequest) -> RendezvousAddress: ...
    async def activate(self, request: ActivateRequest) -> None: ...
    async def attach(
        self, epoch: int, on_result: Callable[[StepResult], None], on_break: Callable[[], None]
    ) -> StepStream:
        """Opens a stream to a shard that is active in this epoch. `on_break` is called if it ends unasked."""

    async def close(self) -> None: ...


class GrpcShardLink(ShardClient):
    """Implements `ShardLink` over gRPC."""

    async def attach(
        self, epoch: int, on_result: Callable[[StepResult], None], on_break: Callable[[], None]
    ) -> StepStream:
        call = self.stub.Attach(metadata=((EPOCH_KEY, str(epoch)),))
        try:
            greeting = await call.read()
        except grpc.RpcError as error:
            raise as_error(error, self._peer) from None
        except asyncio.CancelledError:
            call.cancel()
            raise
        if not isinstance(greeting, StepResult):
            raise LayerlineError(UNREACHABLE, f"{self._peer} hung up")
        return _GrpcStepStream(call, greeting, on_result, on_break)


class _GrpcStepStream:
    """Writes steps to one `Attach` call and reads its results, each in a task of its own."""

    def __init__(
        self,
        call: "grpc.aio.StreamStreamCall[Step, StepResult]",
        greeting: StepResult,
        on_result: Callable[[StepResult], None],
        on_break: Callable[[], None],
    ) -> None:
        self.greeting = greeting
        self._call = call
        self._steps: asyncio.Queue[Step] = asyncio.Queue()
        self._closed = False
        self._tasks = [
            asyncio.create_task(self._write()),
            asyncio.create_task(self._read(on_result, on_break)),
        ]

    def send(self, step: Step) -> None:
        self._steps.put_nowait(step)

    def close(self) -> None:
        self._closed = True
        self._call.cancel()
        for task in self._tasks:
            task.cancel()

    async def _write(self) -> None:
        # The reading task reports the break.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                await self._call.write(await self._steps.get())

    async def _read(self, on_result: Callable[[StepResult], None], on_break: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(grpc.RpcError):
                while not self._closed and isinstance(result := await self._call.read(), StepResult):
                    on_result(result)
                    await asyncio.sleep(0)  # This lets the next step leave before the next read is set up.
        finally:
            if not self._closed:
                on_break()
