"""Tests the samplers' sequence slots against whole chunks, which bring all their state."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest

from layerline.protocol.proto.layerline_pb2 import DraftRequest, Sampling, Scoring, Seen, SequenceChunk
from layerline_shard.runner.proposal import draft_orders
from support.sampling import NOT_FINITE, SamplerRig, seen_in

VOCABULARY = 12
both = pytest.mark.parametrize("name", ["cpu", "triton"])


def logits_at(position):
    return np.random.default_rng(position).normal(0, 1, VOCABULARY).astype(np.float32)


@dataclass
class Request:
    """A sequence whose tokens are worked out beforehand, each from a whole chunk on the host."""

    slot: int
    sampling: Sampling
    tokens: list[int]
    num_prompt_tokens: int = field(init=False)
    length: int = field(init=False)  # how many tokens it has once every queued step is back
    started: bool = False

    def __post_init__(self):
        self.num_prompt_tokens = self.length = len(self.tokens)
        judge = SamplerRig("cpu", VOCABULARY)
        for length in range(self.length, self.length + 40):
            self.tokens.append(judge.run([logits_at(length)], [self.whole(length)]).samples[0].token)

    def whole(self, length):
        chunk = SequenceChunk(position=length - 1, length=1, sampling=self.sampling)
        if self.sampling.frequency_penalty:
            prompt, output = (
                self.tokens[: self.num_prompt_tokens],
                self.tokens[self.num_prompt_tokens : length],
            )
            chunk.seen.CopyFrom(seen_in(prompt, output))
        return chunk


def new_request(rng, slot):
    sampling = Sampling(temperature=rng.choice([0, 0, 0.3]), top_p=1, seed=rng.getrandbits(64))
    if rng.random() < 0.8:
        sampling.MergeFrom(Sampling(frequency_penalty=0.9, presence_penalty=0.5, repetition_penalty=2))
    if rng.random() < 0.3:
        sampling.logit_bias[rng.randrange(VOCABULARY)] = 2
    return Request(slot, sampling, rng.choices(range(VOCABULARY), k=rng.randint(1, 5)))


@pytest.mark.parametrize(
    ("name", "seed", "steps"),
    [("cpu", 0, 100), ("triton", 1, 45), pytest.param("triton", 2, 600, marks=pytest.mark.long)],
)
def test_slots_give_the_tokens_that_whole_chunks_do(name, seed, steps):
    """Steps are queued ahead, drafts are partly rejected, slots are reused, and counts lose their rows."""
    rng, rig = random.Random(seed), SamplerRig(name, VOCABULARY, max_rows=3)
    requests, in_flight = [new_request(rng, slot) for slot in range(10)], []

    def collect():
        pending, decoded, sampled = in_flight.pop(0)
        result = rig.collect(pending)
        assert np.frombuffer(result.decoded, "<u4").tolist() == decoded
        assert [(sample.accepted, sample.token) for sample in result.samples] == sampled

    for _ in range(steps):
        rig.max_rows = rng.choices([rig.max_rows, 7 - rig.max_rows], [20, 1])[0]
        decodes, chunks, decoded, sampled, decode_rows, chunk_rows, lasts = [], [], [], [], [], [], {}
        for slot in rng.sample(range(len(requests)), 3):
            if not (room := rig.max_rows - len(decode_rows) - len(chunk_rows)):
                break
            if rng.random() < 0.05 or requests[slot].length > 30:
                requests[slot] = new_request(rng, slot)
            request = requests[slot]
            length, accepted = request.length, 0
            if request.started and rng.random() < 0.6:
                decodes.append((slot, length - 1))
                decoded.append(request.tokens[length])
                decode_rows.append(logits_at(length))
            else:
                again = SequenceChunk(position=length - 1, length=1, follows=1, samples_again=True)
                chunks.append(chunk := again if request.started else request.whole(length))
                drafted = rng.randrange(room)
                accepted = rng.randint(0, drafted)
                drafts = request.tokens[length:][:drafted]
                chunk.draft_tokens[:] = drafts[:accepted] + [(t + 1) % VOCABULARY for t in drafts[accepted:]]
                chunk.slot, chunk.length, request.started = slot, 1 + drafted, bool(slot)
                sampled.append((accepted, request.tokens[length + accepted]))
                chunk_rows += map(logits_at, range(length, length + 1 + drafted))
            request.length += 1 + accepted
            lasts[slot] = request.tokens[request.length - 1] if slot else 0
        in_flight.append((rig.queue(decode_rows + chunk_rows, chunks, decodes), decoded, sampled))
        assert rig.last_tokens[list(lasts)].tolist() == list(lasts.values())
        while len(in_flight) > (0 if any(chunk.draft_tokens for chunk in chunks) else 3):
            collect()
    while in_flight:
        collect()


@both
def test_counts_that_lose_their_row_are_refilled_with_the_tokens_still_on_their_way(name):
    rig, row = SamplerRig(name, 4, max_rows=1), [0.3, 0.2, 0.1, 0]
    start = {"length": 1, "sampling": Sampling(frequency_penalty=1), "seen": seen_in([])}
    pending = [rig.queue([row], [SequenceChunk(slot=slot, **start)]) for slot in (1, 2, 3)]
    pending.append(rig.queue([row], decodes=[(1, 1)]))
    results = list(map(rig.collect, pending))
    assert [result.samples[0].token for result in results[:3]] == [0, 0, 0]
    assert results[3].decoded == np.uint32(1).tobytes()


@both
def test_a_request_never_meets_another_s_counts_or_biases(name):
    rig, row = SamplerRig(name, 4, max_rows=2), [0.3, 0.2, 0.1, 0]

    def start(slot, output, **fields):
        sampling = Sampling(frequency_penalty=1, **fields)
        return SequenceChunk(slot=slot, length=1, sampling=sampling, seen=seen_in([], output))

    for slot in (1, 2, 3, 4):
        assert rig.run([row], [start(slot, [0], logit_bias={3: 0.15})]).samples[0].token == 1
    # The device's four rows are taken, and the one that has rested longest is the decode's own.
    result = rig.run([row, row], [start(5, [3])], [(1, 1)])
    assert (result.decoded, result.samples[0].token) == (np.uint32(3).tobytes(), 0)
    assert rig.run([row], [start(4, [0, 1])]).samples[0].token == 2
    assert rig.run([row], [start(4, [])]).samples[0].token == 0


def test_triton_counts_stop_at_their_limit_and_do_not_wrap():
    rig, row = SamplerRig("triton", 2), [65534.5, 0]
    seen = Seen(tokens=np.uint32([0]).tobytes(), counts=np.uint32([70_000]).tobytes())
    chunk = SequenceChunk(slot=1, length=1, sampling=Sampling(frequency_penalty=1), seen=seen)
    assert rig.run([row], [chunk]).samples[0].token == 0
    assert rig.run([[65533.5, 0]], decodes=[(1, 1)]).decoded == np.uint32(1).tobytes()


@both
def test_the_history_follows_the_slot_until_another_request_takes_it(name):
    rig, rows = SamplerRig(name, 9), np.eye(9)

    def history_after(tokens, **fields):
        result = rig.run(rows[tokens], [SequenceChunk(slot=4, length=len(tokens), **fields)])
        (order,) = draft_orders(rig.plan, result)
        return order.state.history, order.state.scope, order.position

    first = DraftRequest(history=[7, 8], scope=b"key", count=2)
    assert history_after([1], position=1, sampling=Sampling(), draft=first) == ([7, 8, 1], b"key", 3)
    rig.run(rows[[2]], decodes=[(4, 2)])
    again = {"follows": 1, "samples_again": True, "draft": DraftRequest(count=2)}
    assert history_after([3, 4, 5], position=3, draft_tokens=[3, 0], **again) == (
        [7, 8, 1, 2, 3, 4],
        b"key",
        6,
    )
    assert history_after([6], sampling=Sampling(), draft=DraftRequest(count=2)) == (None, b"", 2)


@both
def test_a_failed_decode_is_reported_and_the_step_after_it_still_runs(name):
    rig = SamplerRig(name, 2)
    rig.run(np.eye(2), [SequenceChunk(slot=slot, length=1, sampling=Sampling()) for slot in (1, 2)])
    result = rig.run([[0, 1], [np.nan, 0]], decodes=[(1, 1), (2, 1)])
    assert (result.decoded, result.decode_errors) == (np.uint32([1, 0]).tobytes(), {1: NOT_FINITE})
    pending = rig.queue(np.eye(2), [SequenceChunk(length=1, sampling=Sampling())], [(2, 2)])
    result = rig.collect(pending, {0: "one", 1: "other"})
    assert (result.decode_errors, result.samples[0].error) == ({0: "one"}, "other")


@both
def test_decodes_have_the_scores_that_chunks_do_and_zeros_elsewhere(name):
    rig, rows = SamplerRig(name, VOCABULARY), np.array([logits_at(row) for row in range(5)])
    rows[3, 0], sampling = np.nan, Sampling(temperature=1, top_p=1, logit_bias={2: 3})
    rig.run(rows[[0] * 4], [SequenceChunk(slot=slot, length=1, sampling=sampling) for slot in (1, 2, 3, 4)])
    chunks = [
        SequenceChunk(position=1, length=1, sampling=sampling, scoring=Scoring(alternatives=alternatives))
        for alternatives in (2, 0, 4)
    ]
    result = rig.run(rows, chunks[2:], [(slot, 1) for slot in (1, 2, 3, 4)], alternatives=[3, 1, 0, 2])
    expected = np.zeros((4, 3), [("token", "<u4"), ("logprob", "<f4")])
    for row, sample in enumerate(rig.run(rows[:2], chunks[:2]).samples):
        (score,) = sample.scores
        pairs = [(sample.token, score.logprob), *zip(score.top_tokens, score.top_logprobs, strict=True)]
        expected[row, : len(pairs)] = pairs
    assert (result.decode_scores, result.decode_errors) == (expected.tobytes(), {3: NOT_FINITE})


AGAIN = {"slot": 1, "position": 3, "length": 1, "follows": 1, "samples_again": True}
WHOLE = {"length": 2, "sampling": Sampling()}


@pytest.mark.parametrize(
    ("chunk", "decodes", "error"),
    [
        (None, [(1, 4)], "does not go on"),
        (None, [(2, 3)], "does not go on"),
        (AGAIN | {"position": 2}, [], "does not go on"),
        (AGAIN | {"length": 2}, [], "does not go on"),
        (AGAIN | {"follows": 0}, [], "does not go on"),
        (AGAIN | {"slot": 2}, [], "does not go on"),
        (WHOLE | {"slot": 9999}, [], "slot 9999"),
        (WHOLE | {"sampling": Sampling(logit_bias={4: 1})}, [], "vocabulary"),
        (WHOLE | {"seen": seen_in([4])}, [], "vocabulary"),
        (WHOLE | {"scoring": Scoring(targets=[4])}, [], "vocabulary"),
        (WHOLE | {"draft_tokens": [1], "masks": [b"\x01"]}, [], "1 masks"),
    ],
)
def test_a_step_that_does_not_fit_the_slots_or_the_vocabulary_is_refused(chunk, decodes, error):
    rig = SamplerRig("cpu", 4)
    rig.run(np.eye(4)[:2], [SequenceChunk(slot=slot, length=3, sampling=Sampling()) for slot in (1, 2)])
    rig.run(np.empty((0, 4)), [SequenceChunk(slot=2, length=3)])  # the start of another prompt
    with pytest.raises(ValueError, match=error):
        rig.queue(np.eye(4)[:1], [SequenceChunk(**chunk)] if chunk else [], decodes)
