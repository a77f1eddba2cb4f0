"""What an MTP head proposes depends on its sequence's tokens alone, whatever has happened to their pages."""

import logging
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch

from layerline.models.mtp_head import SCRATCH_PAGES
from layerline.models.profile import profile_of
from layerline.models.tensor_types import loaded_bytes
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import Decodes, KvRows, SequenceChunk, Step
from layerline.protocol.sequence_slots import LAST_SAMPLED
from layerline.protocol.shard_requests import PullPagesRequest, ReadRowsRequest
from layerline_shard.kv_cache import mtp_pool
from layerline_shard.model.mtp_head import MtpHead
from layerline_shard.runner.proposal import MAX_FAULTS
from layerline_shard.runner.stage import Stage
from layerline_shard.weights.fetcher import WeightFetcher
from support.mtp_heads import MtpStage, part
from support.requirements import long
from support.runtime import architecture_of
from support.tiny import rewrite
from support.tiny_families import loaded, tiny_gguf

DRAFTED = 3


@pytest.fixture(scope="module")
def path():
    return tiny_gguf("glm4moe")


def text(seed, count):
    return random.Random(seed).choices(range(3, 300), k=count)


def at_end(stage, tokens, start=0, **options):
    """Returns the bits of the model's logits and of the head's, after the rest of `tokens`."""
    (sample,), (logits,) = stage.run(part(tokens, start, len(tokens), count=DRAFTED, **options))
    return sample.logits, logits.tobytes()


def pull(target, source, pages):
    layers = tuple(range(len(source.model.layers)))
    request = PullPagesRequest(epoch=1, revision="", source_address="", layers=layers, pages=tuple(pages))
    for copy in source.model.kv.read(target.model.kv.prepare_pull(request)):
        target.model.kv.write(copy)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 12))])
