"""Steps through stages in this process. The judge is one plain pass over all positions."""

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


class Ring:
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
        """Each part is a span and its tokens."""
        step = Step(chunks=[span for span, _ in parts], tokens=[t for _, tokens in parts for t in tokens])
        for stage in self.stages:
            if not isinstance(step := stage.run(step), StepResult):
                self.sent.append(len(step.activations))
        return step


def part(position, tokens, guesses=(), pages=None, sampling=SAMPLING):
    length = len(tokens) + len(guesses)
    pages = pages or range(pages_for(position + length))
    span = SequenceChunk(
        position=position, length=length, pages=pages, draft_tokens=guesses, sampling=sampling
    )
    return span, [*tokens, *guesses]


def plainly(path, count, **options):
    """Each token after the prompt, and the logits that it came from."""
    model, tokens, rows = Ring(path, **options).model, list(PROMPT), []
    for _ in range(count):
        rows.append(all_logits(model, tokens)[-1])
        tokens.append(sample(rows[-1], SAMPLING, len(tokens)))
    return tokens, rows


@pytest.mark.parametrize("cuts", [(), (3,), (1, 2)])
def test_guesses_are_kept_as_far_as_plain_decoding_agrees(path, cuts):
    tokens, rows = plainly(path, 70)
    ring, rng = Ring(path, cuts), np.random.default_rng(0)
    ring.run(part(0, PROMPT[:-1], sampling=None))
    known = len(PROMPT)
    while known < len(tokens) - 20:
        guesses = tokens[known : known + rng.integers(20)]
        right = min(len(guesses), rng.integers(8))
        if right < len(guesses):
            guesses[right] = (guesses[right] + 1) % 250
        result = ring.run(part(known - 1, [tokens[known - 1]], guesses))
        (answer,) = result.samples
        known += right + 1
        assert (answer.accepted, answer.token) == (right, tokens[known - 1])
        assert answer.logits == rows[known - 1 - len(PROMPT)].tobytes()
        assert len(result.stage_seconds) == len(cuts) + 1 and min(result.stage_seconds) > 0


def test_sequences_share_the_pages_of_a_prefix_even_while_one_rewrites_them(path):
    ring, (_, (expected,)) = Ring(path, [2]), plainly(path, 1)
    ring.run(part(0, PROMPT[:32], sampling=None))
    ring.run(part(0, PROMPT[:20], sampling=None))
    result = ring.run(*(part(32, PROMPT[32:], pages=[0, 1, own]) for own in (5, 6, 7)))
    assert [answer.logits for answer in result.samples] == [expected.tobytes()] * 3
    with pytest.raises(ValueError, match="past the positions"):
        ring.run(part(32, PROMPT[32:], pages=[0, 5, 8]))


def test_a_broken_guess_that_is_rejected_fails_nothing(poisoned):
    ring, (tokens, rows) = Ring(poisoned, [2]), plainly(poisoned, 2)
    (first,) = ring.run(part(0, PROMPT, [255, 255])).samples
    (second,) = ring.run(part(len(PROMPT), [first.token])).samples
    assert [first.token, second.token] == tokens[-2:] and second.logits == rows[1].tobytes()


def test_steps_with_too_many_guesses_are_refused(path):
    ring = Ring(path)
    with pytest.raises(ValueError, match="has 2 guesses"):
        ring.run(part(0, [], [1, 2]))
    with pytest.raises(ValueError, match="samples 65 positions"):
        ring.run(part(0, [1], [2] * 64))


@pytest.mark.parametrize("name", [*NATIVE, *DEVICES])
@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0"])
def test_a_lossy_wire_gives_one_answer_over_any_split(path, name, kind):
    def logits(ring):
        answers = [*ring.run(part(0, PROMPT)).samples, *ring.run(part(len(PROMPT), [9])).samples]
        return np.frombuffer(b"".join(answer.logits for answer in answers), np.float32)

    exact, ring = logits(Ring(path, name=name)), Ring(path, name=name, wire_type=kind)
    whole = logits(ring)
    assert 0 < np.abs(whole - exact).max() < 0.1 * np.abs(exact).max()
    for cuts in [(1,), (3,), (1, 2, 3)]:
        ring.cut(cuts)
        assert logits(ring).tobytes() == whole.tobytes()
        assert sum(ring.sent) == len(cuts) * (len(PROMPT) + 1) * wire_row_bytes(kind, HIDDEN)


