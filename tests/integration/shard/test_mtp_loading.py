"""A shard's memory and disk as the MTP head comes and goes with the plan."""

import contextlib
import gc
import weakref
from unittest.mock import patch

import pytest

from layerline.models.profile import profile_of
from layerline.protocol.plan import LayerRange
from layerline.protocol.shard_requests import LoadRequest, PrefetchRequest, ReleaseRequest
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.model.mtp_head import MtpHead
from layerline_shard.runner.model_store import ModelStore
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from support.runtime import served_file
from support.tiny_families import tiny_gguf

FRONT, BACK = LayerRange(start=0, end=2), LayerRange(start=2, end=3)


@pytest.fixture
def model():
    with served_file(tiny_gguf("glm4moe")) as location:
        yield location


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(DiskCache(tmp_path)) as cache:
        yield ModelStore(NativeBackend(), cache, contextlib.nullcontext())


def load(store, model, layers, *, mtp=True):
    """Returns whether the shard then says that it can draft."""
    request = LoadRequest(epoch=1, revision=model.revision, model=model, layers=layers, pages=8, mtp=mtp)
    store.load(request, lambda: None)
    return store.holdings[0].draft


def test_only_a_last_stage_that_is_asked_to_loads_the_head_and_a_prefetch_covers_it(store, model):
    store.prefetch(PrefetchRequest(model=model, layers=BACK, mtp=True), lambda: None)
    fetched = store.fetches.fetched_bytes
    assert not load(store, model, BACK, mtp=False) and load(store, model, BACK)
    assert store.fetches.fetched_bytes == fetched and store.progress.done == store.progress.total > 0
    store.forget(model.revision)
    assert not load(store, model, FRONT)


@pytest.mark.parametrize(("keep", "mtp"), [(BACK, False), (FRONT, True)])
def test_the_heads_memory_is_freed_at_once(store, model, keep, mtp):
    assert not load(store, model, FRONT) and load(store, model, BACK)
    proposer = store.get(model.revision).mtp
    held = [weakref.ref(part) for part in (proposer.head, *proposer.pool.kv)]
    del proposer
    gc.disable()  # The next plan counts on the memory at once.
    try:
        store.release(ReleaseRequest(epoch=1, revision=model.revision, keep=[keep], pages=8, mtp=mtp))
        assert [part() for part in held] == [None, None] and not store.holdings[0].draft
    finally:
        gc.enable()


def test_a_head_that_cannot_be_loaded_fails_no_load_and_is_tried_again(store, model, caplog):
    with patch.object(MtpHead, "__init__", side_effect=MemoryError):
        assert not load(store, model, BACK)
    assert store.get(model.revision).holds(BACK.indices) and "without the MTP head" in caplog.text
    assert load(store, model, BACK)


def test_a_draft_model_takes_the_heads_place(store):
    with served_file(tiny_gguf("glm4moe"), tiny_gguf("glm4moe")) as model:
        assert load(store, model, BACK) and store.get(model.revision).mtp is None
    architecture = store.get(model.revision).architecture
    assert profile_of(architecture).mtp and not profile_of(architecture, draft=architecture).mtp
