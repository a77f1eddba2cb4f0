"""Tests the draft model's proposals against one plain pass of that model over all positions."""

import random

import numpy as np
import pytest

from layerline.models.draft_model import PASS_TOKENS
from layerline.protocol.proto.layerline_pb2 import DraftRequest, Sample, Sampling, SequenceChunk
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.host_sampler import sample
from layerline_shard.runner.draft.kv_cache import fit_to_window
from layerline_shard.runner.draft.proposer import DraftModelProposer
from support.ops import backend
from support.runtime import all_logits, load_whole
from support.sampling import SamplerRig, drafted_after
from support.tiny import TOKENS, write_tiny_model, write_with_draft

CONTEXT = 400
GREEDY = Sampling(top_p=1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_with_draft(tmp_path_factory.mktemp("draft"), layers=2, context=CONTEXT)[1]


@pytest.fixture(scope="module")
def reference(path):
    model = load_whole(path, NativeBackend())

    def continued(tokens, sampling, count):
        seen = fit_to_window(list(tokens), CONTEXT)[:]
        for position in range(len(tokens), len(tokens) + count):
            seen.append(sample(all_logits(model, seen)[-1], sampling, position))
        return seen[len(seen) - count :]

    return continued


def proposer_of(path, vocabulary=None, name="native"):
    ops = NativeBackend() if name == "native" else backend(name)
    return DraftModelProposer(load_whole(path, ops, 4 * CONTEXT), ops, vocabulary or len(TOKENS))


def ask(proposer, *sequences, sampling=GREEDY, count=4):
    return drafted_after(proposer, *sequences, sampling=sampling, count=count)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(temperature=1.5, top_p=0.95, top_k=40, seed=7)])
def test_proposals_are_the_drafts_own_continuation_whatever_came_before(path, reference, sampling):
    rng, proposer, proposed = random.Random(0), proposer_of(path), 0
    sequences = [rng.choices(range(250), k=length) for length in (2, 30, 31)]
    for _ in range(25):
        asking = rng.sample(sequences, rng.randint(1, 3))
        for tokens, result in zip(asking, ask(proposer, *asking, sampling=sampling), strict=True):
            assert result.draft == reference(tokens, sampling, len(result.draft))
            assert len(result.draft) <= 4 and result.draft_seconds > 0
            proposed += len(result.draft)
            tokens += result.draft[: rng.randint(0, 4)] + rng.choices(range(250), k=rng.choice([1, 1, 7]))
    assert proposed > 80


def test_only_the_accepted_draft_tokens_count_as_history(path, reference):
    history, rig = list(range(20)), SamplerRig("cpu", 10)
    chunk = SequenceChunk(
        position=19,
        length=5,
        sampling=GREEDY,
        draft_tokens=[5, 6, 7, 8],
        draft=DraftRequest(history=history, count=3),
    )
    step = rig.run(np.eye(10)[[5, 6, 9, 8, 0]], [chunk])
    proposer_of(path).add_drafts(rig.plan, step)
    (result,) = step.samples
    assert result.draft and result.draft == reference([*history, 5, 6, 9], GREEDY, len(result.draft))


def test_triton_proposes_what_the_cpu_does(path):
    ours, theirs = (
        ask(proposer_of(path, 200, name), [1, 2], [7, 8, 9], count=2) for name in ("triton", "native")
    )
    assert [result.draft for result in ours] == [result.draft for result in theirs]
    assert all(result.draft for result in ours)


def test_a_long_history_is_read_a_piece_in_each_step(path, reference):
    proposer, tokens = proposer_of(path), random.Random(1).choices(range(250), k=2 * PASS_TOKENS + 40)
    for _ in range(2):
        assert ask(proposer, tokens) == [Sample(token=tokens[-1])]
        tokens.append(3)
    (result,) = ask(proposer, tokens)
    assert result.draft and result.draft == reference(tokens, GREEDY, len(result.draft))


def test_it_goes_on_proposing_past_its_own_context(path, reference):
    rng, proposer, proposed = random.Random(2), proposer_of(path), []
    tokens = rng.choices(range(250), k=CONTEXT - 20)
    while len(tokens) < CONTEXT + 50:
        tokens += rng.choices(range(250), k=2)
        (result,) = ask(proposer, tokens, count=2)
        assert result.draft == reference(tokens, GREEDY, len(result.draft))
        proposed.append(bool(result.draft_seconds))
    assert all(proposed[-5:])


def test_it_stops_early_when_it_is_unsure(path, tmp_path):
    vague = write_tiny_model(tmp_path / "vague.gguf", layers=2, context=CONTEXT, tied=False)
    prompts = [[token, 1, 2] for token in range(12)]
    few, many = (sum(len(s.draft) for s in ask(proposer_of(p), *prompts, count=8)) for p in (vague, path))
    assert few <= len(prompts) < many / 3


def test_vocabularies_may_differ_in_their_last_tokens(path):
    prompts = [[token, 1, 2] for token in range(12)]
    proposed = [token for result in ask(proposer_of(path, 100), *prompts) for token in result.draft]
    assert proposed and max(proposed) < 100
    assert ask(proposer_of(path, 1000), [1, 999, 2])[0].draft_seconds


def test_a_broken_draft_proposes_nothing_and_is_given_up(tmp_path, caplog):
    def poison(_, tensors):
        tensors["output_norm.weight"][0] = np.nan

    proposer = proposer_of(write_tiny_model(tmp_path / "nan.gguf", context=CONTEXT, edit=poison))
    for _ in range(10):
        assert ask(proposer, [1, 2, 3]) == [Sample(token=3)]
    assert caplog.text.count("the draft model failed") == 3
