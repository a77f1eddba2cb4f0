"""Runs steps through stages in this process, and compares them with one plain pass over all positions."""

import dataclasses
import gc
import weakref
from unittest import mock

import numpy as np
import pytest

from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import Sampling, SequenceChunk, Step, StepResult
from layerline.protocol.wire_types import wire_row_bytes
from layerline_shard.backends.host_sampler import sample
from layerline_shard.runner.stage import Stage
from support.ops import DEVICES, NATIVE, backend
from support.requirements import long
from support.runtime import all_logits, load_whole
from support.tiny import write_tiny_model

LAYERS, HIDDEN = 4, 64
PROMPT = list(range(3, 40))
SAMPLING = Sampling(temperature=1, top_p=1, seed=5, return_logits=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("stage") / "tiny.gguf", layers=LAYERS, hidden=HIDDEN)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    def poison(_, tensors):
        tensors["token_embd.weight"][255, 0] = np.inf

    return write_tiny_model(tmp_path_factory.mktemp("stage") / "nan.gguf", tied=False, edit=poison)


class Pipeline:
    """One model, cut into stages at the layers `cuts`. `sent` has the bytes that passed at each cut."""

    def __init__(self, path, cuts=(), threads=1, name=NATIVE[0], **options):
        self.backend = backend(name)
        self.model = load_whole(path, self.backend, options=ModelOptions(**options))
        self._threads = threads
        self.cut(cuts)

    def cut(self, cuts):
        self.stages = [
            Stage("s", 1, self.model, range(start, stop), self.backend, self._threads)
            for start, stop in zip([0, *cuts], [*cuts, LAYERS], strict=True)
        ]
        self.sent = []

    def run(self, *parts):
        """Runs one step through every stage. Each part is a chunk and its tokens."""
        step = Step(chunks=[chunk for chunk, _ in parts], tokens=[t for _, tokens in parts for t in tokens])
        for stage in self.stages:
            if not isinstance(step := stage.run(step), StepResult):
                self.sent.append(len(step.activations))
        return step


def part(position, tokens, draft_tokens=(), pages=None, sampling=SAMPLING):
    length = len(tokens) + len(draft_tokens)
    pages = pages or range(pages_for(position + length))
    chunk = SequenceChunk(
        position=position, length=length, pages=pages, draft_tokens=draft_tokens, sampling=sampling
    )
    return chunk, [*tokens, *draft_tokens]


def decode_plainly(path, count, **options):
    """Returns the prompt with `count` sampled tokens, and the logits that each of those came from."""
    model, tokens, rows = Pipeline(path, **options).model, list(PROMPT), []
    for _ in range(count):
        rows.append(all_logits(model, tokens)[-1])
        tokens.append(sample(rows[-1], SAMPLING, len(tokens)))
    return tokens, rows


@pytest.mark.parametrize("cuts", [(), (3,), (1, 2)])
def test_draft_tokens_are_kept_as_far_as_plain_decoding_agrees(path, cuts):
    tokens, rows = decode_plainly(path, 70)
    pipeline, rng = Pipeline(path, cuts), np.random.default_rng(0)
    pipeline.run(part(0, PROMPT[:-1], sampling=None))
    known = len(PROMPT)
    while known < len(tokens) - 20:
        draft_tokens = tokens[known : known + rng.integers(20)]
        right = min(len(draft_tokens), rng.integers(8))
        if right < len(draft_tokens):
            draft_tokens[right] = (draft_tokens[right] + 1) % 250
        result = pipeline.run(part(known - 1, [tokens[known - 1]], draft_tokens))
        (sampled,) = result.samples
        known += right + 1
        assert (sampled.accepted, sampled.token) == (right, tokens[known - 1])
        assert sampled.logits == rows[known - 1 - len(PROMPT)].tobytes()
        assert len(result.stage_seconds) == len(cuts) + 1 and min(result.stage_seconds) > 0


