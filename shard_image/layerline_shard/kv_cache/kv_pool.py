"""Holds the paged KV cache of one model's layers on this shard."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto.layerline_pb2 import KvRows, Pages
from layerline_shard.backends._native import fill_pages
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import on_side_stream, to_device, to_host
from layerline_shard.backends.kv_layout import LayerCache


class KvPool:
    """The KV pages of each loaded layer, and a count of the slots written in each page.

    The coordinator decides what each page holds. Each layer has its own memory, so that it can be added and
    dropped alone.
    """

    def __init__(self, shapes: Sequence[KvShape], options: ModelOptions, device: torch.device) -> None:
        self._shapes = shapes
        self._options = options
        self._device = device
        self._layers: dict[int, LayerCache] = {}
        self._filled = np.zeros((len(shapes), 0), np.uint8)  # how many slots are written, by layer and page

    @property
    def pages(self) -> int:
        return int(self._filled.shape[1])

    def __getitem__(self, layer: int) -> LayerCache:
        return self._layers[layer]

    def add(self, layer: int) -> None:
        if layer not in self._layers:
            self._layers[layer] = self._allocate(layer)

    def drop(self, layer: int) -> None:
        self._layers.pop(layer, None)
        self._filled[layer] = 0

    def set_num_pages(self, pages: int) -> None:
        """Sets the pool's size, which each layer takes on when `resize_layer` is called for it.

        Until then, steps may use only the pages that exist in both sizes.
        """
        old, self._filled = self._filled[:, :pages], np.zeros((len(self._shapes), pages), np.uint8)
        self._filled[:, : old.shape[1]] = old

    def resize_layer(self, layer: int) -> None:
        """Brings one layer's memory to the pool's size, keeping its written pages."""
        old = self._layers[layer]
        if len(old.tensor) == self.pages:
            return
        if len(old.tensor) > self.pages and self._device.type == "cpu":
            old.free_pages(range(self.pages, len(old.tensor)))
            return
        runs = _runs(np.flatnonzero(self._filled[layer]).tolist())
        kept = [old.tensor[run.start : run.stop] for run in runs]
        try:
            new = self._allocate(layer)
        except torch.OutOfMemoryError:
            # A plan leaves a GPU no room for both sizes at once, so the pages go through host memory.
            kept = [pages.to("cpu", copy=True) for pages in kept]
            del old, self._layers[layer]
            new = self._allocate(layer)
        for run, pages in zip(runs, kept, strict=True):
            new.tensor[run.start : run.stop] = pages
        self._layers[layer] = new

    def mark_written(self, layers: range, batch: Batch) -> None:
        """Counts the slots that `batch` will write. Raises ValueError if it would read an unwritten slot."""
        fill_pages(self._filled[layers.start : layers.stop], (batch.chunks, batch.pages))

    def free(self, pages: Sequence[int]) -> None:
        """Marks `pages` as empty in every layer. On a CPU, their memory returns to the system."""
        known = sorted(page for page in pages if page < self.pages)
        self._filled[:, known] = 0
        for run in _runs(known):
            for cache in self._layers.values():
                cache.free_pages(run)

    def copy(self, layers: range, targets: Mapping[int, int]) -> None:
        """Copies pages within the pool. `targets` maps each source page to its destination."""
        for layer in layers:
            held, filled = self[layer].tensor, self._filled[layer]
            # Copy one page at a time, because memory is short whenever the pool is being compacted.
            for source, target in targets.items():
                held[target], filled[target] = held[source], filled[source]

    def read(self, layer: int, pages: Sequence[int]) -> Pages:
        """Returns whole pages of one layer, for `write` on another shard."""
        indices = list(pages)
        with on_side_stream(self._device):
            data = to_host(self[layer][indices]).tobytes()
        return Pages(layer=layer, pages=indices, filled=self._filled[layer, indices].tobytes(), data=data)

    def write(self, copy: Pages) -> None:
        """Stores pages that `read` returned on another shard, under the same page numbers."""
        indices = list(copy.pages)
        held = self[copy.layer].tensor
        data = np.frombuffer(bytearray(copy.data), np.uint8).reshape(len(indices), *held.shape[1:])
        self._filled[copy.layer, indices] = np.frombuffer(copy.filled, np.uint8)
        with on_side_stream(self._device):
            held[indices] = to_device(data, self._device)

    def read_rows(self, layer: int, pages: Sequence[int], tokens: int) -> bytes:
        """Returns the KV of the first `tokens` slots of `pages`, in the layout of a saved conversation.

        The later slots are left out, because they may hold what another request wrote.
        """
        with on_side_stream(self._device):
            rows = self[layer].read_rows(torch.tensor(pages, device=self._device))
            return to_host(rows[:tokens]).tobytes()

    def write_rows(self, rows: KvRows, rank: int) -> None:
        """Stores KV from a saved conversation. `rows` has every head, of which this keeps those of `rank`."""
        cache, shape, pages = self[rows.layer], self._shapes[rows.layer], rows.pages[:]
        heads = np.frombuffer(rows.data, np.uint8).reshape(
            rows.tokens, -1, cache.tensor.shape[2] // PAGE_TOKENS
        )
        first = 0 if shape.latent else rank * shape.heads
        own = to_device(heads[:, first : first + shape.heads].copy(), self._device)
        cache.write_rows(torch.tensor(pages, device=self._device), own)
        self._filled[rows.layer, pages] = np.minimum(
            rows.tokens - PAGE_TOKENS * np.arange(len(pages)), PAGE_TOKENS
        )

    def _allocate(self, layer: int) -> LayerCache:
        return LayerCache(self._shapes[layer], self._options, self.pages, self._device)


def _runs(ascending: Sequence[int]) -> list[range]:
    """Groups ascending page numbers into ranges of consecutive pages."""
    runs: list[range] = []
    for page in ascending:
        if runs and runs[-1].stop == page:
            runs[-1] = range(runs[-1].start, page + 1)
        else:
            runs.append(range(page, page + 1))
    return runs