@pytest.mark.parametrize("kind", ["f32", "f16", "bf16", "q8_0"])
def test_any_mix_of_chunks_and_tokens_gives_the_logits_of_a_plain_pass(path, kind):
    rng, ring = np.random.default_rng(1), Ring(path, threads=2, wire_type=kind)
    texts, done = rng.integers(250, size=(5, 192)).tolist(), [0] * 5
    expected = [all_logits(ring.model, text) for text in texts]
    while going := [i for i in rng.permutation(5) if done[i] < 192]:
        ring.cut([cut for cut in range(1, LAYERS) if rng.random() < 0.4])
        longest, parts, wanted = rng.choice([1, 1, 3, 40]), [], []
        for i in going[: rng.integers(1, 6)]:
            start, sampled = done[i], rng.random() < 0.8
            done[i] = min(start + rng.integers(1, longest + 1), 192)
            pages = range(12 * i, 12 * i + pages_for(done[i]))
            parts.append(part(start, texts[i][start : done[i]], (), pages, SAMPLING if sampled else None))
            wanted.append(expected[i][done[i] - 1].tobytes() if sampled else b"")
        assert [answer.logits for answer in ring.run(*parts).samples] == wanted


def test_only_sampled_rows_go_through_the_last_network_and_the_head(path, monkeypatch):
    ring, seen = Ring(path, [LAYERS - 1], name="cpu"), []
    for owner, op in [(ring.backend, "gate"), (ring.model, "logits")]:
        real = getattr(owner, op)
        monkeypatch.setattr(owner, op, lambda x, *rest, real=real: seen.append(len(x)) or real(x, *rest))
    ring.run(part(0, PROMPT, sampling=None))
    ring.run(part(37, PROMPT, [1, 2]))
    assert seen == [37] * (LAYERS - 1) + [39] * (LAYERS - 1) + [3, 3]


@pytest.mark.parametrize("name", [NATIVE[0], "cpu"])
@pytest.mark.parametrize("cuts", [(), (1,), (3,)])
@pytest.mark.parametrize("length", [1, 5])
def test_a_broken_row_fails_its_own_span_and_no_other(poisoned, name, cuts, length):
    ring = Ring(poisoned, cuts, name=name, wire_type="q8_0")
    spans = [part(0, [1] * (length - 1) + [token], pages=[page]) for page, token in enumerate([1, 255, 1])]
    errors = [answer.error for answer in ring.run(*spans).samples]
    assert errors == ["", "shard s produced activations that are not finite", ""]


@pytest.mark.parametrize("name", [NATIVE[0], "cpu"])
@pytest.mark.parametrize("length", [1, 2])
def test_input_that_does_not_match_the_spans_is_refused(path, name, length):
    first, _, last = Ring(path, [1, 3], name=name).stages
    span, tokens = part(0, [1] * length)
    for stage, step in [
        (first, Step(chunks=[span], tokens=[*tokens, 1])),
        (first, Step(chunks=[span], tokens=[1 << 31] * length)),
        (last, Step(chunks=[span], next_layer=3, activations=bytes(4 * HIDDEN * length - 4))),
        (first, Step(chunks=[span], tokens=tokens, stop_layer=1)),
        (first, Step(chunks=[span], tokens=tokens, stop_layer=LAYERS + 1)),
    ]:
        with pytest.raises(ValueError, match=r"do not match|reshape|vocabulary|samples nothing|model's end"):
            stage.run(step)


def test_a_pool_that_ran_out_of_memory_while_growing_grows_at_the_next_try(path, monkeypatch):
    ring, (_, (expected,)) = Ring(path), plainly(path, 1)
    pages = ring.model.kv.pages + 3
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(ring.model.kv, "resize_layer", mock.Mock(side_effect=MemoryError))
        ring.model.resize_pool(pages)
    ring.model.resize_pool(pages)
    (answer,) = ring.run(part(0, PROMPT, pages=range(pages - 3, pages))).samples
    assert answer.logits == expected.tobytes()


def test_prefill_and_decode_have_their_own_thread_counts(path, monkeypatch):
    ring, used = Ring(path, threads=3), []
    ring.stages = [dataclasses.replace(stage, prefill_threads=4, decode_threads=2) for stage in ring.stages]
    monkeypatch.setattr(ring.backend, "use_threads", used.append)
    for step in (part(0, PROMPT), part(37, [1]), part(38, [1], [2, 3])):
        ring.run(step)
    assert used == [3, 2, 2]


def test_a_recorded_pass_follows_a_larger_pool_and_keeps_no_released_layer(path):
    ring, (tokens, rows) = Ring(path), plainly(path, 3)
    ring.run(part(0, PROMPT))
    ring.run(part(37, tokens[37:38]))
    ring.model.resize_pool(500)
    assert ring.run(part(38, tokens[38:39])).samples[0].logits == rows[2].tobytes()
    assert ring.run(part(0, [1], pages=[499])).samples[0].logits == all_logits(ring.model, [1]).tobytes()

    gc.disable()
    try:
        cache, model = weakref.ref(ring.model.kv[0]), weakref.ref(ring.model)
        ring.model.keep_only([range(2, LAYERS)])
        assert cache() is None
        del ring
        assert model() is None
    finally:
        gc.enable()