def test_sequences_share_the_pages_of_a_prefix_even_while_one_rewrites_them(path):
    pipeline, (_, (expected,)) = Pipeline(path, [2]), decode_plainly(path, 1)
    pipeline.run(part(0, PROMPT[:32], sampling=None))
    pipeline.run(part(0, PROMPT[:20], sampling=None))
    result = pipeline.run(*(part(32, PROMPT[32:], pages=[0, 1, own]) for own in (5, 6, 7)))
    assert [sampled.logits for sampled in result.samples] == [expected.tobytes()] * 3
    with pytest.raises(ValueError, match="past the positions"):
        pipeline.run(part(32, PROMPT[32:], pages=[0, 5, 8]))


def test_a_broken_draft_token_that_is_rejected_fails_nothing(poisoned):
    pipeline, (tokens, rows) = Pipeline(poisoned, [2]), decode_plainly(poisoned, 2)
    (first,) = pipeline.run(part(0, PROMPT, [255, 255])).samples
    (second,) = pipeline.run(part(len(PROMPT), [first.token])).samples
    assert [first.token, second.token] == tokens[-2:] and second.logits == rows[1].tobytes()


def test_steps_with_too_many_draft_tokens_are_refused(path):
    pipeline = Pipeline(path)
    with pytest.raises(ValueError, match="has 2 draft tokens"):
        pipeline.run(part(0, [], [1, 2]))
    with pytest.raises(ValueError, match="samples 65 positions"):
        pipeline.run(part(0, [1], [2] * 64))


@pytest.mark.parametrize("name", [*NATIVE, *DEVICES])
@pytest.mark.parametrize("kind", ["q8_0", *long("f16", "bf16")])
def test_a_lossy_wire_gives_the_same_logits_over_any_split(path, name, kind):
    def logits(pipeline):
        samples = [*pipeline.run(part(0, PROMPT)).samples, *pipeline.run(part(len(PROMPT), [9])).samples]
        return np.frombuffer(b"".join(sampled.logits for sampled in samples), np.float32)

    exact, pipeline = logits(Pipeline(path, name=name)), Pipeline(path, name=name, wire_type=kind)
    whole = logits(pipeline)
    assert 0 < np.abs(whole - exact).max() < 0.1 * np.abs(exact).max()
    for cuts in [(1,), (3,), (1, 2, 3)]:
        pipeline.cut(cuts)
        assert logits(pipeline).tobytes() == whole.tobytes()
        assert sum(pipeline.sent) == len(cuts) * (len(PROMPT) + 1) * wire_row_bytes(kind, HIDDEN)


@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "q8_0"])
def test_any_mix_of_chunks_and_tokens_gives_the_logits_of_a_plain_pass(path, kind):
    rng, pipeline = np.random.default_rng(1), Pipeline(path, threads=2, wire_type=kind)
    texts, done = rng.integers(250, size=(5, 192)).tolist(), [0] * 5
    expected = [all_logits(pipeline.model, text) for text in texts]
    while going := [i for i in rng.permutation(5) if done[i] < 192]:
        pipeline.cut([cut for cut in range(1, LAYERS) if rng.random() < 0.4])
        longest, parts, wanted = rng.choice([1, 1, 3, 40]), [], []
        for i in going[: rng.integers(1, 6)]:
            start, sampled = done[i], rng.random() < 0.8
            done[i] = min(start + rng.integers(1, longest + 1), 192)
            pages = range(12 * i, 12 * i + pages_for(done[i]))
            parts.append(part(start, texts[i][start : done[i]], (), pages, SAMPLING if sampled else None))
            wanted.append(expected[i][done[i] - 1].tobytes() if sampled else b"")
        assert [one.logits for one in pipeline.run(*parts).samples] == wanted


def test_only_sampled_rows_go_through_the_last_mlp_and_the_head(path, monkeypatch):
    pipeline, seen = Pipeline(path, [LAYERS - 1], name="cpu"), []
    for owner, op in [(pipeline.backend, "gate"), (pipeline.model, "logits")]:
        real = getattr(owner, op)
        monkeypatch.setattr(owner, op, lambda x, *rest, real=real: seen.append(len(x)) or real(x, *rest))
    pipeline.run(part(0, PROMPT, sampling=None))
    pipeline.run(part(37, PROMPT, [1, 2]))
    assert seen == [37] * (LAYERS - 1) + [39] * (LAYERS - 1) + [3, 3]


