"""Tests the pools of the cache groups: what they refuse, and what they keep through copies and resizing."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheId, CacheSpec
from layerline.models.features import KvShape, StateRule, StateShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import KvRows, Pages, SequenceChunk, StateSlots, Step
from layerline.protocol.shard_requests import PullPagesRequest, ReadRowsRequest
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.kv_cache.kv_pool import KvPool

KV, WINDOW = KvShape(1, 32, 32), 20
STATE = StateShape(StateRule.DELTA, heads=4, key_heads=2, key_size=16, value_size=32, conv_width=4)
_RNG = np.random.default_rng(0)
FULL, WINDOWED, RECURRENT = CacheSpec(KV), CacheSpec(KV, WINDOW), CacheSpec(STATE)
POOLED, RECENT = CacheSpec(KvShape.of_rows(32, ratio=4)), CacheSpec(KvShape.of_rows(16, exact=True), 4)


def pool_of(*specs, pages=8, window_pages=0, state_slots=4):
    """Its memory is random, as if other requests had used it. A layer has a cache, a list or None."""
    specs = [spec if isinstance(spec, list) else [spec] * bool(spec) for spec in specs]
    pool = KvPool(specs, ModelOptions(), torch.device("cpu"))
    pool.set_sizes(pages, window_pages, state_slots)
    for layer in range(len(specs)):
        pool.add(layer)
        for cache in pool[layer]:
            cache.tensor.numpy()[...] = _RNG.integers(1, 64, cache.tensor.shape, np.uint8)
    return pool


def chunk(position, length, slots=None, window_pages=(), drafted=0):
    """`slots` are the source, the target and the position of the source's state."""
    return SequenceChunk(
        position=position,
        length=length,
        pages=range(pages_for(position + length)),
        window_pages=window_pages,
        draft_tokens=[0] * drafted,
        state=slots and StateSlots(source=slots[0], target=slots[1], position=slots[2]),
    )


def mark(pool, *chunks, layers=range(9)):
    pool.mark_written(layers, batch_of(chunks))


def read(pool, layers, pages=(), **others):
    request = PullPagesRequest(epoch=1, revision="", source_address="", layers=layers, pages=pages, **others)
    return list(pool.read(request))


def saved_rows(pool, pages, tokens, **place):
    return pool.read_rows(ReadRowsRequest(revision="", layer=0, pages=pages, tokens=tokens, **place))


@pytest.mark.parametrize("pages", [6, 20])
def test_a_pool_is_resized_on_a_device_with_no_room_for_both_sizes(monkeypatch, pages):
    def allocate_if_empty(*arguments, **options):
        if taken and not taken.expired():
            raise torch.OutOfMemoryError
        return LayerCache(*arguments, **options)

    taken = None
    monkeypatch.setattr("layerline_shard.kv_cache.kv_pool.LayerCache", allocate_if_empty)
    pool = KvPool([[FULL]], ModelOptions(), torch.device("cpu"))
    pool.set_sizes(4)
    pool.add(0)
    data = np.random.default_rng(0).bytes(pool[0][0][[0, 2, 3]].nbytes)
    written = Pages(layer=0, pages=[0, 2, 3], filled=bytes([16, 16, 5]), data=data)
    pool.write(written)
    taken = StorageWeakRef(pool[0][0].tensor.untyped_storage())
    pool.set_sizes(pages)
    pool.resize_cache(CacheId(0))
    assert len(pool[0][0].tensor) == pages
    assert read(pool, [0], pages=(0, 2, 3)) == [written]


@pytest.mark.parametrize(
    ("sizes", "order"), [((9, 2, 4), [1, 0]), ((6, 4, 5), [0, 2]), ((9, 5, 3), [2, 0, 1]), ((8, 4, 4), [])]
)
def test_a_pool_that_shrinks_gives_up_its_memory_before_another_grows(sizes, order):
    pool = pool_of(FULL, WINDOWED, RECURRENT, None, window_pages=4)
    pool.set_sizes(*sizes)
    assert pool.caches_to_resize() == list(map(CacheId, order))


def test_a_layer_that_grows_frees_its_old_memory_as_it_goes_and_no_export_sees_that(monkeypatch):
    def free_and_read(old, pages):
        free_pages(old, pages)
        freed.append((len(pages), bool(old[pages[0]].any())))
        reads.append(background.submit(saved_rows, pool, [0], 16))
        wait(reads, timeout=0.02)

    pool, free_pages, freed, reads = pool_of(FULL, pages=5000), LayerCache.free_pages, [], []
    mark(pool, chunk(0, 16 * 5000))
    before, rows = pool[0][0].tensor.clone(), saved_rows(pool, [0], 16)
    monkeypatch.setattr(LayerCache, "free_pages", free_and_read)
    pool.set_sizes(5001)
    with ThreadPoolExecutor(1) as background:
        pool.resize_cache(CacheId(0))
    assert freed == [(2048, False), (2048, False), (904, False)]  # A page has 2 KiB.
    assert pool[0][0].tensor[:5000].equal(before) and [read.result() for read in reads] == [rows] * 3


