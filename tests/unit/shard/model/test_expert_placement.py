"""Tests where a shard keeps routed experts, what it reports of them, and when it frees or streams them."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from layerline.errors import STALE_ORDER, LayerlineError
from layerline.models.features import Activation, ExpertRouting
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import LayerRange
from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline.protocol.shard_requests import LoadRequest, ReleaseRequest
from layerline.protocol.shard_state import HostSpeeds
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cuda.streaming import experts as streamed_experts
from layerline_shard.backends.interface import FeedForward, Linear, Norm
from layerline_shard.backends.weight_allocator import WeightAllocator
from layerline_shard.model import expert_offload
from layerline_shard.model.expert_offload import HostExperts, HostSide, RoutedRows
from layerline_shard.runner.model_store import ModelStore
from layerline_shard.weights.fetcher import WeightFetcher
from support.host_experts import EXPERTS, HIDDEN, INNER, USED, write_expert_model
from support.ops import NATIVE, backend, matrix, on
from support.range_server import range_server
from support.runtime import all_logits
from support.tiny import write_tiny_model

ALL, TOKENS = LayerRange(start=0, end=4), list(range(3, 12))
LAYER_BYTES = 3 * EXPERTS * HIDDEN * INNER * 4


@pytest.fixture
def source(tmp_path):
    write_expert_model(tmp_path / "experts.gguf")
    write_tiny_model(tmp_path / "dense.gguf")
    with range_server(tmp_path) as server:
        yield server


class Shard:
    def __init__(self, location, ops=None):
        self.location, self.store = (
            location,
            ModelStore(ops or NativeBackend(), None, contextlib.nullcontext()),
        )
        self._fields = {"epoch": 1, "revision": location.revision, "pages": 8}

    @property
    def model(self):
        return self.store.get(self.location.revision)

    @property
    def reported(self):
        (held,) = self.store.holdings
        return held.host_experts, held.host_bytes

    def load(self, on_host, check=lambda: None):
        request = LoadRequest(
            **self._fields, model=self.location, layers=ALL, host_experts=on_host, host_threads=2
        )
        self.store.load(request, check)
        return self

    def release(self, on_host, keep=ALL):
        self.store.release(ReleaseRequest(**self._fields, keep=(keep,), host_experts=on_host))


def test_a_change_of_sides_fetches_only_those_experts_and_empties_the_card_first(source):
    shard = Shard(source.location("experts.gguf")).load((0, 1))
    expected, layers = all_logits(shard.model, TOKENS), dict(shard.model.layers)
    assert shard.reported == ((0, 1), 2 * LAYER_BYTES)
    before, states = shard.store.fetches.fetched_bytes, []
    shard.load((1, 3), lambda: states.append(shard.reported[0]))
    assert list(dict.fromkeys(states)) == [(0, 1), (0, 1, 3)]
    assert shard.reported == ((1, 3), 2 * LAYER_BYTES)
    assert shard.store.fetches.fetched_bytes - before == shard.store.progress.total == 2 * LAYER_BYTES
    assert shard.model.layers == layers and np.array_equal(all_logits(shard.model, TOKENS), expected)


def test_nothing_is_streamed_until_a_change_of_sides_is_complete(source):
    shard, streams = Shard(source.location("experts.gguf")).load((0, 1)), {}

    def check():
        streams[shard.reported[0]] = shard.model.experts._host().may_stream
        if shard.reported[0] == (1,):
            raise LayerlineError(STALE_ORDER, "called off")

    assert shard.model.experts._host().may_stream
    with pytest.raises(LayerlineError, match="called off"):
        shard.load((), check)
    assert streams == {(0, 1): False, (1,): False}
    assert shard.load((1,)).model.experts._host().may_stream
    assert shard.load((1, 2)).model.experts._host().may_stream


def test_a_release_frees_misplaced_experts_and_the_last_takes_the_hosts_threads(source):
    shard = Shard(source.location("experts.gguf")).load((0, 3))
    expected, host = all_logits(shard.model, TOKENS), shard.model.experts._host
    last = weakref.ref(shard.model.experts._layers[3].held)
    gc.disable()
    try:
        shard.release(None)
        assert shard.reported[0] == (0, 3) and shard.model.holds(ALL.indices)
        shard.release(None, LayerRange(start=0, end=3))
        assert shard.reported == ((0,), LAYER_BYTES) and not last() and host()
        shard.release((1,), LayerRange(start=0, end=3))
        assert shard.reported == ((), 0) and not host()
    finally:
        gc.enable()
    assert [shard.model.experts.holds([layer]) for layer in range(3)] == [False, False, True]
    assert not shard.model.holds(range(3))
    assert np.array_equal(all_logits(shard.load((1,)).model, TOKENS), expected)


def test_a_load_that_was_called_off_leaves_no_matrix_for_the_other_side(source, monkeypatch):
    shard, loaded = Shard(source.location("experts.gguf")), []
    load_matrix = NativeBackend.load_matrix

    def noting(self, info, *arguments):
        result = load_matrix(self, info, *arguments)
        loaded.append((info.name, self is shard.store._backend))
        return result

    def check():
        if ("blk.0.ffn_gate_exps.weight", False) in loaded:
            raise LayerlineError(STALE_ORDER, "called off")

    monkeypatch.setattr(NativeBackend, "load_matrix", noting)
    with pytest.raises(LayerlineError, match="called off"):
        shard.load((0,), check)
    shard.load(())
    assert ("blk.0.ffn_gate_exps.weight", True) in loaded


def test_host_experts_are_mapped_beside_a_card_that_maps_nothing(source, monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERLINE_CACHE_DIR", str(tmp_path))
    card, sizes, allocate = NativeBackend(), [], WeightAllocator.allocate
    card.device = SimpleNamespace(type="meta")
    location = source.location("experts.gguf").model_copy(update={"options": ModelOptions(mmap=True)})
    monkeypatch.setattr(
        WeightAllocator, "allocate", lambda a, size: sizes.append(bool(a.folder)) or allocate(a, size)
    )
    with WeightFetcher(location, card) as weights:
        info = weights.architecture().blocks[0].experts.mlps.up.matrix
        weights.load_matrix(info, weights.rows(info))
        weights.load_matrix_into(NativeBackend(), info, weights.rows(info))
    assert sizes == [False, True]


@pytest.mark.parametrize(
    ("name", "ops", "phrase"), [("dense.gguf", None, "has no experts"), ("experts.gguf", "cpu", "reference")]
)
def test_a_plan_that_cannot_be_kept_is_refused(source, name, ops, phrase):
    with pytest.raises(LayerlineError, match=phrase):
        Shard(source.location(name), ops and backend(ops)).load((1,))


def test_triton_streams_a_long_step_with_the_bits_that_the_cpu_gives_a_short_one(monkeypatch):
    monkeypatch.setattr(expert_offload, "MAX_STEP_ROWS", 2)
    ops, rng = backend("triton"), np.random.default_rng(0)
    # With these, streaming pays from 4 / 2 * 34 / 32 * 2 rows on.
    speeds = HostSpeeds(threads=1, bytes_per_second=30, macs_per_second=2, upload_bytes_per_second=1)
    host = HostSide(ops, ModelOptions(), speeds)
    stacks = (Linear(matrix(host.cpu, Type.Q8_0, (EXPERTS, 64, 64), rng)[0]) for _ in range(3))
    pieces, uploader = [], streamed_experts.Uploader
    monkeypatch.setattr(streamed_experts, "Uploader", lambda *args: pieces.append(args[2]) or uploader(*args))
    experts = HostExperts(host, FeedForward(*stacks, Activation.SILU), USED)
    assert pieces == [8192]  # The check at load takes room for one expert's matrix, on a card that is full.
    x, norm = on(ops, rng.standard_normal((5, 64))), Norm(on(ops, rng.random(64)), 1e-5)
    chosen = torch.tensor([[0, 1], [3, 0], [1, 3], [2, 1], [0, 2]], dtype=torch.int32, device=ops.device)
    weights, on_cpu, add_experts = on(ops, rng.random((5, USED))), [], host.cpu.add_experts
    host.cpu.add_experts = lambda out, *arguments: on_cpu.append(len(out)) or add_experts(out, *arguments)

    def run(rows):
        total, batch = x[rows].clone(), batch_of([SequenceChunk(length=len(x[rows]), pages=[0])])
        experts.start(RoutedRows(total, norm, chosen[rows], weights[rows], batch), overlap=False)(total)
        return total

    assert torch.equal(run(slice(5)), torch.cat([run(slice(4)), run(slice(4, 5))]))
    assert on_cpu == [4, 1]
    host.may_stream = False
    run(slice(5))
    assert on_cpu == [4, 1, 5]


@pytest.mark.parametrize("name", [NATIVE[0], "triton"])
def test_a_row_that_is_not_finite_spoils_only_itself(name):
    ops, rng = backend(name), np.random.default_rng(0)
    host = HostSide(ops, ModelOptions(), None)
    stacks = (Linear(matrix(host.cpu, Type.Q8_0, (EXPERTS, 64, 64), rng)[0]) for _ in range(3))
    experts, values = (
        HostExperts(host, FeedForward(*stacks, Activation.SILU), USED),
        rng.standard_normal((3, 64)),
    )
    values[1], values[2] = np.nan, -np.inf
    x, total = on(ops, values), on(ops, np.zeros((3, 64)))
    chosen, weights = ops.route(x[:, :EXPERTS], ExpertRouting(EXPERTS, USED), None)
    batch = batch_of([SequenceChunk(length=3, pages=[0])])
    experts.start(RoutedRows(x, None, chosen, weights, batch), overlap=False)(total)
    assert total.isfinite().all(1).tolist() == [True, False, False] and total[0].any()