@pytest.mark.parametrize("name", [NATIVE[0], "cpu"])
@pytest.mark.parametrize("cuts", [(), (1,), (3,)])
@pytest.mark.parametrize("length", [1, 5])
def test_a_broken_row_fails_its_own_chunk_and_no_other(poisoned, name, cuts, length):
    pipeline = Pipeline(poisoned, cuts, name=name, wire_type="q8_0")
    chunks = [part(0, [1] * (length - 1) + [token], pages=[page]) for page, token in enumerate([1, 255, 1])]
    errors = [sampled.error for sampled in pipeline.run(*chunks).samples]
    assert errors == ["", "shard s produced activations that are not finite", ""]


@pytest.mark.parametrize("name", [NATIVE[0], "cpu"])
@pytest.mark.parametrize("length", [1, 2])
def test_input_that_does_not_match_the_chunks_is_refused(path, name, length):
    first, _, last = Pipeline(path, [1, 3], name=name).stages
    chunk, tokens = part(0, [1] * length)
    for stage, step in [
        (first, Step(chunks=[chunk], tokens=[*tokens, 1])),
        (first, Step(chunks=[chunk], tokens=[1 << 31] * length)),
        (last, Step(chunks=[chunk], next_layer=3, activations=bytes(4 * HIDDEN * length - 4))),
        (first, Step(chunks=[chunk], tokens=tokens, stop_layer=1)),
        (first, Step(chunks=[chunk], tokens=tokens, stop_layer=LAYERS + 1)),
    ]:
        with pytest.raises(ValueError, match=r"do not match|reshape|vocabulary|samples nothing|model's end"):
            stage.run(step)


def test_a_pool_that_ran_out_of_memory_while_growing_grows_at_the_next_try(path, monkeypatch):
    pipeline, (_, (expected,)) = Pipeline(path), decode_plainly(path, 1)
    pages = pipeline.model.kv.sizes[0] + 3
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(pipeline.model.kv, "resize_cache", mock.Mock(side_effect=MemoryError))
        pipeline.model.resize_pool(pages)
    pipeline.model.resize_pool(pages)
    (sampled,) = pipeline.run(part(0, PROMPT, pages=range(pages - 3, pages))).samples
    assert sampled.logits == expected.tobytes()


def test_prefill_and_decode_have_their_own_thread_counts(path, monkeypatch):
    pipeline, used = Pipeline(path, threads=3), []
    pipeline.stages = [
        dataclasses.replace(stage, prefill_threads=4, decode_threads=2) for stage in pipeline.stages
    ]
    monkeypatch.setattr(pipeline.backend, "use_threads", used.append)
    for step in (part(0, PROMPT), part(37, [1]), part(38, [1], [2, 3])):
        pipeline.run(step)
    assert used == [3, 2, 2]


def test_a_recorded_pass_follows_a_larger_pool_and_keeps_no_released_layer(path):
    pipeline, (tokens, rows) = Pipeline(path), decode_plainly(path, 3)
    pipeline.run(part(0, PROMPT))
    pipeline.run(part(37, tokens[37:38]))
    pipeline.model.resize_pool(500)
    assert pipeline.run(part(38, tokens[38:39])).samples[0].logits == rows[2].tobytes()
    assert (
        pipeline.run(part(0, [1], pages=[499])).samples[0].logits == all_logits(pipeline.model, [1]).tobytes()
    )

    gc.disable()
    try:
        cache, model = weakref.ref(pipeline.model.kv[0][0]), weakref.ref(pipeline.model)
        pipeline.model.keep_only([range(2, LAYERS)])
        assert cache() is None
        del pipeline
        assert model() is None
    finally:
        gc.enable()
