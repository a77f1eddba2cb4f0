"""Measures the delay and bandwidth of links by timing a shard's `Echo`, on connections that no step uses."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from statistics import median, median_low

import grpc

from layerline.protocol.links import Link, Survey
from layerline.protocol.proto.layerline_pb2 import Chunk
from layerline.protocol.proto.layerline_pb2_grpc import ShardStub
from layerline.rpc.channels import dial_shard
from layerline.rpc.clients import survey_from_shard

_BUDGET_SECONDS = 2.5  # A whole survey ends within this time, even if shards are silent.
_MAX_CONCURRENT_LINKS = 48
_PINGS = range(3, 25)
_PINGING_SECONDS = 0.5
_NEAR_SECONDS = 0.001  # A round trip this short has no effect on a plan.
_BURST_BYTES = (16 << 10, 128 << 10, 1 << 20)
_CONCLUSIVE_SECONDS = 0.05  # A burst that takes this much longer than a ping needs no larger one.


def survey(addresses: Sequence[str], *, bandwidth: bool) -> Survey:
    """Measures the links from this process to shards, and leaves out those that do not respond."""
    deadline, bursting = time.monotonic() + _BUDGET_SECONDS, threading.Lock()

    def measure(address: str) -> Link | None:
        with contextlib.closing(_EchoStream(address, deadline)) as echo:
            if not (trips := echo.ping()):
                return None
            with bursting:  # Bursts at the same time would share this end's bandwidth.
                per_byte = echo.seconds_per_byte(median(trips)) if bandwidth else 0.0
            return Link(delay_seconds=delay_from(trips), seconds_per_byte=per_byte)

    with ThreadPoolExecutor(_MAX_CONCURRENT_LINKS) as pool:
        links = zip(addresses, pool.map(measure, addresses), strict=True)
        return Survey(links={address: link for address, link in links if link})


async def survey_as_coordinator(origin: str | None, addresses: Sequence[str]) -> Survey:
    """Measures the links from the shard at `origin`, or from the coordinator if that is None.

    The coordinator's own links carry only token ids, so their bandwidth is not measured.
    """
    if origin:
        return await survey_from_shard(origin, addresses)
    return await asyncio.to_thread(survey, addresses, bandwidth=False)


def delay_from(trips: Sequence[float]) -> float:
    """Returns the one-way delay that some round trips show.

    Distance adds the same time to every trip and a busy processor does not, so their scatter is subtracted.
    """
    scatter = median_low(trips) - min(trips)
    return max(0.0, min(trips) - scatter) / 2


class _EchoStream:
    """One `Echo` call to a shard, over which round trips are timed until a deadline."""

    def __init__(self, address: str, deadline: float) -> None:
        self._chunks: SimpleQueue[Chunk | None] = SimpleQueue()
        self._ended = False
        self._channel = dial_shard(address)
        self._replies = ShardStub(self._channel).Echo(
            iter(self._chunks.get, None), timeout=deadline - time.monotonic()
        )

    def ping(self) -> list[float]:
        """Returns the times of some round trips, or none if the shard does not respond."""
        self._trip(0)  # The first trip connects, so it is not counted.
        trips: list[float] = []
        while len(trips) < _PINGS.start or (
            len(trips) in _PINGS and min(trips) > _NEAR_SECONDS and sum(trips) < _PINGING_SECONDS
        ):
            seconds = self._trip(0)
            if self._ended:
                break
            trips.append(seconds)
        return trips

    def seconds_per_byte(self, ping: float) -> float:
        """Times bursts of growing size. One that the deadline cuts short gives a lower bound."""
        for size in _BURST_BYTES:
            # The first burst of a size also pays for growing the windows of TCP and HTTP/2.
            first, second = self._trip(size), self._trip(size)
            seconds = first if self._ended else min(first, second)
            if self._ended or seconds > ping + _CONCLUSIVE_SECONDS:
                break
        return max(0.0, seconds - ping) / size

    def close(self) -> None:
        self._chunks.put(None)
        self._channel.close()

    def _trip(self, size: int) -> float:
        chunk = Chunk(data=bytes(size))
        started = time.perf_counter()
        self._chunks.put(chunk)
        try:
            next(self._replies)
        except (grpc.RpcError, StopIteration):
            self._ended = True
        return time.perf_counter() - started
