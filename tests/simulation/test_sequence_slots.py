"""What steps bring to shards that keep sequence slots, and when tokens are scheduled ahead."""

import random

import pytest

from layerline.protocol.plan import MAX_STEP_ROWS, sequence_slots_for
from layerline.protocol.sequence_slots import LAST_SAMPLED
from layerline.rpc.channels import OPTIONS
from layerline_coordinator.sequence import draft_proposer
from simulation.cluster import ClusterConfig, shard_group, simulate
from simulation.fakes import model
from simulation.invariants import check_at_rest
from simulation.scheduler_harness import CONTEXT, RANDOM_SEED, REPEATING_SEED, TEXT, SchedulerHarness
from simulation.stories import ALL


def started(*arguments, **options):
    """Returns a harness whose first step, which only frees the new pools' pages, is complete."""
    harness = SchedulerHarness(*arguments, **options)
    harness.finish()
    return harness


def prompt(number, length=3):
    return random.Random(number).choices(range(1, model.VOCABULARY), k=length)


def allow_everything(harness, mask=b"\xff"):
    """Stands in for the grammars' matchers."""
    for sequence in harness.scheduler.waiting if not harness.scheduler.running else harness.scheduler.running:
        if sequence.grammar_state and not sequence.num_samples_in_flight:
            sequence.grammar_state.masks = [mask]


def next_steps(harness, count):
    """Completes so many steps, and returns each as it was sent."""
    steps = []
    for _ in range(count):
        allow_everything(harness)
        harness.send()
        steps.append(harness.in_flight[0])
        harness.complete_step(send=False)
    return steps


def num_ahead(step):
    return step.tokens[:].count(LAST_SAMPLED)


@pytest.mark.parametrize("kind", model.KINDS)
@pytest.mark.parametrize("options", [{}, {"penalty": True}, {"grammar": "any"}], ids=str)
def test_a_decode_step_is_as_small_after_a_long_prompt_as_after_a_short_one(kind, options):
    def most_bytes(length):
        version = model.ModelVersion(0, model.profile(3, CONTEXT, 1, kind=kind, window=600))
        pools = 100 * bool(version.profile.window), 4
        harness = started(100, 1, 1024, version=version, pools=pools, shards="slots", guesses=0)
        harness.add(prompt(0, length), 20, REPEATING_SEED, **options)
        return max(step.ByteSize() for step in next_steps(harness, 19)[2:])

    # Larger numbers take a few more bytes.
    assert most_bytes(1000) <= most_bytes(10) + 12


def test_the_draft_model_is_sent_a_sequence_once_for_each_pipeline():
    harness = started(has_draft=True, shards="slots", lookup=False)
    harness.add(TEXT[:40], 200, REPEATING_SEED + 2)
    for _ in range(2):
        drafts = [c.draft for step in next_steps(harness, 6) for c in step.chunks if c.HasField("draft")]
        assert len(drafts) > 3 and [bool(draft.history) for draft in drafts].index(True) == 0
        assert sum(bool(draft.history) for draft in drafts) == 1
        harness.lose_steps()


def test_sequences_beyond_the_slots_run_without_and_take_those_that_come_free():
    harness = started(700, step_tokens=1024, step_rows=MAX_STEP_ROWS, shards="slots", guesses=0)
    sequences = [harness.add(prompt(number), 4 + 4 * (number > 200)) for number in range(300)]
    next_steps(harness, 3)
    assert all(sequence.slot for sequence in sequences if not sequence.done)
    harness.step_rows = 64
    harness.resize(700)
    assert max(s.slot.number for s in sequences if s.slot) == sequence_slots_for(64) - 1
    assert not sequences[-1].slot
    while not sequences[-1].slot:
        assert not sequences[-1].done
        next_steps(harness, 1)
    harness.finish()


