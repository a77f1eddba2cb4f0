"""Windows and recurrent state hold little, are reused where requests branch, and change no token."""

import asyncio
import random
from collections import Counter
from operator import gt

import pytest

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import MAX_PENDING_TOKENS, PAGE_TOKENS
from layerline.protocol.pool_sizes import window_pool_pages
from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline_coordinator.sequence.sequence import Sequence
from simulation.cluster import ClusterConfig, shard_group, simulate
from simulation.fakes import model
from simulation.group_faults import run_group_faults
from simulation.repetitions import seed_batches
from simulation.scheduler_harness import CONTEXT, REPEATING_SEED, SchedulerHarness
from simulation.stories import ALL

TEXT = random.Random(1).choices(range(1, model.VOCABULARY), k=6000)
each_kind = pytest.mark.parametrize("kind", ["windowed", "hybrid", "mixed"])


@pytest.mark.parametrize("seeds", seed_batches(num_quick=9))
def test_every_output_is_right_and_every_page_comes_back_whatever_happens(seeds):
    seen = sum(map(run_group_faults, seeds), Counter())
    mechanisms = ("cached", "accepted", "compacted", "renumbered", "checkpoint with pending tokens")
    assert min(seen[name] for name in mechanisms) >= len(seeds) // 10


def harness_of(kind, pages=600, window_pages=200, state_slots=16, window=40, **settings):
    profile = model.profile(3, CONTEXT, 1, kind=kind, window=window)
    pools = window_pages * bool(profile.window), state_slots
    return SchedulerHarness(pages, version=model.ModelVersion(0, profile), pools=pools, **settings)


def cached_for(harness, prompt, **request):
    """Runs a request to its end, and returns how many tokens the prefix cache spared it."""
    sequence = harness.add(prompt, **request)
    harness.finish()
    return sequence.num_cached_tokens


def chunks_until_done(harness):
    """Completes every step, and yields each one's chunks before it runs."""
    harness.send()
    while harness.in_flight:
        yield from harness.in_flight[0].chunks
        harness.complete_step()


@pytest.mark.parametrize("stages", [1, 2])
def test_the_least_pools_run_a_long_prompt_in_whole_chunks(stages):
    least = window_pool_pages(40, 64)
    harness = harness_of("mixed", window_pages=least, state_slots=1, stages=stages, guesses=0)
    harness.add(TEXT[:640], max_tokens=41)
    assert harness.finish() == (10 + 40, 640 + 40)


def test_a_long_sequence_leaves_few_window_pages_even_in_a_large_pool():
    harness, most = harness_of("windowed", window_pages=500, window=256, step_tokens=64), 0
    harness.add(TEXT[:5000], max_tokens=20)
    for _ in chunks_until_done(harness):
        most = max(most, len(harness.kv[0]))
    # It has its window, a chunk or two, and the 256 tokens before the last window.
    assert 256 < most * PAGE_TOKENS <= 256 + 256 + 2 * 64
    assert len(harness.kv[1]) * PAGE_TOKENS > 4990


def test_as_many_long_sequences_run_at_once_as_the_window_pool_is_sized_for():
    harness, most = harness_of("windowed", window_pages=window_pool_pages(40, 64, sequences=3)), 0
    for number in range(5):
        harness.add(TEXT[200 * number :][:200], max_tokens=40)
    for _ in chunks_until_done(harness):
        most = max(most, len(harness.scheduler.running))
    assert (most, harness.scheduler.recomputed_tokens) == (3, 0)


@each_kind
@pytest.mark.parametrize("length", [2001, 2012])
def test_a_next_turn_that_renders_the_prompt_s_end_differently_computes_little(kind, length):
    harness = harness_of(kind, window_pages=20, state_slots=3, step_tokens=256)
    cached_for(harness, TEXT[:length], max_tokens=100)
    assert cached_for(harness, TEXT[: length - 4] + TEXT[-30:]) >= length - 24


