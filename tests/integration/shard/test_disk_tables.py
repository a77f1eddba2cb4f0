"""N-gram tables on a shard's disk: what is fetched, what is read, and what damage and eviction can do."""

import gc
import os
import random
import shutil
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from layerline.errors import STALE_ORDER, LayerlineError
from layerline.models.ggml_types import TensorType
from layerline.models.ngram_embedding import DiskTable
from layerline.models.projection import rows_of
from layerline.models.tensor_parallel import partition_for_rank
from layerline.planner.memory_model import REQUEST_VARIABLE
from layerline.protocol.model_location import LocalPart, ModelOptions, Part
from layerline.protocol.plan import LayerRange
from layerline.protocol.shard_requests import LoadRequest, PrefetchRequest, ReleaseRequest
from layerline.sources.disk.local_file import OpenFile
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.runner.model_store import ModelStore
from layerline_shard.weights.disk_cache import file_locks
from layerline_shard.weights.disk_cache.block_checksums import BLOCK_BYTES, CacheEntry
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.fetcher import WeightFetcher
from layerline_shard.weights.table_room import TableRoom
from layerline_shard.weights.table_rows import CachedTable, TableInPlace
from layerline_shard.weights.unfinished_load import UnfinishedLoad
from support.caching import BytesBackend, Model
from support.processes import eventually
from support.range_server import range_server
from support.runtime import all_logits, architecture_of
from support.tiny_families import tiny_gguf

MIB = 1 << 20
# Rows of 340 bytes divide neither a sector nor a block.
SHAPES = {"before": (3, 32), "table": (12_000, 85), "weights": (2000, 256)}
FIRST, COUNT = 1000, 10_000


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERLINE_CACHE_DIR", str(tmp_path / "default"))
    monkeypatch.setattr("layerline.sources.http_client.connection_pool.MIN_REQUEST_BYTES", BLOCK_BYTES)


@pytest.fixture
def server(tmp_path):
    with range_server(tmp_path) as server:
        yield server


@pytest.fixture
def model(server):
    model = Model(server, shapes=SHAPES)
    model.table = DiskTable(**vars(rows_of(model.by_name["table"], FIRST, COUNT)))
    return model


@pytest.fixture(params=[True, False], ids=["cache", "no cache"])
def cache(request, tmp_path):
    return DiskCache(tmp_path / "cache") if request.param else None


def opened(model, *arguments, **options):
    with model.weights(*arguments, **options) as weights:
        return weights.disk_table(model.table), weights.counts


def check_rows(model, table, rows=None):
    rows = np.r_[np.random.default_rng(0).permutation(COUNT), 7, 7] if rows is None else np.array(rows)
    assert np.array_equal(table.read(rows).view(np.float32), model.values["table"][FIRST + rows])


def table_files(folder):
    return sorted(folder.rglob("*.table1"))


def test_only_the_tables_own_rows_are_fetched_and_reading_fetches_nothing(server, model, cache, tmp_path):
    table, counts = opened(model, cache)
    assert +counts == {"source": model.table.size}
    server.requests.clear()
    check_rows(model, table)
    assert not server.requests
    assert [path.stat().st_size for path in table_files(tmp_path)] == [model.table.disk_bytes] * bool(cache)
    assert not [path for path in (tmp_path / "default").rglob("*") if path.is_file()]


def test_a_restarted_shard_neither_fetches_nor_reads_its_table(model, tmp_path):
    opened(model, DiskCache(tmp_path / "cache"))
    table, counts = opened(model, DiskCache(tmp_path / "cache"))
    assert counts == {"disk": model.table.size}
    check_rows(model, table)


def test_a_fetch_that_is_called_off_goes_on_where_it_was(server, model, cache):
    unfinished, fetched, half_way = UnfinishedLoad(), [], threading.Event()

    def hold_back_the_second_half(handler):
        if int(handler.headers["Range"][6:].partition("-")[0]) > model.table.offset + model.table.size // 2:
            half_way.wait(10)

    def call_off():
        if sum(fetched) > model.table.size // 2 and (checks.append(1) or len(checks) > 3):
            raise LayerlineError(STALE_ORDER, "called off")

    def attempt(check):
        count = lambda _, size, origin: fetched.append(size * (origin == "source"))  # noqa: E731
        with WeightFetcher(model.location, BytesBackend(), check, count, cache, (), unfinished) as weights:
            return weights.disk_table(model.table)

    server.intercept, checks = hold_back_the_second_half, []
    with pytest.raises(LayerlineError, match="called off"):
        attempt(call_off)
    half_way.set()
    check_rows(model, attempt(lambda: None))
    assert model.table.size <= sum(fetched) < 1.3 * model.table.size


