import contextlib
import gc
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

from layerline.models.ngram_embedding import DiskTable
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.protocol.proto.layerline_pb2 import Document
from layerline.rpc.channels import OPTIONS, listen
from layerline.rpc.documents import PROTOCOL, REFUSAL
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.neighbour_transfer import TensorService
from support.caching import Model
from support.processes import eventually, free_port
from support.range_server import range_server


@pytest.fixture
def model(tmp_path):
    with range_server(tmp_path) as server:
        yield Model(server)


@pytest.fixture
def full(model, tmp_path):
    model.prefetch(cache := DiskCache(tmp_path / "full"))
    return cache


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine is not to be taken for a slow neighbour."""
    monkeypatch.setattr("layerline_shard.weights.neighbour_transfer._MAX_LAG_SECONDS", 60)


@pytest.fixture
def impatient(patient, monkeypatch):
    monkeypatch.setattr("layerline_shard.weights.neighbour_transfer._MAX_LAG_SECONDS", 0.5)


@contextlib.contextmanager
def neighbour(service):
    server = grpc.server(ThreadPoolExecutor(8), options=OPTIONS)
    services.add_TensorsServicer_to_server(service, server)
    address = f"127.0.0.1:{listen(server, '127.0.0.1', 0)}"
    server.start()
    try:
        yield address
    finally:
        server.stop(None)


class Faulty(TensorService):
    """From its sixth chunk on, `fault` runs before each."""

    def __init__(self, cache, fault):
        super().__init__(cache)
        self.fault, self.sent, self.calls = fault, 0, 0

    def Read(self, request, context):
        self.calls += 1
        for chunk in super().Read(request, context):
            if self.sent >= 5:
                self.fault(context)
            self.sent += 1
            yield chunk


@pytest.mark.parametrize("cached", [True, False])
def test_what_a_neighbour_holds_comes_from_it(model, full, tmp_path, cached):
    with neighbour(TensorService(full)) as address:
        own = DiskCache(tmp_path / "own") if cached else None
        assert model.load(own, [address]) == {"neighbour": model.size}
    assert model.load(own) == {"disk" if cached else "source": model.size}


def test_a_table_comes_from_a_neighbour_too(model, tmp_path):
    table, theirs = DiskTable(**vars(model.by_name["experts"])), DiskCache(tmp_path / "theirs")
    model.weights(theirs).prefetch([table])
    with (
        neighbour(TensorService(theirs)) as address,
        model.weights(DiskCache(tmp_path / "own"), [address]) as weights,
    ):
        rows = weights.disk_table(table).read(np.arange(table.rows))
    assert rows.tobytes() == model.values["experts"].tobytes() and weights.counts == {"neighbour": table.size}


def test_each_gives_what_it_has_and_the_source_the_rest(model, tmp_path):
    caches = [DiskCache(tmp_path / name) for name in "ab"]
    for cache, name in zip(caches, ["experts", "odd"], strict=True):
        model.weights(cache).prefetch([model.by_name[name]])
    held = model.by_name["experts"].size + model.by_name["odd"].size
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(neighbour(TensorService(cache))) for cache in [None, *caches]]
        counts = model.load(None, [f"127.0.0.1:{free_port()}", *addresses])
    assert counts == {"neighbour": held, "source": model.size - held}


def test_damage_on_a_neighbours_disk_does_not_spread(model, full, tmp_path):
    largest = max(tmp_path.glob("full/v1/tensors/models/*/*"), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(600_000)
        file.write(b"damage")
    with neighbour(TensorService(full)) as address:
        assert model.load(None, [address])["source"] == model.by_name["experts"].size - (512 << 10)


def freeze(context):
    ended = threading.Event()
    context.add_callback(ended.set)
    ended.wait(60)


@pytest.mark.parametrize(
    "fault",
    [freeze, lambda _: time.sleep(0.2), lambda context: context.abort(grpc.StatusCode.UNAVAILABLE, "")],
    ids=["frozen", "slow", "dead"],
)
def test_a_neighbour_that_fails_in_mid_tensor_is_not_asked_again(model, full, impatient, fault):
    with neighbour(service := Faulty(full, fault)) as address:
        counts = model.load(None, [address])
    assert counts.total() == model.size and counts["source"] > model.by_name["last"].size
    assert service.calls <= 5  # a greeting, and four of the five tensors


def test_neighbours_that_never_answer_are_passed_over(model, impatient):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{silent.getsockname()[1]}" for silent in (a, b)]
        assert model.load(None, addresses) == {"source": model.size}


def test_a_load_leaves_no_connection_open(model, full):
    with neighbour(TensorService(full)) as address:
        model.load(None, [address])
        gc.collect()
        port = int(address.rpartition(":")[2])

        def is_closed():
            open_now = (c for c in psutil.Process().net_connections() if c.status == "ESTABLISHED")
            return all(connection.raddr.port != port for connection in open_now)

        assert eventually(is_closed, seconds=20)


def test_a_request_cannot_name_a_path(full):
    with neighbour(TensorService(full)) as address, grpc.insecure_channel(address, OPTIONS) as channel:
        request = Document(json='{"folder": "../leases", "size": 1, "stop": 1}', protocol=PROTOCOL)
        assert services.TensorsStub(channel).Read(request).code() == REFUSAL