def test_a_step_with_a_mask_for_every_row_fits_a_message():
    harness = started(600, step_tokens=4096, step_rows=MAX_STEP_ROWS, shards="overlapping")
    for number in range(MAX_STEP_ROWS):
        harness.add(prompt(number), 2, grammar="any")
    allow_everything(harness, bytes(262_144 // 8))  # Gemma has the largest vocabulary.
    harness.send()
    (step,) = harness.in_flight
    assert sum(len(chunk.masks) for chunk in step.chunks) == MAX_STEP_ROWS
    # The activations may take half of a message.
    assert step.ByteSize() < dict(OPTIONS)["grpc.max_send_message_length"] // 2


def test_a_prompt_takes_only_one_row_from_a_full_batch_but_most_of_its_tokens():
    harness = started(700, step_tokens=512, step_rows=MAX_STEP_ROWS, shards="slots", guesses=0)
    for number in range(MAX_STEP_ROWS):
        harness.add(prompt(number, 2), 4, ignore_eos=True, seed=REPEATING_SEED)
    next_steps(harness, 1)
    harness.add(TEXT)
    (step,) = next_steps(harness, 1)
    assert len(step.decodes.slots) // 4 == MAX_STEP_ROWS - 1 and step.chunks[0].length >= 256


def test_every_token_but_the_first_two_is_scheduled_ahead_and_none_past_the_limit():
    harness = started(shards="overlapping", guesses=0)
    sequences = [harness.add(prompt(number), 30 + number) for number in range(3)]
    assert harness.finish() == (32, 3 * 3 + 29 + 30 + 31)
    assert [len(sequence.tokens) for sequence in sequences] == [33, 34, 35]
    assert harness.slots.num_tokens_ahead == 28 + 29 + 30


def test_a_prompt_joins_the_steps_that_are_scheduled_ahead_without_a_gap():
    harness = started(shards="overlapping", guesses=0)
    harness.add(prompt(0), 30)
    next_steps(harness, 3)
    harness.add(TEXT[:100], 30)
    steps = next_steps(harness, 8)[1:]
    prefilling = [step for step in steps if step.chunks]
    assert len(prefilling) > 1 and sum(step.chunks[0].length for step in prefilling) == 100
    assert list(map(num_ahead, steps)) == [1] * len(prefilling) + [2] * (len(steps) - len(prefilling))


@pytest.mark.parametrize(("num_plain", "sizes"), [(3, [4, 4, 4, 4]), (9, [10, 9, 10, 9])])
def test_a_grammar_makes_a_few_sequences_wait_with_it_but_not_many(num_plain, sizes):
    harness = started(shards="overlapping", guesses=0)
    for number in range(1 + num_plain):
        harness.add(prompt(number), 10, grammar="" if number else "any")
    steps = next_steps(harness, 5)[1:]
    assert [len(step.tokens) for step in steps] == sizes
    assert num_ahead(steps[-1]) == (num_plain if num_plain == 9 else 0)
    harness.scheduler.remove(harness.scheduler.running[0])
    assert num_ahead(next_steps(harness, 3)[-1]) == num_plain


def test_tokens_are_scheduled_ahead_until_speculation_pays():
    def run(seed):
        harness = started(shards="overlapping")
        harness.add(prompt(0), 100, seed)
        harness.finish()
        return harness.slots.num_tokens_ahead, harness.scheduler.accepted_tokens

    (ahead, _), (early, accepted) = run(RANDOM_SEED), run(REPEATING_SEED)
    assert ahead > 70 and 0 < early < 30 < accepted


def test_a_failed_token_fails_only_its_sequence_and_drops_the_one_ahead():
    harness = started(shards="overlapping", guesses=0)
    other, failing = harness.add(prompt(0), 10), harness.add(prompt(1), 10)
    next_steps(harness, 2)
    harness.send()
    result = harness.run(harness.in_flight.popleft())
    result.decode_errors[1] = "not finite"
    outcomes = dict(harness.scheduler.complete(result))
    assert outcomes[failing].reason == "NotFinite" and len(outcomes[other]) == 1
    assert num_ahead(harness.in_flight[0]) == 2
    harness.finish()
    assert len(failing.tokens) == 3 + 2 and harness.scheduler.pages.num_free == 100


def test_fast_steps_search_few_texts_and_still_speculate(monkeypatch):
    searched, search = [], draft_proposer._longest_match
    monkeypatch.setattr(draft_proposer, "_longest_match", lambda text: searched.append(text) or search(text))

    def run(layer_seconds):
        harness = started(400, step_tokens=256, step_rows=MAX_STEP_ROWS, shards="slots")
        harness.layer_seconds, searched[:] = layer_seconds, []
        for number in range(12):
            harness.add(prompt(number), 150, 1 + 2 * number)
        num_steps, _ = harness.finish()
        return len(searched) / num_steps, harness.scheduler.accepted_tokens

    (often, most), (seldom, accepted) = run(1.0), run(1e-3)
    assert seldom < 6 < 9 < often and accepted > most / 2 > 50


def test_a_stream_that_runs_ahead_survives_its_only_shard():
    async def play(cluster):
        cluster.clients.start(3, max_length=40)
        await cluster.until(lambda: cluster.num_tokens_ahead > 20, "schedules ahead")
        cluster.kubelet.force_delete(*cluster.stages)
        await cluster.until(lambda: cluster.state.counters.recoveries, "recovers")
        before = cluster.num_tokens_ahead
        await cluster.until(lambda: cluster.num_tokens_ahead > before + 20, "schedules ahead again")
        await cluster.clients.stop()
        await cluster.until_ready()
        await check_at_rest(cluster)

    simulate(ClusterConfig({"shards": [shard_group("a", 1, ALL, spares=1)]}, overlaps=True), play)
