"""Tests the draft model's KV bookkeeping against a pool whose slots remember the text that they came from."""

import random
from itertools import pairwise

import pytest

from layerline.protocol.plan import PAGE_TOKENS
from layerline_shard.runner.draft.kv_cache import DraftKvCache, fit_to_window


def slot(cached, position):
    return cached.pages[position // PAGE_TOKENS], position % PAGE_TOKENS


def compute(pool, cached, tokens):
    for token in tokens:
        cached.computed.append(token)
        pool[slot(cached, len(cached.computed) - 1)] = tuple(cached.computed)


def compute_backlog(cache, tokens, room=0):
    """Computes what `tokens` lack, and returns how many tokens that was, or None if there is no room."""
    if not (cached := cache.allocate_for(tokens, room)):
        return None
    left = len(cached.backlog)
    compute({}, cached, cached.backlog)
    return left


@pytest.mark.parametrize("seed", range(20))
def test_what_a_sequence_counts_as_computed_is_in_the_pool(seed):
    rng, pool, cache, sequences, reused = random.Random(seed), {}, DraftKvCache(24), [[0]], 0
    for _ in range(150):
        cache.next_round()
        if rng.random() < 0.2:
            parent = rng.choice(sequences)
            sequences = [*sequences[-4:], parent[: rng.randint(1, len(parent))]]
        asking = rng.sample(sequences, rng.randint(1, len(sequences)))
        for sequence in asking:
            sequence += rng.choices([0, 1], k=rng.choice([0, 1, 1, 2, 9]))
        found = [(list(s), cached) for s in asking if (cached := cache.allocate_for(list(s), 3))]
        for tokens, cached in found:
            assert cached.backlog and cached.computed + cached.backlog == tokens
            assert set(cached.pages) <= set(range(24))
            reused += len(cached.computed)
            compute(pool, cached, (cached.backlog + rng.choices([0, 1], k=3))[: rng.randint(0, 30)])
        for _, cached in found:
            for position in range(len(cached.computed)):
                assert pool[slot(cached, position)] == tuple(cached.computed[: position + 1])
    assert reused > 1000


def test_sequences_that_begin_alike_share_pages_and_do_not_undo_each_other():
    cache, system = DraftKvCache(8), list(range(70))
    first, second = [*system, 1], [*system, 2]
    assert (compute_backlog(cache, first), compute_backlog(cache, second)) == (71, 71 - 64)
    cache.next_round()
    assert (compute_backlog(cache, [*first, 3]), compute_backlog(cache, [*second, 4])) == (1, 1)


def test_a_newcomer_waits_until_the_least_recently_used_has_gone_quiet():
    cache, (a, b, c) = DraftKvCache(4), ([token] * 30 for token in range(3))
    for _ in range(40):
        cache.next_round()
        assert compute_backlog(cache, a) and compute_backlog(cache, b) and not compute_backlog(cache, c)
    for _ in range(40):
        cache.next_round()
        left = compute_backlog(cache, c), compute_backlog(cache, a)
    assert left == (1, 1)


def test_a_long_sequence_is_cut_to_the_window_and_seldom_cut_anew():
    views = [fit_to_window(list(range(length)), 128) for length in range(1, 641)]
    assert all(len(view) <= 128 and view[0] == 0 for view in views)
    assert all(view[-48:] == list(range(length))[-48:] for length, view in enumerate(views, 1))
    assert sum(new[:-1] != old for old, new in pairwise(views)) == (640 - 128) // 64


def test_a_sequence_is_neither_continued_nor_shared_under_another_scope():
    cache, left = DraftKvCache(24), []
    for scope in (b"a", b"b", b"a"):
        cache.next_round()
        cached = cache.allocate_for(list(range(40)), 0, scope)
        left.append(len(cached.backlog))
        compute({}, cached, cached.backlog)
    assert left == [40, 40, 1]


@pytest.mark.parametrize("seed", range(10))
def test_a_recurrent_drafts_slots_hold_exactly_what_each_chunk_goes_on_from(seed):
    def run(cached, piece):
        chunk = cached.advance(piece)
        before = slots[chunk.state.source] if chunk.position else []
        assert before == cached.computed[: chunk.position] and chunk.state.position == chunk.position
        slots[chunk.state.target] = before + piece

    rng, slots, cache, reused = random.Random(seed), [None] * 6, DraftKvCache(200, 6), 0
    sequences = [[0], [1], [0, 0]]
    for _ in range(200):
        cache.next_round()
        if rng.random() < 0.05:
            sequences = [*sequences[-3:], rng.choice(sequences)[:20]]
        for sequence in rng.sample(sequences, rng.randint(1, len(sequences))):
            sequence += rng.choices([0, 1], k=rng.choice([0, 1, 1, 2, 9]))
            if cached := cache.allocate_for(list(sequence), 3):
                reused += len(cached.computed)
                run(cached, cached.backlog[: rng.randint(1, 30)])
                for _ in range(0 if cached.backlog else rng.randint(0, 3)):
                    run(cached, [rng.randrange(2)])
    assert reused > 1000