@each_kind
@pytest.mark.parametrize("max_tokens", range(40, 56, 3))
def test_a_next_turn_that_keeps_the_output_resumes_at_its_last_page(kind, max_tokens):
    harness = harness_of(kind)
    first = harness.add(TEXT[:100], max_tokens, REPEATING_SEED)
    harness.finish()
    assert harness.scheduler.accepted_tokens
    assert cached_for(harness, first.tokens + TEXT[-9:]) == (len(first.tokens) - 1) // 16 * 16


@each_kind
def test_a_shared_system_prompt_is_kept_once_a_second_request_has_shown_where_it_ends(kind):
    harness = harness_of(kind, window_pages=16, state_slots=4)
    cached = [cached_for(harness, TEXT[:300] + TEXT[1000 * n :][:200]) for n in range(1, 6)]
    assert cached == [0, 0, 288, 288, 288]


@each_kind
@pytest.mark.parametrize("stages", [1, 3])
def test_prompts_that_come_together_compute_their_common_start_once(kind, stages):
    harness = harness_of(kind, stages=stages)
    for prompt in 3 * [TEXT[:300]] + [TEXT[:200] + TEXT[-20:]]:
        harness.add(prompt)
    assert harness.finish()[1] == 300 + 2 * (300 - 288) + (220 - 192)


@pytest.mark.parametrize("num_system_prompts", [1, 2])
def test_more_clients_than_slots_still_share_their_system_prompts(num_system_prompts):
    harness = harness_of("hybrid", state_slots=11, step_tokens=256, guesses=0)
    starts = [TEXT[200 * n :][:200] for n in range(num_system_prompts)]
    crowd = [harness.add(starts[n % len(starts)] + TEXT[1000 + 80 * n :][:80], 3 + n % 7) for n in range(30)]
    harness.finish()
    assert sum(not sequence.num_cached_tokens for sequence in crowd) == len(starts)


@pytest.mark.parametrize("keeps_output", [True, False])
def test_every_turn_of_busy_chats_resumes_with_three_slots_for_each(keeps_output):
    harness, rng = harness_of("hybrid", state_slots=12, step_tokens=256, guesses=0), random.Random(0)
    turns = {harness.add(TEXT[100 * n :][:100], 20 + 9 * n, REPEATING_SEED): 0 for n in range(4)}
    harness.send()
    while turns:
        harness.complete_step()
        for last in [sequence for sequence in turns if sequence.done]:
            turn = turns.pop(last)
            assert bool(last.num_cached_tokens) == bool(turn)
            if turn < 3:
                history = last.tokens if keeps_output else last.tokens[: last.num_prompt_tokens - 3]
                prompt = history + rng.sample(TEXT, 90)
                turns[harness.add(prompt, rng.randint(20, 50), REPEATING_SEED)] = turn + 1
                harness.send()


def test_more_choices_than_slots_compute_their_prompt_once():
    harness = harness_of("hybrid", state_slots=4)
    for _ in range(8):
        harness.add(TEXT[:300], request_id=1)
    assert harness.finish()[1] == 300 + 7 * (300 - 288)


@each_kind
def test_only_the_same_key_and_salt_share_a_window_or_a_checkpoint(kind):
    harness, scopes = harness_of(kind), [{}, {"client": "a"}, {"client": "a", "cache_salt": "x"}]
    for scope in scopes:
        harness.add(TEXT[:100], **scope)
    assert harness.finish()[1] == 300
    assert [cached_for(harness, TEXT[:96], **scope) for scope in [*scopes, {"client": "b"}]] == [
        80,
        80,
        80,
        0,
    ]


@pytest.mark.parametrize(("length", "steps"), [(60, 1), (200, 2), (2000, 9)])
def test_checkpoints_cost_a_prompt_at_most_one_step_and_a_short_one_none(length, steps):
    harness = harness_of("hybrid", step_tokens=256)
    harness.add(TEXT[:length])
    assert harness.finish() == (steps, length)


