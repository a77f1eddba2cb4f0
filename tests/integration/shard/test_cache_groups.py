"""Runs stages and a draft model in this process, with layers that are recurrent or own no cache."""

import contextlib
import ctypes
import mmap
import random
from collections import Counter
from itertools import pairwise

import pytest

from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheGroup
from layerline.models.draft_model import pool_pages, state_slots
from layerline.models.profile import profile_of
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS, LayerRange, Sizing, pages_for
from layerline.protocol.proto.layerline_pb2 import (
    Sampling,
    StateSlots,
    Step,
)
from layerline.protocol.shard_requests import LoadRequest
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.host_sampler import sample
from layerline_shard.runner import proposal
from layerline_shard.runner.draft.proposer import DraftModelProposer
from layerline_shard.runner.model_store import ModelStore
from layerline_shard.runner.stage import Stage
from support.pools import scheduler_for, steps_of
from support.requirements import long
from support.runtime import all_logits, hold_whole, served_file
from support.sampling import drafted_after
from support.tiny_families import loaded, tiny_gguf

GREEDY = Sampling(top_p=1, return_logits=True)
TEXTS = [random.Random(seed).choices(range(250), k=30) for seed in range(3)]


def held(case, backend="native", tokens=1024, slots=3, **options):
    weights, backend = loaded(tiny_gguf(case), backend)
    return hold_whole(
        weights.architecture(), weights, backend, tokens, ModelOptions(**options), slots
    ), backend


def run(model, backend, cuts, parts):
    """Each part is a text's index, its positions, and whether it is sampled. Returns the logits of each."""
    step = Step()
    for index, positions, sampled in parts:
        step.tokens.extend(TEXTS[index][positions.start : positions.stop])
        step.chunks.add(
            position=positions.start,
            length=len(positions),
            pages=range(2 * index, 2 * index + pages_for(positions.stop)),
            state=StateSlots(source=index, target=index, position=positions.start),
            sampling=GREEDY if sampled else None,
        )
    for start, stop in pairwise([0, *cuts, model.architecture.layers]):
        step = Stage("s", 1, model, range(start, stop), backend, 1).run(step)
    return [sampled.logits for sampled in step.samples]


@pytest.mark.parametrize("wire_type", ["f32", "q8_0"])
@pytest.mark.parametrize(
    "case", ["gemma4", "qwen35", "nemotron-h-moe", "glm5-next", *long("glm-dsa", "minimax-m3")]
)
def test_skipping_rows_changes_no_bit_whichever_layer_ends_the_stage(case, wire_type):
    model, backend = held(case, wire_type=wire_type)
    expected, blocks = [all_logits(model, text) for text in TEXTS], model.architecture.blocks
    first_shared = min((b.kv_source for b in blocks if b.kv_source is not None), default=len(blocks) - 1)
    for cuts in [(), *((cut,) for cut in range(1, first_shared + 1))]:
        assert run(model, backend, cuts, [(i, range(7), False) for i in range(3)]) == [b""] * 3
        logits = run(
            model, backend, cuts, [(0, range(7, 30), True), (1, range(7, 20), False), (2, range(7, 8), True)]
        )
        assert logits == [expected[0][29].tobytes(), b"", expected[2][7].tobytes()]
        assert run(model, backend, cuts, [(1, range(20, 22), True)]) == [expected[1][21].tobytes()]


@pytest.mark.parametrize("case", ["glm5-next", "minimax-m3", *long("deepseek41")])
def test_the_profile_counts_each_of_a_layers_caches(case):
    model, _ = held(case, key_type="q8_0", value_type="q4_0")
    for index, layer in enumerate(profile_of(model.architecture, model.options).layers):
        taken = Counter()
        for cache in model.kv[index]:
            taken[cache.group] += cache.tensor[0].nbytes
        planned = [
            PAGE_TOKENS * layer.full_token_bytes,
            PAGE_TOKENS * layer.window_token_bytes,
            layer.state_bytes,
        ]
        assert planned == [taken[group] for group in CacheGroup]