def test_a_window_needs_exactly_the_pages_that_its_first_token_sees():
    pool = pool_of(FULL, WINDOWED, window_pages=4)
    mark(pool, chunk(0, 40, window_pages=[3, 2, 1]))
    mark(pool, chunk(35, 1, window_pages=[2, 1]))  # It sees positions 16 to 35.
    with pytest.raises(ValueError, match="do not cover its window"):
        mark(pool, chunk(34, 1, window_pages=[2, 1]))
    pool.free_and_move(range(2), Step(free_window_pages=[3], free_pages=[7]))
    mark(pool, chunk(40, 9, window_pages=[3, 2, 1, 0]))  # The freed page is behind the window.
    with pytest.raises(ValueError, match="past the positions"):
        mark(pool, chunk(34, 1, window_pages=[3, 2, 1]))
    with pytest.raises(ValueError, match="outside the pool"):
        mark(pool, chunk(0, 1, window_pages=[4]))


@pytest.mark.parametrize(("window_pages", "sent"), [(0, [1]), (4, [])])
def test_a_step_must_agree_with_the_pool_on_whose_numbers_windows_use(window_pages, sent):
    with pytest.raises(ValueError, match="disagree"):
        mark(pool_of(WINDOWED, window_pages=window_pages), chunk(0, 1, window_pages=sent))


@pytest.mark.parametrize(("window_pages", "filled"), [(0, [0, 5]), (4, [5, 0])])
def test_the_full_groups_operations_reach_windows_only_if_they_share_its_numbers(window_pages, filled):
    pool = pool_of(WINDOWED, window_pages=window_pages)
    mark(pool, chunk(0, 5, window_pages=[0] if window_pages else []))
    pool.free_and_move(range(1), Step(moved_pages={0: 1}))
    pool.free_and_move(range(1), Step(free_pages=[0]))
    (copy,) = read(pool, [0], **{"window_pages" if window_pages else "pages": (0, 1)})
    assert list(copy.filled) == filled


@pytest.mark.parametrize(
    ("chunks", "complaint"),
    [
        ([chunk(7, 1, (0, 0, 7))], None),
        ([chunk(10, 1, (0, 0, 7))], None),
        ([chunk(7, 1, (0, 1, 7)), chunk(9, 2, (0, 2, 7)), chunk(0, 1, (1, 3, 0))], None),
        ([chunk(11, 1, (0, 0, 7))], "does not start where"),
        ([chunk(8, 1, (0, 0, 8))], "does not start where"),
        ([chunk(7, 1, (0, 0, 6))], "does not start where"),
        ([chunk(7, 1, (1, 1, 7))], "does not start where"),
        ([chunk(3, 1, (1, 1, 0))], "does not start where"),
        ([chunk(6, 1, (0, 0, 7))], "no recurrent state to go on from"),
        ([chunk(0, 1), chunk(7, 1, (0, 0, 7))], "no recurrent state to go on from"),
        ([chunk(0, 1)], "lacks the slots"),
        ([chunk(0, 9, (1, 1, 0), drafted=8)], "would leave 8 pending"),
        ([chunk(7, 1, (0, 4, 7))], "outside the pool"),
        ([chunk(7, 1, (4, 0, 7))], "outside the pool"),
        ([chunk(7, 1, (0, 0, 7)), chunk(7, 1, (0, 1, 7))], "another chunk of the step uses"),
        ([chunk(7, 1, (0, 1, 7)), chunk(0, 1, (0, 1, 0))], "another chunk of the step uses"),
    ],
)
def test_a_chunk_goes_on_only_from_what_its_slot_holds(chunks, complaint):
    pool = pool_of(RECURRENT, None, RECURRENT)
    mark(pool, chunk(0, 10, (0, 0, 0), drafted=3))
    if not complaint:
        mark(pool, *chunks)
        return
    with pytest.raises(ValueError, match=complaint):
        mark(pool, *chunks)
    mark(pool, chunk(10, 1, (0, 0, 7)))  # The refusal has changed nothing.


