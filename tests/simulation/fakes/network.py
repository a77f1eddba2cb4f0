"""A network whose calls and streams are like gRPC's: ordered, delayed by silence and broken by death."""

import asyncio
from collections import deque

from layerline.errors import UNREACHABLE, LayerlineError
from simulation.clock import later

LATENCY = 0.002
KEEPALIVE_SECONDS = 15.0


class Network:
    """Knows which process listens at each address, and which pairs of processes are partitioned."""

    def __init__(self):
        self.hosts = {}
        self.connections = {}  # This is an ordered set.
        self._partitions = []

    @property
    def healed(self):
        return not self._partitions

    def carries(self, one, other):
        partitioned = self._partitions and {one.name, other.name} in self._partitions
        return not (one.silent or other.silent or partitioned)

    def partition(self, one, other, seconds):
        """Holds up all traffic between the processes of two names for a while."""

        def heal():
            self._partitions.remove({one, other})
            self.changed()

        self._partitions.append({one, other})
        self.changed()
        later(seconds, heal)

    def changed(self):
        """Lets every connection notice that a process has died, fallen silent or come back."""
        for connection in list(self.connections):
            connection.check()

    async def call(self, caller, address, handler, timeout=None):
        """Runs `handler(process, reply)` at the address, and returns or raises what that gives to `reply`.

        The handler gets the request even if it arrives after the caller has given up.
        """
        future = asyncio.get_running_loop().create_future()

        def settle(outcome):
            if not future.done():
                (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)

        def finish(outcome):
            settle(outcome)
            connection.close()

        def reply(outcome=None):
            connection.send(finish, outcome)

        def lost():
            settle(LayerlineError(UNREACHABLE, f"{address} does not answer"))

        reply.awaited = lambda: not future.done()
        connection = Connection(self, caller, address, KEEPALIVE_SECONDS, lost)
        connection.send(handler, connection.server, reply)
        deadline = later(timeout, lost) if timeout else None
        try:
            return await future
        finally:
            if deadline:
                deadline.cancel()


class Connection:
    """Carries messages both ways between two processes. A message is a callback to run at the other end."""

    def __init__(self, network, client, address, keepalive_seconds, on_lost):
        self.client, self.server = client, network.hosts[address]
        self._network, self._keepalive_seconds, self._on_lost = network, keepalive_seconds, on_lost
        self._queue, self._num_arrived = deque(), 0
        self._timeout = None
        network.connections[self] = None
        self.check()

    def send(self, callback, *arguments):
        self._queue.append((callback, arguments))
        later(LATENCY, self._arrive)

    def close(self):
        self._network.connections.pop(self, None)
        self._queue.clear()

    def check(self):
        """Delivers what was held up, or breaks the connection: at once for a death, and late for silence."""
        carries = self._network.carries(self.client, self.server)
        if self._timeout and carries:
            self._timeout.cancel()
            self._timeout = None
        if carries and not (self.client.alive and self.server.alive):
            later(LATENCY, self._lose)
        elif carries:
            self._deliver()
        elif not self._timeout:
            self._timeout = later(self._keepalive_seconds, self._lose)

    def _arrive(self):
        self._num_arrived += 1
        self._deliver()

    def _deliver(self):
        client, server, network = self.client, self.server, self._network
        while (
            self._num_arrived
            and self._queue
            and client.alive
            and server.alive
            and network.carries(client, server)
        ):
            self._num_arrived -= 1
            callback, arguments = self._queue.popleft()
            if self in network.connections:
                callback(*arguments)

    def _lose(self):
        if self in self._network.connections:
            self.close()
            self._on_lost()
