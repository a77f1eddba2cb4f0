import errno
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest

from layerline.errors import STALE_ORDER, LayerlineError
from layerline_shard.weights.disk_cache.block_checksums import CacheEntry
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache, open_cache
from support.caching import Model
from support.range_server import range_server


@pytest.fixture
def server(tmp_path):
    with range_server(tmp_path) as server:
        yield server


@pytest.fixture
def model(server):
    return Model(server)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def files(folder):
    return sorted(folder.glob("v1/tensors/models/*/*"))


def used(folder):
    return sum(path.stat().st_size for path in files(folder))


def path_of(folder, model, name):
    return folder / "v1/tensors/models" / CacheEntry.of(model.location, model.by_name[name]).name


def refusal(action, *arguments, **options):
    with pytest.raises(LayerlineError) as caught:
        action(*arguments, **options)
    return caught.value.problem


def stopping_after(size, reason=STALE_ORDER):
    def on_bytes(counts):
        if counts.total() > size:
            raise LayerlineError(reason, "stopped")

    return on_bytes


def test_a_warm_restart_asks_the_source_for_nothing(server, model, folder):
    assert model.load(DiskCache(folder)) == {"source": model.size}
    server.requests.clear()
    assert model.load(DiskCache(folder)) == {"disk": model.size}
    assert server.requests == []


def test_what_is_staged_loads_without_the_source_and_so_does_the_model_before(server, model, folder):
    cache, newer = DiskCache(folder), Model(server, "b", seed=1)
    model.load(cache)
    assert newer.prefetch(cache) == {"source": newer.size}
    server.requests.clear()
    cache.keep_only([])
    assert newer.load(cache) == model.load(cache) == {"disk": model.size}
    assert server.requests == []


def test_with_no_cache_nothing_is_staged_and_all_is_fetched(model, folder):
    cache = open_cache(folder, enabled=False)
    assert (model.prefetch(cache), model.load(cache), folder.exists()) == ({}, {"source": model.size}, False)


@pytest.mark.parametrize("cached", [True, False])
def test_any_run_of_rows_can_be_read(model, folder, cached):
    weights, rng = model.weights(DiskCache(folder) if cached else None), random.Random(0)
    whole, rows = model.by_name["experts"], model.values["experts"].reshape(600, 1000)
    for _ in range(20):
        start, stop = sorted(rng.sample(range(601), 2))
        part = replace(whole, shape=(stop - start, 1000), offset=whole.offset + start * whole.row_bytes)
        right = weights.load_matrix(part, weights.rows(part)) == rows[start:stop].tobytes()
        assert right
    if cached:
        assert weights.counts["source"] == whole.size


