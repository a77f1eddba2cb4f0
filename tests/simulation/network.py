"""Calls and streams as gRPC has them: in order, held up by silence, and broken by death or long silence."""

import asyncio
from collections import deque

from layerline.errors import UNREACHABLE, LayerlineError
from simulation.clock import later

LATENCY = 0.002
KEEPALIVE_SECONDS = 15.0


class Host:
    def __init__(self, name):
        self.name = name
        self.alive = True
        self.silent = False  # frozen, or on a node that is off


class Network:
    def __init__(self):
        self.hosts = {}  # by address
        self._cuts = []
        self.wires = {}  # an ordered set

    @property
    def whole(self):
        return not self._cuts

    def carries(self, one, other):
        return not (one.silent or other.silent or (self._cuts and {one.name, other.name} in self._cuts))

    def cut(self, one, other, seconds):
        def heal():
            self._cuts.remove({one, other})
            self.changed()

        self._cuts.append({one, other})
        self.changed()
        later(seconds, heal)

    def changed(self):
        for wire in list(self.wires):
            wire.check()

    async def call(self, caller, address, handler, patience=KEEPALIVE_SECONDS):
        """`handler(host, reply)` gets the request even if it arrives after the caller has given up."""
        future = asyncio.get_running_loop().create_future()

        def settle(outcome):
            if not future.done():
                (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)

        def reply(outcome=None):
            wire.send(settle, outcome)
            wire.send(wire.close)

        def lost():
            settle(LayerlineError(UNREACHABLE, f"the shard at {address} does not answer"))

        reply.awaited = lambda: not future.done()
        wire = Wire(self, caller, address, KEEPALIVE_SECONDS, lost)
        wire.send(handler, wire.far, reply)
        deadline = later(patience, lost) if patience < KEEPALIVE_SECONDS else None
        try:
            return await future
        finally:
            if deadline:
                deadline.cancel()


class Wire:
    """A connection. What is sent either way is a callback to be run at the other end."""

    def __init__(self, network, near, address, patience, on_lost):
        self.near, self.far = near, network.hosts[address]
        self._network, self._patience, self._on_lost = network, patience, on_lost
        self._queue, self._arrived = deque(), 0
        self._timeout = None
        network.wires[self] = None
        self.check()

    def send(self, callback, *arguments):
        self._queue.append((callback, arguments))
        later(LATENCY, self._arrive)

    def close(self):
        self._network.wires.pop(self, None)
        self._queue.clear()

    def check(self):
        carries = self._network.carries(self.near, self.far)
        if self._timeout and carries:
            self._timeout.cancel()
            self._timeout = None
        if carries and not (self.near.alive and self.far.alive):
            later(LATENCY, self._lose)
        elif carries:
            self._deliver()
        elif not self._timeout:
            self._timeout = later(self._patience, self._lose)

    def _arrive(self):
        self._arrived += 1
        self._deliver()

    def _deliver(self):
        near, far = self.near, self.far
        while self._arrived and self._queue and near.alive and far.alive and self._network.carries(near, far):
            self._arrived -= 1
            callback, arguments = self._queue.popleft()
            if self in self._network.wires:
                callback(*arguments)

    def _lose(self):
        if self in self._network.wires:
            self.close()
            self._on_lost()