def test_decoding_writes_another_slot_once_a_page_and_goes_between_two():
    harness = harness_of("hybrid", guesses=0)
    sequence = harness.add(TEXT[:8], max_tokens=100)
    slots = [chunk.state for chunk in chunks_until_done(harness)]
    assert sum(each.source != each.target for each in slots) == (len(sequence.tokens) - 2) // 16 > 3
    assert {each.target for each in slots} == {0, 1}


def test_an_output_that_passes_another_request_s_checkpoint_leaves_it_there():
    harness = harness_of("hybrid")
    first = harness.add(TEXT[:40], max_tokens=100, seed=REPEATING_SEED)
    harness.finish()
    assert len(first.tokens) == 140
    cached_for(harness, first.tokens[:90])
    cached_for(harness, TEXT[:40], max_tokens=100, seed=REPEATING_SEED)
    assert cached_for(harness, first.tokens[:90]) == 80


def test_no_chunk_leaves_more_draft_tokens_pending_than_a_slot_holds():
    harness = harness_of("hybrid", guesses=31)
    harness.add(TEXT[:8], max_tokens=200, seed=REPEATING_SEED)
    assert max(len(chunk.draft_tokens) for chunk in chunks_until_done(harness)) == MAX_PENDING_TOKENS


@pytest.mark.parametrize("kind", ["windowed", "mixed"])
def test_draft_tokens_keep_their_page_when_the_prompt_s_last_chunk_completes_before_them(kind):
    harness = harness_of(kind, stages=2, step_tokens=31)
    harness.finish()
    # The prompt's last token ends a page, and goes in a step of its own with draft tokens for the next page.
    prompt = [model.repeated_token(REPEATING_SEED, position) for position in range(32)]
    harness.add(prompt, max_tokens=20, seed=REPEATING_SEED)
    harness.send()
    assert [len(step.chunks[0].draft_tokens) > 0 for step in harness.in_flight] == [False, True]
    harness.add(TEXT[:20])  # It would take that page if it were free.
    harness.complete_step()
    harness.complete_step()
    assert harness.scheduler.accepted_tokens
    harness.finish()


def test_after_an_error_in_a_chunk_with_draft_tokens_the_state_does_not_take_it_in_twice():
    harness = harness_of("hybrid")
    sequence = harness.add(TEXT[:8], max_tokens=60, seed=REPEATING_SEED)
    next(chunk for chunk in chunks_until_done(harness) if chunk.draft_tokens and chunk.position > 20)
    result = harness.run(harness.in_flight.popleft())
    result.samples[0].error = "not finite"
    assert not harness.scheduler.complete(result)
    harness.finish()
    assert sequence.speculation_disabled and 0 < harness.scheduler.recomputed_tokens <= 16


@pytest.mark.parametrize(("kind", "most"), [("windowed", 0), ("hybrid", 512)])
def test_a_lost_step_sends_a_long_prompt_back_no_further_than_its_last_checkpoint(kind, most):
    harness = harness_of(kind, state_slots=2, step_tokens=100)
    harness.add(TEXT[:2000])
    next(chunk for chunk in chunks_until_done(harness) if chunk.position > 1300)
    harness.lose_steps(num_run=1)
    harness.finish()
    assert bool(most) <= harness.scheduler.recomputed_tokens <= most


@each_kind
def test_after_a_loss_streams_are_recomputed_before_any_other_prompt(kind):
    harness = harness_of(kind, guesses=0)
    streams = [harness.add(TEXT[300 * n :][:300], max_tokens=50, client="a") for n in range(2)]
    next(_ for _ in chunks_until_done(harness) if all(stream.begun for stream in streams))
    computed, lengths = sum(s.num_computed_tokens for s in streams), [len(s.tokens) for s in streams]
    late = harness.add(TEXT[-200:], client="b")
    harness.lose_steps(num_run=1, lost_layer=0)
    next(_ for _ in chunks_until_done(harness) if late.pages)
    assert all(s.num_scheduled_tokens >= length - 1 for s, length in zip(streams, lengths, strict=True))
    harness.finish()
    assert (harness.scheduler.recomputed_tokens, harness.scheduler.cached_tokens) == (computed, 0)


