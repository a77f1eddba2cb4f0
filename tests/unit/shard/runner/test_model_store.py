"""Tests a shard's memory and disk as the draft model comes and goes with the head."""

import contextlib
import gc
import weakref

import pytest

from layerline.errors import STALE_ORDER, LayerlineError
from layerline.protocol.plan import LayerRange
from layerline.protocol.shard_requests import LoadRequest, PrefetchRequest, ReleaseRequest
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.runner.model_store import ModelStore
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from support.range_server import range_server
from support.tiny import write_tiny_model, write_with_draft

FRONT, BACK = LayerRange(start=0, end=2), LayerRange(start=2, end=4)


@pytest.fixture
def source(tmp_path):
    write_with_draft(tmp_path, layers=4)
    with range_server(tmp_path) as server:
        yield server


@pytest.fixture
def model(source):
    return source.location("target.gguf").with_draft(source.location("draft.gguf"))


def store_in(folder, limit=None):
    return ModelStore(NativeBackend(), DiskCache(folder / "cache", limit), contextlib.nullcontext())


def load(store, model, layers, check=lambda: None):
    store.load(LoadRequest(epoch=1, revision=model.revision, model=model, layers=layers, pages=8), check)


def keep(store, model, *ranges):
    store.release(ReleaseRequest(epoch=1, revision=model.revision, keep=ranges, pages=8))


def draft_bytes(source):
    return sum(request.sent for request in source.requests if "draft" in request.path)


def test_the_draft_comes_and_goes_with_the_head_and_is_fetched_once(source, model, tmp_path):
    store = store_in(tmp_path)
    load(store, model, FRONT)
    assert (store.proposer(model.revision), draft_bytes(source)) == (None, 0)
    load(store, model, BACK)
    assert store.progress.done == store.progress.total > model.draft.size
    draft, fetched = weakref.ref(store.proposer(model.revision).model), draft_bytes(source)
    load(store, model, BACK)
    keep(store, model, BACK)
    assert store.proposer(model.revision).model is draft()

    load(store, model, FRONT)
    gc.disable()  # the next plan counts on the memory at once
    try:
        keep(store, model, FRONT)
        assert (draft(), store.holdings[0].draft) == (None, False)
    finally:
        gc.enable()
    load(store, model, BACK)
    assert (store.holdings[0].draft, draft_bytes(source), store.fetches.refetched_bytes) == (True, fetched, 0)


@pytest.mark.parametrize("loaded", [False, True], ids=["prefetched", "loaded"])
def test_neither_the_draft_nor_its_model_is_evicted_from_the_disk(source, model, tmp_path, loaded):
    limit = 480 << 10  # in whole blocks the model takes 272 KiB, and the draft 156
    store, whole = store_in(tmp_path, limit), LayerRange(start=0, end=4)
    if loaded:
        load(store, model, whole)
        keep(store, model, whole)
    else:
        store.prefetch(PrefetchRequest(model=model, layers=whole), lambda: None)
    assert store.progress.done == store.progress.total > model.size

    rival = source.location(write_tiny_model(tmp_path / "rival.gguf", layers=2).name)
    with pytest.raises(LayerlineError, match="size limit"):
        store_in(tmp_path, limit).prefetch(PrefetchRequest(model=rival, layers=FRONT), lambda: None)
    source.requests.clear()
    load(restarted := store_in(tmp_path, limit), model, whole)
    assert restarted.proposer(model.revision) and not source.requests


@pytest.mark.parametrize("share_served", [0, 0.5], ids=["header", "tensors"])
def test_a_draft_that_cannot_be_fetched_fails_no_load_and_is_tried_again(
    source, model, tmp_path, share_served
):
    def gone(handler):
        is_past = int(handler.headers["Range"].partition("-")[2]) > share_served * model.draft.size
        return "draft" in handler.path and is_past and handler.answer(404)

    store, source.intercept = store_in(tmp_path), gone
    load(store, model, BACK)
    assert [(held.layers, held.draft) for held in store.holdings] == [((2, 3), False)]
    source.intercept = lambda _: False
    load(store, model, BACK)
    assert store.holdings[0].draft


def test_the_load_of_a_draft_can_be_cancelled(source, model, tmp_path):
    def check():
        if draft_bytes(source) > model.draft.size // 2:
            raise LayerlineError(STALE_ORDER, "called off")

    with pytest.raises(LayerlineError, match="called off"):
        load(store_in(tmp_path), model, BACK, check)


def test_a_prefetch_says_that_it_is_the_draft_that_has_no_room(model, tmp_path):
    request = PrefetchRequest(model=model, layers=LayerRange(start=0, end=4))
    with pytest.raises(LayerlineError, match=r"^the draft model: .*size limit"):
        store_in(tmp_path, 320 << 10).prefetch(request, lambda: None)


@pytest.mark.parametrize("drafted", [False, True])
def test_the_buffer_for_logits_goes_with_the_head(source, model, drafted):
    model = model if drafted else source.location("target.gguf")
    store = ModelStore(backend := NativeBackend(), None, contextlib.nullcontext())
    for layers in (FRONT, BACK):
        load(store, model, layers)
    backend.scratch_rows("logits", 1, 1).fill_(1)
    keep(store, model, FRONT, BACK)
    assert backend.scratch_rows("logits", 1, 1).item() == 1
    keep(store, model, FRONT)
    assert backend.scratch_rows("logits", 1, 1).item() == 0
