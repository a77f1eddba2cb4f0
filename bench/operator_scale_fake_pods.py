"""Pods that say to the operator what real ones would, over the real protocol, and load nothing."""

import asyncio
import json
import sys
import uuid
from pathlib import Path

from layerline.models.profile import ModelProfile, PartProfile
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.links import Link, Survey, SurveyRequest
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.protocol.proto.layerline_pb2 import Document
from layerline.record import Record
from layerline.rpc.documents import PROTOCOL, pack, unpack
from layerline.sources.status import SourceStatus

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.planning import MIB
from support.planning import state as blank_state

GIB = 1 << 30
# Roughly a Llama of 70B at four bits.
PROFILE = ModelProfile(
    architecture="llama",
    context=8192,
    hidden=8192,
    feed_forward=28672,
    attention_width=8192,
    vocabulary=128256,
    embedding_bytes=GIB // 2,
    layers=(PartProfile(weight_bytes=GIB // 2, macs=855_000_000, kv_bytes_per_token=4096),) * 80,
    head=PartProfile(weight_bytes=GIB // 2, macs=1_050_000_000),
    tied=False,
)


def source_status(url):
    location = ModelLocation(name="stand-in", content="0123abcd", url=url, size=41 * GIB)
    return SourceStatus(location=location, plaintext=False)


class _Pod:
    """`gate(method)` is awaited before each answer, which is how a pod is made to hang."""

    def __init__(self, gate):
        self._gate = gate

    async def Survey(self, request, context):
        await self._gate("Survey")
        addresses = unpack(SurveyRequest, request).addresses
        return pack(Survey(links=dict.fromkeys(addresses, Link(delay_seconds=0.0002))))


class Shard(_Pod, services.ShardServicer):
    """Describes itself as a probed shard with that memory and speed."""

    def __init__(self, gate, name, memory, speed):
        super().__init__(gate)
        blank = blank_state(name, memory // MIB, cores=8, incarnation=uuid.uuid4().hex)
        speeds = {"threads": 8, "bytes_per_second": speed * 50e9, "macs_per_second": speed * 500e9}
        self._state = blank.model_copy(
            update={"capabilities": blank.capabilities.model_copy(update=speeds), "source_tls": True}
        )

    async def Describe(self, request, context):
        await self._gate("Describe")
        # No two answers of a real shard are alike, so the operator must gain nothing from these being so.
        memory = self._state.memory
        memory = memory.model_copy(update={"free": memory.free - 1})
        self._state = self._state.model_copy(update={"memory": memory})
        return pack(self._state)


class Coordinator(_Pod, services.CoordinatorServicer):
    """Serves any plan at once. It keeps plain JSON, so as to leave the processor to the operator."""

    def __init__(self, gate):
        super().__init__(gate)
        blank = dict.fromkeys(("directive", "plan", "changing_to", "problem"))
        state = CoordinatorState(
            phase="Idle", epoch=0, incarnation=uuid.uuid4().hex, source_tls=True, **blank
        )
        self._state = state.model_dump(mode="json")
        self._since = asyncio.get_running_loop().time()

    async def Describe(self, request, context):
        await self._gate("Describe")
        idle = {"idle_seconds": asyncio.get_running_loop().time() - self._since}
        return Document(json=json.dumps(self._state | idle), protocol=PROTOCOL)

    async def OpenModel(self, request, context):
        await self._gate("OpenModel")
        return pack(PROFILE)

    async def Apply(self, request, context):
        await self._gate("Apply")
        directive, epoch = json.loads(request.json), self._state["epoch"] + 1
        self._state |= {"phase": "Serving", "epoch": epoch, "directive": directive, "plan": directive["plan"]}
        return pack(Record())

    async def Route(self, request, context):
        await self._gate("Route")
        self._state["routing"] = json.loads(request.json)
        return pack(Record())