def test_every_layer_must_have_the_state_and_no_chunk_updates_it_twice():
    pool, second = pool_of(RECURRENT, None, RECURRENT), chunk(5, 1, (2, 2, 5))
    mark(pool, chunk(0, 5, (2, 2, 0)), layers=range(2))
    with pytest.raises(ValueError, match="does not start where"):
        mark(pool, second)
    mark(pool, second, layers=range(2))
    with pytest.raises(ValueError, match="does not start where"):
        mark(pool, second, layers=range(2))


def test_each_group_survives_a_move_compaction_and_resizing():
    def contents(pool, page, window_page, slot):
        copies = read(pool, range(4), (page,), window_pages=(window_page,), state_slots=(slot,))
        return [(copy.layer, copy.filled, copy.data) for copy in copies]

    specs = [FULL, POOLED, RECENT], None, WINDOWED, [RECURRENT, RECENT]
    source, target = (pool_of(*specs, window_pages=6) for _ in range(2))
    first = chunk(0, 10, (3, 3, 0), [5], drafted=2)
    first.pages[:] = [7]
    mark(source, first)
    expected = contents(source, 7, 5, 3)
    assert [layer for layer, *_ in expected] == [0, 0, 0, 2, 3, 3]

    for copy in read(source, range(4), (7,), window_pages=(5,), state_slots=(3,)):
        target.write(copy)
    moves = Step(moved_pages={7: 0}, moved_window_pages={5: 1}, moved_state_slots={3: 2})
    target.free_and_move(range(4), moves)
    for sizes in [(1, 2, 3), (20, 9, 12)]:
        target.set_sizes(*sizes)
        for cache in target.caches_to_resize():
            target.resize_cache(cache)
        assert contents(target, 0, 1, 2) == expected
    mark(target, chunk(9, 1, (2, 11, 8), [1]))
    target.free_and_move(range(4), Step(free_state_slots=[2]))
    with pytest.raises(ValueError, match="does not start where"):
        mark(target, chunk(9, 1, (2, 11, 8), [1]))


def test_a_slot_of_megabytes_travels_in_a_message_of_its_own():
    large = StateShape(StateRule.DELTA, 32, 16, 128, 128, 4)
    copies = read(pool_of(CacheSpec(large), state_slots=3), [0], state_slots=(0, 1, 2))
    assert [len(copy.data) for copy in copies] == [large.slot_bytes] * 3


def test_a_saved_slot_has_the_state_and_the_convolutions_history_and_nothing_else():
    source, target = pool_of(RECURRENT), pool_of(RECURRENT)
    mark(source, chunk(0, 16, (1, 1, 0)))
    saved = saved_rows(source, [1], 16)
    state, history = source[0][0].state[1], source[0][0].history[1, :3, : STATE.conv_channels]
    assert saved == state.numpy().tobytes() + history.numpy().tobytes()
    with pytest.raises(LayerlineError, match="after 32 tokens"):
        saved_rows(source, [1], 32)

    target.write_rows(KvRows(layer=0, pages=[2], tokens=16, data=bytes(len(saved)) + saved), rank=1)
    assert saved_rows(target, [2], 16) == saved
    with pytest.raises(ValueError, match="does not start where"):
        mark(target, chunk(17, 1, (2, 2, 16)))
    mark(target, chunk(16, 1, (2, 2, 16)))


def test_each_of_a_layers_caches_must_have_the_positions_before_a_chunk():
    source, target = (pool_of([FULL, POOLED, RECENT]) for _ in range(2))
    mark(source, chunk(0, 20))
    for copy in read(source, [0], (0, 1)):
        with pytest.raises(ValueError, match="past the positions"):
            mark(target, chunk(20, 1))
        target.write(copy)
    mark(target, chunk(20, 1))


@pytest.mark.parametrize("ratio", [1, 4, 16, 128])
def test_a_saved_cache_has_the_rows_that_its_tokens_end_and_no_unused_slot(ratio):
    spec, tokens = CacheSpec(KvShape.of_rows(16, ratio=ratio, exact=True)), 16 * 18 + 7
    source, target = (pool_of([FULL, spec], pages=19) for _ in range(2))
    keys = torch.randn(tokens, 1, 16, generator=torch.Generator().manual_seed(0))
    source[0][1].store(batch_of([chunk(0, tokens)]), keys, None)
    saved = b""
    for start in range(0, tokens, 48):
        count, place = min(48, tokens - start), {"cache": 1, "position": start}
        pages = range(start // 16, pages_for(start + count))
        saved += (data := saved_rows(source, pages, count, **place))
        target.write_rows(KvRows(layer=0, pages=pages, tokens=count, data=data, **place), rank=1)
    assert (
        saved == keys[ratio - 1 :: ratio].numpy().tobytes() == saved_rows(target, range(19), tokens, cache=1)
    )
    assert list(read(target, [0], range(19))[-1].filled) == [16] * 18 + [7]
