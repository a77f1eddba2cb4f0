"""How many bytes, requests and connections a load takes, as real HTTP servers count them."""

import contextlib
import random
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

from layerline.errors import STALE_ORDER, LayerlineError
from layerline.protocol.model_location import ModelOptions, Part
from layerline.protocol.plan import LayerRange
from layerline.protocol.shard_requests import LoadRequest, ReleaseRequest
from layerline.sources.http_client.connection_pool import CONNECTIONS
from layerline.sources.http_client.credentials import Authorization
from layerline.sources.http_client.remote_file import open_remote
from layerline.sources.resolve import ResolvedModel
from layerline.sources.server.range_server import SourceServer
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.runner.model_store import ModelStore
from layerline_shard.weights.disk_cache.block_checksums import BLOCK_BYTES, CHECKSUM_BYTES, CacheEntry
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.spans import Span
from support.caching import Model
from support.processes import eventually
from support.range_server import range_server, together
from support.runtime import all_logits
from support.tiny import write_tiny_model

MIB = 1 << 20
HUGE = {"experts": (8, 300, 1000)}
LAYERS = {
    f"blk.{i}.{role}": shape
    for i in range(4)
    for role, shape in {"down": (2, 150, 1000), "norm": (1, 33), "up": (2, 150, 1000)}.items()
}


@pytest.fixture(autouse=True)
def small_requests(monkeypatch):
    monkeypatch.setattr("layerline.sources.http_client.connection_pool.MIN_REQUEST_BYTES", BLOCK_BYTES)
    monkeypatch.setattr("layerline.sources.http_client.remote_file.sleep", lambda _: time.sleep(0.01))


@pytest.fixture
def server(tmp_path):
    with range_server(tmp_path) as server:
        yield server


@pytest.fixture(params=[True, False], ids=["disk", "memory"])
def cache(request, tmp_path):
    return DiskCache(tmp_path / "cache") if request.param else None


def asked(handler):
    first, last = map(int, handler.headers["Range"].removeprefix("bytes=").split("-"))
    return range(first, last + 1)


def weights_sent(server, model):
    return sum(request.sent for request in server.requests if request.start >= model.tensors[0].offset)


def with_header_size(model):
    """Keeps the read of the header from running on into the first tensor."""
    parts = (Part(size=model.location.size, header_size=model.tensors[0].offset),)
    model.location = model.location.model_copy(update={"parts": parts})
    return model


@pytest.mark.parametrize("relayed", [False, True], ids=["origin", "relay"])
def test_one_huge_tensor_comes_over_all_connections_at_once(server, cache, relayed):
    model = with_header_size(Model(server, shapes=HUGE))
    with contextlib.closing(SourceServer("127.0.0.1", 0)) as source:
        if relayed:
            file = open_remote("a", model.location.url, Authorization("key"))
            source.model = ResolvedModel("a", "a", [file], [model.tensors[0].offset], {})
            model.location = source.location_of(source.model, "127.0.0.1")
            assert not model.location.url.startswith(server.url)
        server.requests.clear()
        server.intercept = gate = together(CONNECTIONS, lambda handler: len(asked(handler)) >= BLOCK_BYTES)
        assert model.load(cache) == {"source": model.size}
    assert gate.met and weights_sent(server, model) == model.size


def test_neighbouring_tensors_share_a_request_and_other_shards_tensors_are_left_out(server, cache):
    model = with_header_size(Model(server, shapes={f"blk.{i // 6}.t{i}": (3, 33) for i in range(60)}))
    model.tensors = model.tensors[:24] + model.tensors[25:]
    model.load(cache)
    _, *requests = server.requests
    padded = 416  # 396 bytes, aligned to 32
    runs = [24, 35] if cache else [1, 23, 35]  # Without a cache, the read that is waiting goes first.
    assert sorted(request.sent for request in requests) == [count * padded - 20 for count in runs]


def test_later_layers_arrive_while_the_first_is_repacked(server, cache):
    model = with_header_size(Model(server, shapes=LAYERS))
    with model.weights(cache) as weights:
        weights.reserve(model.tensors)
        next(rows := weights.rows(model.tensors[0]))
        eventually(lambda: weights.counts["source"] == model.size)
        rows.close()


def test_a_cut_connection_goes_on_at_its_byte(server, cache):
    model = with_header_size(Model(server, shapes=HUGE))
    server.cut_after, server.cuts = 100_001, 20
    assert model.load(cache) == {"source": model.size}
    assert server.cuts == 0 and weights_sent(server, model) == model.size