def test_rows_that_are_not_sampled_skip_the_layers_that_share_kv(monkeypatch):
    (model, backend), seen = held("gemma4", "reference"), []
    attend = backend.attend
    monkeypatch.setattr(backend, "attend", lambda qkv, *rest: seen.append(len(qkv)) or attend(qkv, *rest))
    run(model, backend, (), [(0, range(20), False)])
    run(model, backend, (), [(0, range(20, 30), True)])
    assert [bool(layer.caches) for layer in model.architecture.blocks] == [True] * 4 + [False] * 2
    assert seen == [20] * 3 + [10] * 3 + [1] * 3


def resident_bytes(tensor):
    """Asks the kernel how much of a mapped tensor is in memory."""
    flags = (ctypes.c_ubyte * -(-tensor.nbytes // mmap.PAGESIZE))()
    assert not ctypes.CDLL(None).mincore(
        ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), flags
    )
    return mmap.PAGESIZE * sum(flag & 1 for flag in flags)


def test_a_windowed_layer_s_memory_stops_growing_however_large_its_pool():
    (model, backend), tokens = held("gemma4"), 4500  # A shorter prompt would keep its pages as a prefix.
    sizing = Sizing(context=8192, pages=512, window_pages=512, step_tokens=64)
    model.resize_pool(sizing.pages, sizing.window_pages)
    stage = Stage("s", 1, model, range(model.architecture.layers), backend, 1)
    scheduler = scheduler_for(profile := profile_of(model.architecture), sizing, 1, tokens)
    caches = {cache.group: cache.tensor for layer in stage.layers for cache in model.kv[layer]}
    most = Counter()
    for step in steps_of(scheduler):
        stage.run(step)
        most |= {group: resident_bytes(t) * PAGE_TOKENS // t[0].nbytes for group, t in caches.items()}
    assert most[CacheGroup.FULL] >= tokens
    # It has a window, a step and the 256 tokens before the last window, and each may end in part of a page.
    assert 256 < most[CacheGroup.WINDOW] <= profile.window + 64 + 256 + 4 * PAGE_TOKENS


@pytest.mark.parametrize(
    ("case", "start", "end", "complaint"),
    [
        ("gemma4", 3, 6, "layer 4 reads the KV of layer 2"),
        ("gemma4", 0, 5, "layer 5 reads the KV of layer 3"),
        ("qwen35", 0, 2, "no slots for the model's recurrent state"),
    ],
)
def test_layers_that_could_not_run_are_refused_before_they_load(case, start, end, complaint):
    store = ModelStore(NativeBackend(), None, contextlib.nullcontext())
    with served_file(tiny_gguf(case)) as location, pytest.raises(LayerlineError, match=complaint):
        layers = LayerRange(start=start, end=end)
        store.load(LoadRequest(epoch=1, revision="r", model=location, layers=layers, pages=4), lambda: None)
    assert not store.holdings


@pytest.mark.parametrize("case", ["qwen35", "gemma4", *long("glm5-next", "minimax-m3")])
def test_a_draft_model_proposes_its_own_continuation_whatever_was_accepted(case, monkeypatch):
    monkeypatch.setattr(proposal, "_MIN_CONFIDENCE", 0)  # Random weights are never sure.
    judge, _ = held(case)
    layout = judge.architecture
    model, _ = held(case, tokens=PAGE_TOKENS * pool_pages(layout), slots=state_slots(layout))
    proposer, rng = DraftModelProposer(model, NativeBackend(), layout.vocabulary), random.Random(0)
    sequences = [text[:length] for text, length in zip(TEXTS, (2, 30), strict=False)]
    for _ in range(8):
        results = drafted_after(proposer, *sequences, sampling=GREEDY, count=5)
        for tokens, result in zip(sequences, results, strict=True):
            logits = all_logits(judge, [*tokens, *result.draft])[len(tokens) - 1 : -1]
            assert len(result.draft) == 5 and result.draft == [sample(row, GREEDY, 0) for row in logits]
            tokens += [*result.draft[: rng.randint(0, 5)], rng.randrange(250)]
