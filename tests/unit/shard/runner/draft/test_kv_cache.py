"""The draft's record of its KV pool, against a pool whose slots remember the text that they came from."""

import random
from itertools import pairwise

import pytest

from layerline.protocol.plan import PAGE_TOKENS
from layerline_shard.runner.draft.kv_cache import DraftKvCache, fit_to_window


def slot(trail, position):
    return trail.pages[position // PAGE_TOKENS], position % PAGE_TOKENS


def compute(pool, trail, tokens):
    for token in tokens:
        trail.computed.append(token)
        pool[slot(trail, len(trail.computed) - 1)] = tuple(trail.computed)


def followed(trails, tokens, room=0):
    """How many tokens were left to compute, or None without room."""
    if not (trail := trails.follow(tokens, room)):
        return None
    left = len(trail.backlog)
    compute({}, trail, trail.backlog)
    return left


@pytest.mark.parametrize("seed", range(20))
def test_what_a_trail_counts_as_computed_is_in_the_pool(seed):
    rng, pool, trails, sequences, reused = random.Random(seed), {}, DraftKvCache(24), [[0]], 0
    for _ in range(150):
        trails.next_round()
        if rng.random() < 0.2:
            parent = rng.choice(sequences)
            sequences = [*sequences[-4:], parent[: rng.randint(1, len(parent))]]
        asking = rng.sample(sequences, rng.randint(1, len(sequences)))
        for sequence in asking:
            sequence += rng.choices([0, 1], k=rng.choice([0, 1, 1, 2, 9]))
        found = [(list(s), trail) for s in asking if (trail := trails.follow(list(s), 3))]
        for tokens, trail in found:
            assert trail.backlog and trail.computed + trail.backlog == tokens
            assert set(trail.pages) <= set(range(24))
            reused += len(trail.computed)
            compute(pool, trail, (trail.backlog + rng.choices([0, 1], k=3))[: rng.randint(0, 30)])
        for _, trail in found:
            for position in range(len(trail.computed)):
                assert pool[slot(trail, position)] == tuple(trail.computed[: position + 1])
    assert reused > 1000


def test_sequences_that_begin_alike_share_pages_and_do_not_undo_each_other():
    trails, system = DraftKvCache(8), list(range(70))
    first, second = [*system, 1], [*system, 2]
    assert (followed(trails, first), followed(trails, second)) == (71, 71 - 64)
    trails.next_round()
    assert (followed(trails, [*first, 3]), followed(trails, [*second, 4])) == (1, 1)


def test_a_newcomer_waits_until_the_least_recently_used_has_gone_quiet():
    trails, (a, b, c) = DraftKvCache(4), ([token] * 30 for token in range(3))
    for _ in range(40):
        trails.next_round()
        assert followed(trails, a) and followed(trails, b) and not followed(trails, c)
    for _ in range(40):
        trails.next_round()
        left = followed(trails, c), followed(trails, a)
    assert left == (1, 1)


def test_a_long_sequence_is_cut_to_the_window_and_seldom_cut_anew():
    views = [fit_to_window(list(range(length)), 128) for length in range(1, 641)]
    assert all(len(view) <= 128 and view[0] == 0 for view in views)
    assert all(view[-48:] == list(range(length))[-48:] for length, view in enumerate(views, 1))
    assert sum(new[:-1] != old for old, new in pairwise(views)) == (640 - 128) // 64


def test_a_trail_is_neither_continued_nor_shared_under_another_scope():
    trails, left = DraftKvCache(24), []
    for scope in (b"a", b"b", b"a"):
        trails.next_round()
        trail = trails.follow(list(range(40)), 0, scope)
        left.append(len(trail.backlog))
        compute({}, trail, trail.backlog)
    assert left == [40, 40, 1]