@each_kind
def test_after_a_loss_streams_that_fit_only_by_sharing_their_start_all_go_on(kind):
    harness = harness_of(kind, pages=75, window_pages=20, guesses=0)
    streams = [harness.add(TEXT[:800] + TEXT[1000 * n :][:70], 60, REPEATING_SEED) for n in (1, 2)]
    next(_ for _ in chunks_until_done(harness) if all(len(stream.tokens) > 900 for stream in streams))
    harness.lose_steps(lost_layer=0)
    lengths = [len(stream.tokens) for stream in streams]
    next(_ for _ in chunks_until_done(harness) if all(map(gt, (len(s.tokens) for s in streams), lengths)))
    assert not any(stream.done for stream in streams)
    assert harness.scheduler.recomputed_tokens < 1100


@each_kind
def test_a_scored_prompt_takes_no_hit_and_leaves_no_duplicate(kind):
    harness = harness_of(kind)
    cached_for(harness, TEXT[:100])
    before = {group: set(pool.cached) for group, pool in harness.scheduler.pools.items()}
    assert cached_for(harness, TEXT[:100], alternatives=0, score_from=1) == 0
    assert {group: set(pool.cached) for group, pool in harness.scheduler.pools.items()} == before


@each_kind
@pytest.mark.parametrize("length", [96, 100])
def test_a_saved_conversation_serves_the_next_turn_even_if_its_last_token_merges(kind, length):
    def parked(harness, purpose):
        tokens = TEXT[: harness.scheduler.parking.num_tokens_to_hold(length)]
        sequence = Sequence([*tokens, 0], CONTEXT, Sampling(), False, parked=purpose)
        sequence.uses_prefix_cache = purpose == "exporting"
        harness.scheduler.add(sequence)
        harness.finish()
        return sequence

    def pages_of(harness, sequence, layer):
        parking, held = harness.scheduler.parking, len(sequence.tokens) - 1
        (group,) = harness.scheduler.groups_of(layer)
        first = parking.first_window_position(held) * (group is CacheGroup.WINDOW)
        return parking.pages_at(sequence, group, range(first, held))

    source, target = harness_of(kind), harness_of(kind, window_pages=5, state_slots=1)
    exported, imported = parked(source, "exporting"), parked(target, "importing")
    target.scheduler.parking.begin_import(imported)
    for layer, cache in source.kv.items():
        pages = zip(pages_of(source, exported, layer), pages_of(target, imported, layer), strict=True)
        target.kv[layer] = {new: cache[old] for old, new in pages}
    target.scheduler.parking.publish(imported)
    target.scheduler.remove(imported)
    assert cached_for(target, TEXT[: length - 1] + TEXT[-9:], max_tokens=5) == (length - 1) // 16 * 16


@pytest.mark.parametrize("window_pages", [(0, 12), (12, 0)], ids=["on", "off"])
def test_a_plan_that_turns_the_window_pool_on_or_off_loses_no_stream(window_pages):
    async def play(cluster):
        cluster.restart_operator(after=1000)
        cluster.clients.start(3)
        directive = cluster.state.directive
        for size in window_pages:
            sizing = directive.plan.sizing.model_copy(update={"window_pages": size})
            plan, before = directive.plan.model_copy(update={"sizing": sizing}), cluster.state.counters
            await cluster.send_directive(directive.model_copy(update={"plan": plan}))
            await asyncio.sleep(6)
            assert cluster.state.plan == plan
        assert cluster.state.counters.recomputed_tokens > before.recomputed_tokens
        assert not cluster.state.counters.recoveries
        await cluster.clients.stop()

    profile = model.profile(8, 128, 64 << 10, kind="windowed")
    simulate(ClusterConfig({"shards": [shard_group("a", 2, ALL)]}, profile), play)
