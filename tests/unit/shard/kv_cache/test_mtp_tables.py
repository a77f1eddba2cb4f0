"""Tests that the tables which proposals keep are those that looking at every page would give."""

import random
from itertools import count

import numpy as np
import pytest

from layerline.models.cache_spec import CacheGroup
from layerline.models.mtp_head import SCRATCH_PAGES_EACH
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline_shard.backends.batch import Batch
from layerline_shard.kv_cache.mtp_tables import MtpTables
from support.ops import NATIVE, backend

SCRATCH = 1_000_000


class Pool:
    """An `MtpPool` that has the head's KV in every page but those that are `lost`."""

    layers = range(2)

    def __init__(self):
        self.lost, self.num_looked_at = set(), 0

    def num_losses(self, _):
        return len(self.lost)

    def whole(self, pages):
        self.num_looked_at += len(pages)
        return np.array([page for page in pages if page not in self.lost], np.int32)

    def scratch_pages(self, number):
        return range(SCRATCH + number * SCRATCH_PAGES_EACH, SCRATCH + (number + 1) * SCRATCH_PAGES_EACH)


def batch_of(slots, positions, tables, checked):
    firsts = np.cumsum([0, *map(len, tables)])
    chunks = np.array([(row, 1, at, firsts[row]) for row, at in enumerate(positions)], np.int32)
    pages, slots = np.concatenate(tables, dtype=np.int32), np.array(slots)
    return Batch(chunks, pages, len(chunks), 0, sequence_slots=slots, checked_pages=np.array(checked))


@pytest.mark.parametrize("name", [NATIVE[0], "triton"])
def test_a_proposal_attends_to_the_whole_pages_its_last_page_and_scratch_pages_of_its_own(name):
    rng, pool, ops, new_pages, running = random.Random(0), Pool(), backend(name), count(), {}
    tables = MtpTables(pool, ops.device, in_place=name == "triton")
    for _ in range(60 if name == "triton" else 600):
        slots, rows = rng.sample(range(22), rng.randint(1, 20)), []
        for slot in slots:
            position, pages = running.get(slot, (0, [])) if slot and rng.random() < 0.95 else (0, [])
            # A step may replace pages, as a move or a copy of a shared page does.
            kept = rng.randint(0, position // PAGE_TOKENS) if rng.random() < 0.1 else position // PAGE_TOKENS
            end = position + rng.choice([1, 2, 4, 16, 37])
            pages = pages[:kept] + [next(new_pages) for _ in range(pages_for(end) - kept)]
            running[slot] = end, pages
            rows.append((position, pages, kept))
        if rng.random() < 0.1:
            pool.lost.add(rng.choice(pages))
        numbers = rng.sample(range(len(slots)), rng.randint(0, min(16, len(slots))))
        ends = [running[slots[number]][0] for number in numbers]
        own = tables.follow(batch_of(slots, *zip(*rows, strict=True)), list(zip(numbers, ends, strict=True)))
        assert len({table.number for table in own}) == len(numbers)
        for drafted in range(rng.randint(0, 3) if own else 0):
            batch = tables.batch_of(own, [end + drafted for end in ends], np.zeros(len(own), np.int64))
            seen = ops.upload(batch).paging[CacheGroup.FULL].page_table if batch.slot_tables else batch.pages
            for number, end, table, (*_, at, first) in zip(numbers, ends, own, batch.chunks, strict=True):
                *earlier, last = running[slots[number]][1]
                whole = [page for page in earlier if page not in pool.lost]
                assert at == end + drafted - PAGE_TOKENS * (len(earlier) - len(whole))
                expected = [*whole, last, *pool.scratch_pages(table.number)][: pages_for(at + 1)]
                assert seen[first : first + len(expected)].tolist() == expected


def test_a_page_is_looked_at_once_however_many_proposals_follow_it():
    pool = Pool()
    tables = MtpTables(pool, backend(NATIVE[0]).device, in_place=True)
    for position in range(8000, 8100):
        pages = np.arange(pages_for(position + 1))
        tables.follow(batch_of([3], [position], [pages], [position // PAGE_TOKENS]), [(0, position + 1)])
    assert pool.num_looked_at == len(pages) - 1
