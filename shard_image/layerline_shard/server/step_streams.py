"""A shard's outgoing streams: steps to the next stage, and results to the coordinator."""

import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue

import grpc

from layerline.errors import LINK_FAILED, LayerlineError
from layerline.protocol.proto.layerline_pb2 import Step, StepResult
from layerline.protocol.proto.layerline_pb2_grpc import ShardStub
from layerline.rpc.channels import dial_shard, fast_keepalive_options
from layerline_shard.server.device_links import WORKER_KEY, DeviceLink, DeviceLinks


class ResultStream:
    """Sends step results to the attached coordinator.

    It sends on the caller's thread, which saves waking another. `send` ends the stream when it is given None.
    """

    def __init__(self, send: Callable[[StepResult | None], None]) -> None:
        self._send = send
        self._sending = threading.Lock()
        self.greeting = StepResult()
        self._greeted = False
        self._closed = threading.Lock()

    def put(self, *results: StepResult) -> None:
        """Sends `results`, preceded on the first call by the greeting, which confirms the attachment.

        It blocks while the coordinator is not reading, so the caller must hold no lock.
        """
        with self._sending:
            if not self._greeted:
                self._greeted = True
                self._send(self.greeting)
            for result in results:
                self._send(result)

    def close(self) -> None:
        """Ends the stream without blocking. Later calls do nothing."""
        if self._closed.acquire(blocking=False):
            self._send(None)


class NextStageLink:
    """Streams steps to the next stage's shard.

    The constructor raises `LINK_FAILED` unless that shard replies within `detection_seconds`. If the link
    fails later, before it is closed, another thread sets `failure` and calls `on_break`. If that shard is one
    that `device_links` can reach, `device_link` takes the activations.
    """

    def __init__(
        self,
        address: str,
        detection_seconds: float,
        on_break: Callable[[str], None],
        device_links: DeviceLinks | None = None,
    ) -> None:
        self.device_link: DeviceLink | None = None
        self._steps: SimpleQueue[Step | None] = SimpleQueue()
        self.failure = ""
        self._channel = dial_shard(address, fast_keepalive_options(detection_seconds))
        self._replies = ShardStub(self._channel).Forward(iter(self._steps.get, None))
        give_up = threading.Timer(detection_seconds, self._replies.cancel)
        give_up.start()
        try:
            next(self._replies)
        except grpc.RpcError:
            self.close()
            raise LayerlineError(LINK_FAILED, f"cannot reach the next shard, at {address}") from None
        finally:
            give_up.cancel()
        if device_links:
            worker = dict(self._replies.initial_metadata() or ()).get(WORKER_KEY, "")
            self.device_link = device_links.connect(str(worker))
        self._on_break: Callable[[str], None] | None = on_break
        threading.Thread(target=self._watch, args=(address,), daemon=True).start()

    def send(self, step: Step) -> None:
        self._steps.put(step)

    def close(self) -> None:
        # The callback refers to the stage, and gRPC's exceptions keep this object alive.
        self._on_break = None
        self._steps.put(None)
        self._channel.close()
        if self.device_link:
            self.device_link.close()

    def _watch(self, address: str) -> None:
        with contextlib.suppress(grpc.RpcError):
            next(self._replies, None)
        if on_break := self._on_break:
            self.failure = f"the link to the next shard, at {address}, broke"
            on_break(self.failure)
