"""A disk cache that release 6327d47 wrote for a type that it widened at load."""

import numpy as np

from layerline.models.ggml_types import TensorType
from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import ModelLocation
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.fetcher import WeightFetcher
from support.blocks import dequantized
from support.range_server import range_server

BLOCK = bytes(range(30, 96))
# That release wrote these files, each of which ends in its checksum, for a model of one IQ2_XXS block.
FOLDER = "v1/tensors/models/2f6505b17c3bd4fe82859b74f724088c"
HEADER = b'[{"general.architecture": "llama"}, [["m", [1, 256], 16, 128]]]'
FILES = {
    "header": HEADER + bytes.fromhex("00874e7a54959f40"),
    "128-66": BLOCK + bytes.fromhex("b250b7038e5a63b0"),
}


def test_it_loads_without_the_source_and_without_loss(tmp_path):
    (tmp_path / FOLDER).mkdir(parents=True)
    for name, data in FILES.items():
        (tmp_path / FOLDER / name).write_bytes(data)
    ops, info = NativeBackend(), TensorInfo("m", (1, 256), TensorType.IQ2_XXS, 128)
    with range_server(tmp_path) as server:
        location = ModelLocation(name="a.gguf", content="a.gguf", url=f"{server.url}/a.gguf", size=224)
        weights = WeightFetcher(location, ops, cache=DiskCache(tmp_path))
        loaded = weights.load_matrix(info, weights.rows(info))
        assert server.requests == []
    expected = dequantized(np.frombuffer(BLOCK, np.uint8).reshape(1, -1), info.type)
    np.testing.assert_array_equal(ops.embed(loaded, np.arange(1)), expected)