def test_no_chunking_rejection_cache_hit_or_move_changes_a_bit(path, seed):
    rng, judge, plain = random.Random(seed), MtpStage(path), MtpStage(path, mtp=False)
    stage, spare = MtpStage(path), MtpStage(path)
    tokens, pages, done = text(seed, rng.randint(1, 40)), rng.sample(range(12), 12), 0
    # Another sequence shares the steps, and has used every page before.
    for each in (stage, spare):
        at_end(each, text(-1, 32 * PAGE_TOKENS - 1))
    while len(tokens) < 130:
        match rng.randrange(8):
            case 0:  # The sequence is preempted, and gets some whole pages back.
                done = rng.randint(0, done // PAGE_TOKENS) * PAGE_TOKENS
                pages[done // PAGE_TOKENS :] = pages[done // PAGE_TOKENS :][::-1]
            case 1:  # The layers move to another shard.
                pull(spare, stage, pages[: pages_for(done)])
                stage, spare = spare, stage
            case 2:  # The pool is compacted.
                stage.run(moved_pages={pages[0]: pages[-1]})
                stage.run(free_pages=[pages[0]])
                pages[0], pages[-1] = pages[-1], pages[0]
            case 3:
                stage.model.resize_pool(rng.randint(16, 40))
        if done + 1 < len(tokens) and rng.random() < 0.7:
            stop = rng.randrange(done + 1, len(tokens))
            stage.run(part(tokens, done, stop, pages))
            done = stop
            continue
        drafts = []
        for _ in range(rng.randint(0, 4)):
            (sample,), _ = plain.run(part(tokens + drafts, 0, len(tokens + drafts)))
            drafts.append(sample.token ^ (rng.random() < 0.3))
        other = text(len(tokens), 15)
        (_, sample), (_, logits) = stage.run(
            part(other, 0, 15, [15], count=DRAFTED, seed=1, slot=1),
            part(tokens, done, len(tokens), pages, drafts, DRAFTED),
        )
        tokens += drafts[: sample.accepted]
        assert sample.logits == at_end(plain, tokens)[0]
        assert (sample.logits, logits.tobytes()) == at_end(judge, tokens) and len(logits) == DRAFTED
        done = len(tokens)
        tokens.append(sample.token)


def test_hidden_states_that_stay_tensors_as_on_a_gpu_give_the_same_bits(path):
    tokens, stage = text(0, 40), MtpStage(path)
    expected = at_end(stage, tokens)
    with patch.object(mtp_pool, "as_rows", torch.as_tensor):
        stage = MtpStage(path)
    hidden_states = stage.model._hidden_states
    with patch.object(stage.model, "_hidden_states", lambda rows: torch.as_tensor(hidden_states(rows))):
        stage.run(part(tokens, 0, 21))
        assert at_end(stage, tokens, 21) == expected


@pytest.mark.parametrize("backend", ["native", pytest.param("triton", marks=pytest.mark.long)])
def test_a_sequence_in_a_slot_gets_the_proposals_that_whole_chunks_do(path, backend):
    tokens, stage = text(0, 15), MtpStage(path, backend)
    chunk, _ = part(tokens, 0, 15, seed=5)
    chunk.slot, chunk.sampling.return_logits = 3, False
    tokens.append(stage.run((chunk, tokens), id=1, context=512)[0][0].token)
    columns = {"slots": 3, "follows": 1, "positions": 15, "pages": 0}
    decodes = Decodes(**{name: np.uint32(value).tobytes() for name, value in columns.items()})
    result = stage.stage.run(Step(id=2, context=512, decodes=decodes, tokens=[LAST_SAMPLED]))
    tokens += np.frombuffer(result.decoded, "<u4").tolist()
    chunk = SequenceChunk(position=16, length=1, pages=[1], slot=3, follows=2, samples_again=True)
    chunk.draft.count = 2
    (sample,), _ = stage.run((chunk, tokens[-1:]), id=3, context=512)
    (expected,), _ = MtpStage(path, backend).run(part(tokens, 0, 17, count=2, seed=5))
    assert (sample.token, sample.draft) == (expected.token, expected.draft) and len(sample.draft) == 2


def _imported(stage, source, count):
    pages, layers = range(pages_for(count)), range(len(source.model.layers))
    for layer in layers:
        data = source.model.kv.read_rows(ReadRowsRequest(revision="", layer=layer, pages=pages, tokens=count))
        stage.run(rows=KvRows(layer=layer, pages=pages, tokens=count, data=data))


@pytest.mark.parametrize("count", [32, 39])
@pytest.mark.parametrize(
    "fill", [_imported, lambda stage, source, count: pull(stage, source, range(pages_for(count)))]
)
def test_pages_that_came_without_the_heads_kv_show_nothing_of_their_last_user(path, fill, count):
    source, tokens, results = MtpStage(path, mtp=False), text(0, 70), []
    expected = at_end(source, tokens)[0]
    for earlier in (text(1, 100), text(2, 39), None):
        stage = MtpStage(path)
        if earlier:
            at_end(stage, earlier)
        else:
            for cache in stage.model.mtp.pool.caches.values():
                cache.tensor[:] = 0xFF  # This is NaN, as a GPU's new memory may be.
        fill(stage, source, count)
        results.append(at_end(stage, tokens, count))
    assert results == [(expected, results[0][1])] * 3
    logits = np.frombuffer(results[0][1], np.float32)
    assert len(logits) == DRAFTED * len(expected) // 4 and np.isfinite(logits).all()


def test_an_indexers_caches_in_a_page_that_came_without_them_show_nothing_of_their_last_user():
    path, tokens, results = tiny_gguf("glm5-next"), text(0, 70), []
    for stale in (0x3C, 0xFF):
        stage = MtpStage(path)
        stage.run(part(tokens, 0, 39))
        stage.model.mtp.pool.free(range(3))
        for cache in stage.model.mtp.pool.caches.values():
            cache.tensor[:] = stale
        results.append(at_end(stage, tokens, 39))
    assert results[0] == results[1] and np.isfinite(np.frombuffer(results[0][1], np.float32)).all()


def test_the_last_stage_hears_of_an_import_into_an_earlier_one(path):
    stage = MtpStage(path)
    at_end(stage, text(0, 40))
    model, pages, backend = stage.model, np.arange(2), loaded(path, "native")[1]
    step = Step(
        rows=KvRows(
            layer=0,
            pages=[1],
            tokens=16,
            data=model.kv.read_rows(ReadRowsRequest(revision="", layer=0, pages=[1], tokens=16)),
        )
    )
    for layers, whole in [(range(2), [0, 1]), (range(2, 3), [0])]:
        step = Stage("s", 1, model, layers, backend, 1).run(step)
        assert model.mtp.pool.whole(pages).tolist() == whole


@pytest.mark.parametrize("method", ["store", "predict"])
def test_a_head_that_fails_fails_no_step_and_is_given_up(path, method, caplog):
    stage, tokens = MtpStage(path), text(0, 20)
    expected = at_end(MtpStage(path, mtp=False), tokens)
    with patch.object(MtpHead, method, side_effect=RuntimeError) as broken, caplog.at_level(logging.ERROR):
        assert [at_end(stage, tokens) for _ in range(MAX_FAULTS + 2)] == [expected] * (MAX_FAULTS + 2)
    assert broken.call_count == len(caplog.records) == MAX_FAULTS


def test_a_head_whose_weights_are_not_finite_only_proposes_a_wrong_token(path, tmp_path):
    def poison(_, tensors):
        tensors["blk.3.nextn.hnorm.weight"] = tensors["blk.3.nextn.hnorm.weight"] * np.nan

    poisoned, tokens = rewrite(path, tmp_path / "nan.gguf", poison), text(0, 20)
    (sample,), _ = MtpStage(poisoned).run(part(tokens, 0, 20, count=DRAFTED))
    assert (sample.logits, sample.draft[:]) == (at_end(MtpStage(poisoned, mtp=False), tokens)[0], [0])


@pytest.mark.parametrize("wire_type", ["f32", "q8_0"])
@pytest.mark.parametrize(
    "case", ["qwen35", "nemotron-h-latent", "glm-flash", *long("glm-dsa", "glm5-next", "deepseek4")]
)
def test_the_models_logits_have_the_same_bits_with_the_head(case, wire_type):
    options, tokens, results = ModelOptions(wire_type=wire_type), text(0, 41), []
    for mtp in (False, True):
        stage = MtpStage(tiny_gguf(case), options=options, mtp=mtp)
        stage.run(part(tokens, 0, 20))
        results.append([at_end(stage, tokens[:40], 20)[0], at_end(stage, tokens, 40)[0]])
    assert results[0] == results[1]


@pytest.mark.parametrize("case", ["qwen35", "qwen35moe", "glm-flash", "glm5-next"])
def test_the_profile_counts_what_a_last_stage_loads_for_the_head(case):
    stage, options = MtpStage(tiny_gguf(case), options=ModelOptions(), mtp=False), ModelOptions()
    planned, model = profile_of(architecture_of(tiny_gguf(case)), options).mtp, stage.model
    weights, last = loaded(tiny_gguf(case), "native")[0], model.architecture.layers
    for start, expected in [(0, planned.weight_bytes), (1, planned.weight_bytes + planned.embedding_bytes)]:
        model.drop_mtp()
        model.keep_only([range(start, last)])
        with patch.object(
            WeightFetcher, "load_matrix", autospec=True, side_effect=WeightFetcher.load_matrix
        ) as load:
            model.load_mtp(weights)
        matrices = sum(loaded_bytes(call.args[1]) for call in load.call_args_list)
        assert matrices < expected < 1.02 * matrices  # The rest is vectors.
    held = sum(cache.tensor.nbytes for cache in model.mtp.pool.caches.values())
    assert held == planned.kv_bytes_per_token * PAGE_TOKENS * (model.kv.sizes[0] + SCRATCH_PAGES)