def _flip_a_bit(path, choices):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, at := choices.randrange(path.stat().st_size))[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << choices.randrange(8)]), at)


def _swap_two_sectors(path, _):
    data = path.read_bytes()
    with path.open("r+b") as file:
        file.write(data[2056:4112] + data[:2056])


DAMAGE = {
    "a flipped bit": (_flip_a_bit, 1),
    "swapped sectors": (_swap_two_sectors, 1),
    "a lost end": (lambda path, _: os.truncate(path, path.stat().st_size - 5000), 1),
    "no bytes": (lambda path, _: os.truncate(path, 0), 13),
    "deletion": (lambda path, _: path.unlink(), 0),
}


@pytest.mark.parametrize(("damage", "blocks"), DAMAGE.values(), ids=DAMAGE)
def test_damage_to_a_table_in_use_costs_only_a_fetch_of_its_blocks(server, model, tmp_path, damage, blocks):
    table, _ = opened(model, DiskCache(tmp_path / "cache"))
    check_rows(model, table)
    damage(*table_files(tmp_path), random.Random(0))
    server.requests.clear()
    check_rows(model, table)
    check_rows(model, table)
    assert len(server.requests) == blocks


def test_a_damaged_row_that_cannot_be_fetched_again_is_an_error(server, model, tmp_path):
    table, _ = opened(model, DiskCache(tmp_path / "cache"))
    _swap_two_sectors(*table_files(tmp_path), None)
    (tmp_path / "a.gguf").unlink()
    check_rows(model, table, [500])
    with pytest.raises(LayerlineError):
        table.read(np.array([0]))


@pytest.mark.parametrize("whose", [0, 1], ids=["its own", "another shard's"])
def test_a_table_displaces_cached_weights_and_is_never_displaced(server, model, tmp_path, whose):
    cache, rival = (DiskCache(tmp_path / "cache", limit=4 * MIB) for _ in range(2))
    with model.weights((cache, rival)[whose]) as weights:
        weights.reserve([model.by_name["weights"]])
        assert sum(map(len, weights.rows(model.by_name["weights"]))) == 2000
    opened(model, cache)
    cache.keep_only([(model.location, [model.table])])
    rival.keep_only([])
    other = Model(server, "b", shapes={"weights": SHAPES["weights"]})
    other.load(rival, problem="DiskFull")
    assert table_files(tmp_path)
    cache.keep_only([])
    other.load(rival)
    assert not table_files(tmp_path)


