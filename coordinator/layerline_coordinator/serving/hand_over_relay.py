"""Continues requests on a successor, and passes its tokens on to the clients still connected here."""

import asyncio

import grpc

from layerline.errors import LayerlineError
from layerline.protocol.proto.layerline_pb2 import Generation
from layerline.rpc.clients import CoordinatorClient
from layerline.rpc.documents import as_error
from layerline_coordinator.engine.request_handle import RequestHandle
from layerline_coordinator.sequence.sequence import Token


class HandOverRelay:
    """Stands in for the engine after a hand-over, with one gRPC stream for each sequence."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.handles: dict[asyncio.Task[None], RequestHandle] = {}
        self._client = CoordinatorClient(address)

    def submit(self, request: Generation, handle: RequestHandle) -> RequestHandle:
        """Runs the sequence on the successor, and feeds the handle. Closing the handle cancels it."""
        # This coordinator could not start the request again on a model that the successor upgrades to. So the
        # successor must finish it on this revision, as it would one that has had tokens.
        request.begun = True
        task = asyncio.create_task(self._relay(request, handle))
        self.handles[task] = handle
        task.add_done_callback(self.handles.pop)
        handle.on_close = task.cancel
        return handle

    async def close(self, why: LayerlineError) -> None:
        for handle in self.handles.values():
            handle.put(why)
        await self._client.close()

    async def _relay(self, request: Generation, handle: RequestHandle) -> None:
        call = self._client.stub.Continue(request)
        try:
            async for generated in call:
                score = generated.score if generated.HasField("score") else None
                token = Token(generated.token, generated.finish_reason, b"", generated.cached, score)
                handle.put(token._replace(prompt_scores=generated.prompt_scores))
        except grpc.RpcError as error:
            handle.put(as_error(error, "the coordinator that took this request over"))
        finally:
            call.cancel()
