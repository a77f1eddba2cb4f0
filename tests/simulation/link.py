"""The coordinator's `ShardLink` and `Attachment`, over the simulated network."""

from functools import partial, partialmethod

from layerline.protocol.proto.layerline_pb2 import Step
from simulation.clock import later
from simulation.network import KEEPALIVE_SECONDS, Wire
from simulation.shard import Shard


class Link:
    def __init__(self, network, caller, address):
        self._network, self._caller, self._address = network, caller, address
        self._call = partial(network.call, caller, address)

    async def describe(self, caller, timeout):
        return await self._call(lambda shard, reply: reply(shard.describe(caller)), timeout)

    async def _order(self, action, order):
        return await self._call(lambda shard, reply: shard.obey(action, order, reply))

    load = partialmethod(_order, Shard.load)
    release = partialmethod(_order, Shard.release)
    pull = partialmethod(_order, Shard.pull)
    listen = partialmethod(_order, Shard.listen)
    activate = partialmethod(_order, Shard.activate)

    async def stage(self, order):
        await self._call(lambda shard, reply: shard.stage(order, reply))

    async def attach(self, epoch, on_result, on_break):
        stream = _Stream(self._network, self._caller, self._address)
        try:
            await self._call(lambda shard, reply: shard.attach(epoch, stream, reply))
        except BaseException:
            stream.close()
            raise
        stream.listen(on_result, on_break)
        return stream

    async def close(self):
        pass


class _Stream:
    def __init__(self, network, caller, address):
        self._wire = Wire(network, caller, address, KEEPALIVE_SECONDS, self._lost)
        self._detach = partial(self._wire.far.detach, self)
        self._on_result = self._on_break = None
        self._broken = False

    def listen(self, on_result, on_break):
        self._on_result, self._on_break = on_result, on_break
        if self._broken:
            later(0, self._broke)

    def send(self, step):
        self._wire.send(self._wire.far.take_step, Step.FromString(step.SerializeToString()), self._detach)

    def close(self):
        self._on_result = self._on_break = None
        self._wire.send(self._detach)

    def answer(self, result):
        self._wire.send(self._answered, result)

    def hang_up(self):
        self._wire.send(self._broke)
        self._wire.send(self._wire.close)

    def _answered(self, result):
        if self._on_result:
            assert not (result.id and result.error), result.error
            self._on_result(result)

    def _lost(self):
        self._detach()
        self._broke()

    def _broke(self):
        self._broken = True
        if self._on_break:
            self._on_break()