def small_disk(monkeypatch, folder, size):
    """Makes `folder` seem a disk of its own, of which other programs have the result's `taken` bytes."""
    others = SimpleNamespace(taken=0)

    def usage(_):
        used = others.taken + sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        return SimpleNamespace(used=used, free=size - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return others


def test_a_table_displaces_weights_on_a_disk_that_filled_after_it_was_reserved(model, tmp_path, monkeypatch):
    cache, others = DiskCache(tmp_path / "cache"), small_disk(monkeypatch, tmp_path / "cache", 8 * MIB)
    with model.weights(cache) as weights:
        weights.reserve_tables([model.table])
        weights.reserve([model.by_name["weights"]])
        assert sum(map(len, weights.rows(model.by_name["weights"]))) == 2000
        others.taken = 4 * MIB
        check_rows(model, weights.disk_table(model.table))


def test_a_table_that_must_serve_displaces_one_that_was_only_prefetched(server, model, tmp_path):
    cache, coming = DiskCache(tmp_path / "cache", limit=5 * MIB), Model(server, "b", shapes=SHAPES)
    with coming.weights(cache) as weights:
        weights.prefetch([model.table])
    check_rows(model, opened(model, cache)[0])
    assert len(table_files(tmp_path)) == 1


def test_a_table_is_not_kept_for_the_sake_of_another_file_of_its_rows(server, model, tmp_path):
    cache, whole = DiskCache(tmp_path / "cache", limit=6 * MIB), model.table
    opened(model, cache)
    model.table = half = DiskTable(**vars(rows_of(whole, 0, COUNT // 2)))
    opened(model, cache)
    cache.keep_only([(model.location, [half])])
    other = Model(server, "b", shapes=SHAPES)
    other.table = whole
    opened(other, cache)
    assert CacheEntry.of(model.location, half).file_size in [p.stat().st_size for p in table_files(tmp_path)]


def test_a_neighbour_that_meets_a_damaged_block_does_not_cost_the_whole_table(model, tmp_path):
    cache = DiskCache(tmp_path / "cache")
    opened(model, cache)
    _swap_two_sectors(*table_files(tmp_path), None)
    assert not list(cache.read(CacheEntry.of(model.location, model.table), 0, model.table.size))
    table, counts = opened(model, cache)
    assert counts == {"disk": model.table.size}
    check_rows(model, table)


def test_a_deleted_table_counts_as_room_while_it_is_in_use(model, tmp_path, monkeypatch):
    cache, others = DiskCache(tmp_path / "cache"), small_disk(monkeypatch, tmp_path / "cache", 5 * MIB)
    table, _ = opened(model, cache)
    table_files(tmp_path)[0].unlink()
    others.taken = model.table.disk_bytes
    assert cache.room_for_tables()[1] >= model.table.disk_bytes
    check_rows(model, table)
    del table
    assert cache.room_for_tables()[1] < model.table.disk_bytes


def test_a_table_without_room_is_refused_before_it_is_fetched(server, model, cache, tmp_path, monkeypatch):
    monkeypatch.setattr("layerline_shard.weights.table_room._KEEP_FREE_PERCENT", 100)
    weights = model.weights(cache and DiskCache(tmp_path / "cache", limit=MIB))
    with weights, pytest.raises(LayerlineError, match=r"3\.3 MiB") as refusal:
        weights.disk_table(model.table)
    assert refusal.value.reason == "DiskFull" and not weights.counts


def test_the_reported_room_is_the_limit_or_nothing(model, tmp_path, monkeypatch):
    def room(cache):
        gauge = TableRoom(cache, "machine")
        return next(disk for disk in iter(gauge.latest, 0) if disk).room

    cache = DiskCache(tmp_path / "cache", limit=100 * MIB)
    before = room(cache)
    opened(model, cache)
    assert 90 * MIB < before == room(cache) <= 100 * MIB
    assert room(DiskCache(tmp_path / "a.gguf")) == 0 < room(None)
    monkeypatch.setenv(REQUEST_VARIABLE, "1Gi")
    assert room(None) == 0


def test_a_shard_reports_the_tables_that_it_has_open(model, cache, monkeypatch):
    def held():
        gc.collect()
        return next(disk for disk in iter(TableRoom(cache, "machine").latest, 0) if disk).held

    # Earlier tests' tables may close at any moment.
    monkeypatch.setattr("layerline_shard.weights.table_room._temporary_tables", weakref.WeakSet())
    assert held() == 0
    table, _ = opened(model, cache)
    assert held() == model.table.disk_bytes
    del table
    eventually(lambda: held() == 0)  # The threads that fetched it end by themselves.


def test_rows_past_32_bits_are_found_in_sparse_files_of_a_published_size(tmp_path):
    table, fetched = DiskTable("table", (5 << 30, 32), TensorType.Q8_0, 64), []
    rows = np.array([0, (1 << 31) + 5, (1 << 32) + 7, table.rows - 1])

    def fetch(start, stop):
        fetched.append(start)
        return (np.arange(start, stop) % 251).astype(np.uint8).tobytes()

    expected = [fetch(34 * row, 34 * row + 34) for row in rows.tolist()]
    with (path := tmp_path / "model").open("wb") as file:
        for row, data in zip(rows.tolist(), expected, strict=True):
            os.pwrite(file.fileno(), data, table.offset + 34 * row)
    fetched.clear()
    in_place = TableInPlace(own := OpenFile(path), own.read_stamp(), table.offset, table, fetch)
    empty = file_locks.OpenFile(os.open(tmp_path / "cached", os.O_RDWR | os.O_CREAT))
    cached = CachedTable(empty, CacheEntry("model", table.offset, table.size, is_table=True), table, fetch)
    for reader, fetches in (in_place, 0), (cached, 4), (cached, 4):
        assert [row.tobytes() for row in reader.read(rows)] == expected and len(fetched) == fetches
    for name in "model", "cached":
        (tmp_path / name).unlink()


def test_a_local_file_is_read_in_place_until_it_is_written_to(server, model, tmp_path):
    path = tmp_path / "a.gguf"
    local = LocalPart(path=str(path), stamp=OpenFile(path).read_stamp())
    model.location = model.location.model_copy(
        update={"parts": (Part(size=model.location.size, local=local),)}
    )
    table, counts = opened(model)
    check_rows(model, table)
    assert counts == {"disk": model.table.size} and not server.requests
    # The source has the bytes as they were.
    (server.folder / "source").mkdir()
    (server.folder / "source/a.gguf").write_bytes(path.read_bytes())
    server.folder /= "source"
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(4000), model.table.offset)
    check_rows(model, table, [0, 3, 9000])
    assert opened(model)[1]["source"] == model.table.size


@pytest.mark.long
def test_a_table_takes_no_memory_and_a_step_reads_little_of_it(server, tmp_path):
    model = Model(server, shapes={"table": (1 << 17, 128)})
    model.table, cache = DiskTable(**vars(model.by_name["table"])), DiskCache(tmp_path / "cache")
    rows, process = np.random.default_rng(0).integers(1 << 17, size=24), psutil.Process()
    table, _ = opened(model, cache)
    table.read(rows)  # The process's count would also have the code that a first read pages in.
    (path,) = table_files(tmp_path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    gc.collect()
    memory, read = process.memory_info().rss, process.io_counters().read_bytes
    assert np.array_equal(table.read(rows).view(np.float32), model.values["table"][rows])
    assert process.io_counters().read_bytes - read <= 24 * 3 * os.sysconf("SC_PAGESIZE")
    for start in range(0, 1 << 17, 1 << 12):
        table.read(np.arange(start, start + (1 << 12), 4))
    assert process.memory_info().rss - memory < 16 * MIB < model.table.size / 2
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(("rank", "ranks"), [pytest.param(0, 1, marks=pytest.mark.long), (1, 2)])
def test_a_shard_keeps_only_the_rows_of_its_own_layers_and_heads(tmp_path, rank, ranks):
    path, layers = tiny_gguf("deepseek41"), LayerRange(start=3, end=9)
    whole, cache = architecture_of(path), DiskCache(tmp_path / "cache")
    (table,) = partition_for_rank(whole, rank, ranks).disk_tables(layers.indices)
    # The second layer's six heads have the primes from 241 to 271, after the first one's 1,362 rows.
    assert table.rows == (1552 if ranks == 1 else 263 + 269 + 271)
    assert table.offset + table.size == whole.blocks[4].ngram_embedding.stored.offset + 2914 * 64 * 2
    with range_server(path.parent) as server:
        location = server.location(path.name).model_copy(
            update={"options": ModelOptions(tensor_parallel=ranks)}
        )
        store, named = ModelStore(NativeBackend(), cache, threading.Lock()), {"model": location, "rank": rank}
        store.prefetch(PrefetchRequest(layers=layers, **named), lambda: None)
        fetched, order = store.fetches.fetched_bytes, {"revision": location.revision, "epoch": 1, "pages": 4}
        store.load(LoadRequest(layers=layers, **named, **order), lambda: None)
    assert store.fetches.fetched_bytes == fetched and store.progress.done == store.progress.total
    name = CacheEntry.of(location, table).name
    assert [file.name for file in table_files(tmp_path)] == [Path(name).name]
    for keep in (layers,), ():
        store.release(ReleaseRequest(keep=keep, **order))
        assert (name in next((tmp_path / "cache").rglob("leases/*.json")).read_text()) == bool(keep)


@pytest.mark.long
def test_a_table_is_mended_from_the_source_that_the_latest_load_named(tmp_path):
    path, layers = tiny_gguf("qwen4exp"), LayerRange(start=0, end=4)
    store, tokens = ModelStore(NativeBackend(), DiskCache(tmp_path / "cache"), threading.Lock()), range(3, 30)
    order = {"revision": path.name, "epoch": 1, "layers": layers, "pages": 4, "state_slots": 1}
    with range_server(path.parent) as first:
        store.load(LoadRequest(model=first.location(path.name), **order), lambda: None)
    expected = all_logits(store.get(path.name), tokens)
    os.truncate(*table_files(tmp_path), 0)
    with range_server(path.parent) as second:
        store.load(LoadRequest(model=second.location(path.name), **order), lambda: None)
        assert np.array_equal(all_logits(store.get(path.name), tokens), expected) and second.requests
