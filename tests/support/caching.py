"""Random tensors behind a range server, for testing `WeightFetcher` and the disk cache."""

import threading
from collections import Counter

import gguf
import numpy as np
import torch

from layerline.sources.model_reader import read_model_header
from layerline_shard.weights.fetcher import WeightFetcher

# The sizes lie on both sides of a cache block and of the load buffer, with rows that divide neither.
SHAPES = {
    "small": (3, 32),
    "block": (256, 256),
    "odd": (700, 100),
    "experts": (4, 150, 1000),
    "last": (300, 500),
}


class BytesBackend:
    """A backend whose loaded matrices are just their bytes."""

    device = torch.device("cpu")

    def load_matrix(self, info, rows, allocator):
        data = b"".join(some.tobytes() for some in rows)
        assert len(data) == info.size
        return data


class Model:
    """A GGUF file of random tensors on `server`, with ways to fetch and check them."""

    def __init__(self, server, name="a", seed=0, shapes=SHAPES):
        rng, path = np.random.default_rng(seed), server.folder / f"{name}.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        self.values = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
        for key, values in self.values.items():
            writer.add_tensor(key, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        self.location = server.location(path.name)
        self.by_name = read_model_header(self.location, vocabulary=False).tensors
        self.tensors = list(self.by_name.values())
        self.size = sum(tensor.size for tensor in self.tensors)
        server.requests.clear()

    def weights(self, cache=None, neighbours=(), check=lambda: None, on_bytes=lambda counts: None):
        """Returns a fetcher, whose extra attribute `counts` says how many bytes came from where."""
        counts, counting = Counter(), threading.Lock()

        def count(_, size, origin):
            with counting:
                counts[origin] += size
            on_bytes(counts)

        weights = WeightFetcher(self.location, BytesBackend(), check, count, cache, neighbours)
        weights.counts = counts
        return weights

    def load(self, *arguments, problem=None, **options):
        """Loads and checks every tensor and the cache's `problem`, and returns where the bytes came from."""
        with self.weights(*arguments, **options) as weights:
            weights.reserve(self.tensors)
            for tensor in self.tensors:
                loaded = weights.load_matrix(tensor, weights.rows(tensor))
                right = loaded == self.values[tensor.name].tobytes()
                assert right, tensor.name
        assert (weights.cache_problem and weights.cache_problem.reason) == problem
        return weights.counts

    def prefetch(self, *arguments, **options):
        with self.weights(*arguments, **options) as weights:
            weights.prefetch(self.tensors)
        return weights.counts