def test_a_server_that_allows_few_connections_is_used_with_those(server, cache):
    model, slots, refusals = Model(server, shapes=HUGE), threading.Semaphore(2), []

    def limited(handler):
        if not slots.acquire(blocking=False):
            refusals.append(handler)
            return handler.answer(503)
        try:
            return handler.route(handler.path)
        finally:
            slots.release()

    server.intercept, server.bytes_per_second = limited, 8 * MIB
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layerline.sources.http_client.remote_file.sleep", lambda _: time.sleep(0.1))
        assert model.load(cache) == {"source": model.size}
    assert len(refusals) >= 4


def test_a_restarted_shard_fetches_only_the_gaps_in_a_tensor(server, tmp_path):
    model = with_header_size(Model(server, shapes=HUGE))
    start = model.tensors[0].offset
    gaps = {start + block * BLOCK_BYTES for block in (0, 7, 20)}
    over = threading.Event()

    def stop_when_the_rest_has_come():
        if weights.counts["source"] == model.size - 3 * BLOCK_BYTES:
            raise LayerlineError(STALE_ORDER, "stopped")

    server.intercept = lambda handler: asked(handler).start in gaps and over.wait()
    weights = model.weights(DiskCache(tmp_path / "cache"), check=stop_when_the_rest_has_come)
    with pytest.raises(LayerlineError, match="stopped"), weights:
        weights.prefetch(model.tensors)
    server.intercept = lambda _: False
    counts = model.load(DiskCache(tmp_path / "cache"))
    over.set()
    assert counts == {"source": 3 * BLOCK_BYTES, "disk": model.size - 3 * BLOCK_BYTES}


def test_an_unfinished_file_that_ends_inside_a_block_is_continued(server, tmp_path):
    """That is how a release that wrote each tensor from start to end left it."""
    model, folder = Model(server, shapes=HUGE), tmp_path / "cache"
    model.load(DiskCache(folder))
    path = folder / "v1/tensors/models" / CacheEntry.of(model.location, model.tensors[0]).name
    path.with_suffix(".part").write_bytes(path.read_bytes()[: 5 * (BLOCK_BYTES + CHECKSUM_BYTES) + 1000])
    path.unlink()
    assert model.load(DiskCache(folder)) == {"disk": 5 * BLOCK_BYTES, "source": model.size - 5 * BLOCK_BYTES}