def test_the_experts_of_a_tensor_add_up_to_it_and_can_be_stacked(model, folder):
    whole = model.by_name["experts"]
    experts = [replace(whole, shape=(150, 1000), offset=whole.offset + i * whole.size // 4) for i in range(4)]
    model.weights(DiskCache(folder)).prefetch(experts[:1])
    for place, origin in [(folder, "disk"), (folder / "empty", "source")]:
        weights = model.weights(DiskCache(place))
        rows = chain.from_iterable(map(weights.rows, experts[::-1]))
        right = weights.load_matrix(whole, rows) == model.values["experts"][::-1].tobytes()
        assert right and weights.counts == {origin: whole.size}


def flip(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def cut(path, rng):
    os.truncate(path, rng.randrange(path.stat().st_size))


def zero(path, _):
    """What a power cut can leave of a file that was renamed before it was written."""
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("damage", [flip, cut, zero])
@pytest.mark.parametrize("action", [Model.load, Model.prefetch])
def test_damage_costs_a_fetch_of_that_tensor_alone(server, model, folder, damage, action):
    rng = random.Random(0)
    model.load(DiskCache(folder))
    for tensor in model.tensors:
        damage(path_of(folder, model, tensor.name), rng)
        assert action(model, DiskCache(folder))["source"] == tensor.size
    (header,) = folder.glob("**/header")
    damage(header, rng)
    assert action(model, DiskCache(folder)) == {"disk": model.size}
    server.requests.clear()
    model.load(DiskCache(folder))
    assert server.requests == []


def test_sound_bytes_of_another_model_do_not_pass(server, model, folder):
    other = Model(server, "b", seed=1)
    model.load(DiskCache(folder))
    other.load(DiskCache(folder))
    path_of(folder, other, "odd").replace(path_of(folder, model, "odd"))
    assert model.load(DiskCache(folder))["source"] == model.by_name["odd"].size


def test_the_folder_may_be_deleted_under_a_live_shard(model, folder):
    model.load(cache := DiskCache(folder))
    shutil.rmtree(folder)
    assert [model.load(cache), model.load(cache)] == [{"source": model.size}, {"disk": model.size}]


def test_a_fetch_that_was_called_off_goes_on_inside_its_tensor(model, folder):
    before = sum(tensor.size for tensor in model.tensors[:3])
    refusal(model.load, DiskCache(folder), on_bytes=stopping_after(before + (3 << 19)))
    kept = before + (3 << 19)  # Its last block had just come.
    assert model.load(DiskCache(folder)) == {"disk": kept, "source": model.size - kept}
    assert not list(folder.glob("**/*.part"))


def test_bytes_read_while_the_file_changed_are_not_kept(model, folder):
    before = sum(tensor.size for tensor in model.tensors[:3])
    refusal(model.load, DiskCache(folder), on_bytes=stopping_after(before + (3 << 19), "ModelChanged"))
    assert model.load(DiskCache(folder)) == {"source": model.size}  # One request had brought them all.


def test_sharers_fetch_each_tensor_once_between_them(server, model, folder):
    server.bytes_per_second, own = 20 << 20, DiskCache(folder)
    jobs = [(model.load, own), (model.prefetch, own), (model.load, DiskCache(folder))]
    with ThreadPoolExecutor(3) as pool:
        counts = list(pool.map(lambda job: job[0](job[1]), jobs))
    assert [count.total() for count in counts] == [model.size] * 3
    assert sum(count["source"] for count in counts) == model.size


def test_a_frozen_sharer_loses_its_tensor_and_does_no_harm_when_it_wakes(model, folder, monkeypatch):
    monkeypatch.setattr("layerline_shard.weights.disk_cache.file_locks.STALL_SECONDS", 0.1)
    frozen, thaw = threading.Event(), threading.Event()

    def check():
        if frozen.is_set():
            thaw.wait()

    def freeze(counts):
        if counts.total() > 2 << 20:
            frozen.set()
            thaw.wait()

    with ThreadPoolExecutor(1) as pool:
        sleeper = pool.submit(model.load, DiskCache(folder), check=check, on_bytes=freeze)
        try:
            assert frozen.wait(60)
            model.load(DiskCache(folder))
        finally:
            thaw.set()
        sleeper.result()
    assert model.load(DiskCache(folder)) == {"disk": model.size}


def test_the_longest_unused_goes_first_and_the_bound_holds_throughout(server, folder):
    a, b, c = (Model(server, name, seed) for seed, name in enumerate("abc"))
    limit = 2 * a.size + (100 << 10)
    cache = DiskCache(folder, limit)

    def within_bound(_):
        assert used(folder) <= limit

    for model in (a, b, a, c):
        time.sleep(0.02)  # file times are coarse
        model.load(cache, on_bytes=within_bound)
        cache.keep_only([])
    assert a.load(cache) == c.load(cache) == {"disk": a.size}
    assert len({path.parent for path in files(folder)}) <= 3 and not path_of(folder, b, "experts").exists()


@pytest.mark.parametrize("use", [Model.load, Model.prefetch])
def test_what_a_live_sharer_uses_is_spared(server, model, folder, use):
    limit, other = model.size + (100 << 10), Model(server, "b", seed=1)
    first, second = DiskCache(folder, limit), DiskCache(folder, limit)
    use(model, first)
    before = files(folder)
    problem = refusal(other.prefetch, second)
    assert (problem.reason, files(folder)) == ("DiskFull", before)
    assert "needs 3.4 MiB more" in problem.message and "size limit of 3.5 MiB" in problem.message
    first.close()  # as its death would
    assert other.prefetch(second) == {"source": other.size}
    assert len(list(folder.glob("**/*.alive"))) == 1


def test_room_that_is_promised_to_a_sharer_is_not_given_twice(server, model, folder):
    limit = model.size + (100 << 10)
    model.weights(_alive := DiskCache(folder, limit)).reserve(model.tensors)
    Model(server, "b").load(DiskCache(folder, limit), problem="DiskFull")
    assert used(folder) < 100 << 10


def test_a_slice_that_stays_loaded_spares_its_tensor(server, model, folder):
    cache, whole = DiskCache(folder, model.size + (100 << 10)), model.by_name["experts"]
    model.load(cache)
    cache.keep_only([(model.location, [replace(whole, shape=(1, 1000), offset=whole.offset + 4000)])])
    other = Model(server, "b")
    assert refusal(other.prefetch, cache).reason == "DiskFull"
    other.weights(cache).prefetch([tensor for tensor in other.tensors if tensor.name != "experts"])
    assert path_of(folder, model, "experts").exists() and not path_of(folder, model, "last").exists()


def test_staged_room_is_given_up_for_a_later_model_or_after_a_while(server, folder, monkeypatch):
    a, b = Model(server, "a"), Model(server, "b", seed=1)
    cache = DiskCache(folder, a.size + (100 << 10))
    a.prefetch(cache)
    b.prefetch(cache)
    cache.keep_only([])
    a.load(cache, problem="DiskFull")
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    a.load(cache)


def test_a_full_disk_is_told_before_any_tensor_is_fetched(model, folder):
    weights = model.weights(DiskCache(folder, keep_free_percent=100))
    weights.reserve(model.tensors)
    for problem in (weights.cache_problem, refusal(weights.prefetch, model.tensors)):
        assert problem.reason == "DiskFull"
        assert f"needs 3.4 MiB more, and 0 B is free on the disk of {folder}" in problem.message
    assert weights.counts == {}


def test_a_disk_that_others_fill_is_freed_of_idle_tensors(server, model, folder, monkeypatch):
    cache, other, capacity = DiskCache(folder), Model(server, "b", seed=1), 3 * model.size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(used=0, free=capacity - used(folder)))
    model.load(cache)
    cache.keep_only([])
    other.weights(cache).reserve(other.tensors)
    capacity = model.size + (200 << 10)
    other.load(cache)
    assert used(folder) <= capacity and other.load(cache) == {"disk": other.size}
    assert refusal(cache.room_for_mapping, 1 << 20, lambda: None).reason == "DiskFull"
    cache.keep_only([])
    cache.room_for_mapping(1 << 20, lambda: None)
    assert capacity - used(folder) >= 1 << 20


def test_a_full_disk_does_not_stop_a_warm_restart(model, folder):
    model.load(DiskCache(folder))
    assert model.load(DiskCache(folder, keep_free_percent=100)) == {"disk": model.size}


def test_a_disk_that_fills_meanwhile_fails_a_staging_but_not_a_load(model, folder, monkeypatch):
    def pwrite(file, data, position, real=os.pwrite):
        if position > 300_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(file, data[:100_000], position)

    monkeypatch.setattr(os, "pwrite", pwrite)
    assert refusal(model.prefetch, DiskCache(folder)).reason == "DiskFull"
    model.load(DiskCache(folder), problem="DiskFull")


def test_a_folder_that_cannot_be_written_is_named_and_a_load_can_do_without(model, folder):
    folder.touch()
    problem = refusal(model.prefetch, DiskCache(folder))
    assert problem.reason == "CacheUnavailable" and str(folder) in problem.message
    assert model.load(DiskCache(folder), problem="CacheUnavailable") == {"source": model.size}
