"""Tests resizing the KV pool when memory is short."""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from layerline.models.cache_spec import CacheSpec
from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.proto.layerline_pb2 import Pages
from layerline.protocol.shard_requests import PullPagesRequest
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.kv_cache.kv_pool import KvPool


def read(pool, layers, pages=(), **others):
    request = PullPagesRequest(epoch=1, revision="", source_address="", layers=layers, pages=pages, **others)
    return list(pool.read(request))


@pytest.mark.parametrize("pages", [6, 20])
def test_a_pool_is_resized_on_a_device_with_no_room_for_both_sizes(monkeypatch, pages):
    def allocate_if_empty(*arguments, **options):
        if taken and not taken.expired():
            raise torch.OutOfMemoryError
        return LayerCache(*arguments, **options)

    taken = None
    monkeypatch.setattr("layerline_shard.kv_cache.kv_pool.LayerCache", allocate_if_empty)
    pool = KvPool([CacheSpec(KvShape(1, 32, 32))], ModelOptions(), torch.device("cpu"))
    pool.set_sizes(4)
    pool.add(0)
    data = np.random.default_rng(0).bytes(pool[0][[0, 2, 3]].nbytes)
    written = Pages(layer=0, pages=[0, 2, 3], filled=bytes([16, 16, 5]), data=data)
    pool.write(written)
    taken = StorageWeakRef(pool[0].tensor.untyped_storage())
    pool.set_sizes(pages)
    pool.resize_layer(0)
    assert len(pool[0].tensor) == pages
    assert read(pool, [0], pages=(0, 2, 3)) == [written]