def test_shards_that_share_a_cache_share_the_fetching(server, tmp_path):
    model, counts = Model(server, shapes=LAYERS), []
    server.bytes_per_second = 4 * MIB
    threads = [
        threading.Thread(target=lambda: counts.append(model.load(DiskCache(tmp_path / "c")))) for _ in "abc"
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert sum(counts, Counter()) == {"source": model.size, "disk": 2 * model.size}


@pytest.mark.parametrize(
    "options", [{"tensor_parallel": 4}, {"mlock": True}, {"mmap": True}, {"device": "cuda"}], ids=str
)
def test_buffers_take_only_the_memory_of_the_weights_that_are_still_to_come(server, options, monkeypatch):
    fixed = 2 * MIB
    for name in ("READ_AHEAD_BYTES", "GPU_READ_AHEAD_BYTES"):
        monkeypatch.setattr(f"layerline_shard.weights.fetcher.{name}", fixed)
    if on_gpu := "device" in options:
        monkeypatch.setattr("support.caching.BytesBackend.device", type("Device", (), {"type": "cuda"}))
    model = Model(server, shapes=LAYERS)
    model.location = model.location.model_copy(update={"options": ModelOptions(**options)})
    share, read, most = 0 if on_gpu or "mmap" in options else 1 / options.get("tensor_parallel", 1), 0, 0
    # A layer's tensors are not read in the order of the file.
    order = [tensor for i in range(0, 12, 3) for tensor in reversed(model.tensors[i : i + 3])]
    with model.weights() as weights:
        weights.reserve(model.tensors)
        for tensor in order:
            locked = read + tensor.size  # With mlock, a matrix takes all its memory at once.
            for rows in weights.rows(tensor):
                read += rows.size
                time.sleep(0.005)  # for the connections to get as far ahead as they may
                buffered = weights.counts["source"] - read
                assert buffered <= fixed + share * (model.size - (locked if "mlock" in options else read))
                most = max(most, buffered)
    assert most > BLOCK_BYTES and weights.counts == {"source": model.size}


@pytest.mark.parametrize("seed", range(4))
def test_any_slices_in_any_order_come_out_right(server, cache, seed):
    rng, model = random.Random(seed), Model(server, shapes=LAYERS)
    options = ModelOptions(tensor_parallel=rng.choice([1, 8]))
    model.location = model.location.model_copy(update={"options": options})
    server.cut_after = rng.randrange(100_000, 400_000)

    def some_rows(weights):
        tensor = rng.choice(model.tensors)
        edges = sorted(rng.sample(range(tensor.rows + 1), 2 if tensor.rows == 1 else 6))
        runs = list(zip(edges[::2], edges[1::2], strict=True))
        parts = [
            replace(tensor, shape=(b - a, tensor.columns), offset=tensor.offset + a * tensor.row_bytes)
            for a, b in runs
        ]
        values = model.values[tensor.name].reshape(tensor.rows, -1)
        return weights.joined_rows(parts), b"".join(values[a:b].tobytes() for a, b in runs), bytearray()

    with model.weights(cache) as weights:
        weights.reserve(rng.sample(model.tensors, 8))
        for _ in range(8):
            reads = [some_rows(weights) for _ in range(2)]  # They take turns, perhaps in one tensor.
            while reads:
                rows, expected, found = read = rng.choice(reads)
                if (some := next(rows, None)) is None:
                    right, reads = found == expected, [other for other in reads if other is not read]
                    assert right
                else:
                    found += some.tobytes()


def test_a_tensor_can_be_streamed_past_the_cache(server, tmp_path):
    model = Model(server, shapes=HUGE)
    (tensor,), copy, done = model.tensors, bytearray(model.size), []

    def write(_, start, data):
        copy[start : start + len(data)] = data

    server.intercept = gate = together(CONNECTIONS, lambda handler: len(asked(handler)) >= BLOCK_BYTES)
    with model.weights(DiskCache(tmp_path / "cache")) as weights:
        weights.stream([Span(tensor, 1000, tensor.size)], write, done.append)
    right = copy == bytes(1000) + model.values["experts"].tobytes()[1000:]
    assert right and gate.met and sum(span.size for span in done) == model.size - 1000
    assert not (tmp_path / "cache").exists()


def test_a_load_that_is_called_off_asks_for_no_more(server, cache):
    model, over, waiting = Model(server, shapes=HUGE), threading.Event(), []

    def stall(handler):
        if len(asked(handler)) >= BLOCK_BYTES:
            waiting.append(handler)
            over.wait()

    def check():
        if len(waiting) == CONNECTIONS:
            raise LayerlineError(STALE_ORDER, "called off")

    server.intercept, before = stall, set(threading.enumerate())
    with pytest.raises(LayerlineError, match="called off"):
        model.load(cache, check=check)
    over.set()
    eventually(lambda: not any("_work" in thread.name for thread in set(threading.enumerate()) - before))
    assert len(waiting) == CONNECTIONS


@pytest.mark.parametrize("released", [False, True])
def test_a_retried_load_keeps_the_part_of_a_layer_that_it_had(server, cache, released, monkeypatch):
    # Each tensor has a request of its own, so that one can fail alone.
    monkeypatch.setattr("layerline_shard.weights.spans._MAX_SPANS_PER_REQUEST", 1)
    location = server.location(write_tiny_model(server.folder / "m.gguf", layers=3).name)
    layers, common = LayerRange(start=0, end=3), {"epoch": 1, "revision": location.revision, "pages": 8}
    request = LoadRequest(**common, model=location, layers=layers)
    reference, store = (ModelStore(NativeBackend(), c, contextlib.nullcontext()) for c in (None, cache))
    reference.load(request, lambda: None)
    size = reference.progress.total
    broken = reference.get(location.revision).architecture.tensors["blk.1.ffn_down.weight"]

    def fail_last(handler):
        if asked(handler).start == broken.offset:
            eventually(lambda: store.fetches.fetched_bytes == size - broken.size)
            return handler.answer(503)
        return False

    server.intercept = fail_last
    with pytest.raises(LayerlineError, match="503"):
        store.load(request, lambda: None)
    assert store.holdings[0].layers == (0,)
    server.intercept = lambda _: False
    store.release(ReleaseRequest(**common, keep=[LayerRange(start=0, end=1) if released else layers]))
    store.load(request, lambda: None)
    assert store.progress.done == store.progress.total
    assert (store.fetches.fetched_bytes == size) == (bool(cache) or not released)
    ours, right = (all_logits(one.get(location.revision), [1, 2, 3]) for one in (store, reference))
    assert (ours == right).all()
