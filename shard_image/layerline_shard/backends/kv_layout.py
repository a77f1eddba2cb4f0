"""The byte layout of one layer's KV pages. native/cpu/attention/kv_layout.h uses the same layout."""

import math

import numpy as np
import torch
from torch import Tensor

from layerline.models.cache_spec import CacheGroup
from layerline.models.features import KvShape
from layerline.models.ggml_types import BLOCK_SIZES, TensorType
from layerline.models.tensor_types import kv_row_bytes, kv_tensor_type
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS
from layerline_shard.backends._native import Mapping
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.numa import interleave
from layerline_shard.backends.quantization.dequantize import FLOATS, dequantize
from layerline_shard.backends.quantization.quantize import quantize

_SCALE_BYTES = 2


class LayerCache:
    """One cache's KV pages, as a tensor of bytes with the shape [page, head, keys and then values].

    A page has a slot for each of `shape.page_rows` rows. The token at position p, if it ends a row, writes
    slot `p % PAGE_TOKENS // ratio` of its own page.
    """

    def __init__(
        self,
        shape: KvShape,
        options: ModelOptions,
        pages: int,
        device: torch.device,
        group: CacheGroup = CacheGroup.FULL,
    ) -> None:
        self.shape, self.group = shape, group
        key_type, value_type = shape.types_under(options)
        self.key_type, self.value_type = kv_tensor_type(key_type), kv_tensor_type(value_type)
        self.key_bytes = shape.page_rows * kv_row_bytes(key_type, shape.key_size)
        value_bytes = 0 if shape.latent else shape.page_rows * kv_row_bytes(value_type, shape.value_size)
        size = (pages, shape.heads, self.key_bytes + value_bytes)
        # The memory is mapped, so that a page occupies none before its first use or after it is freed.
        self._mapping = Mapping(math.prod(size)) if device.type == "cpu" else None
        if self._mapping:
            if options.numa == "interleave":
                interleave(self._mapping)
            self.tensor = torch.from_numpy(self._mapping.array()).view(size)
        else:
            self.tensor = torch.empty(size, dtype=torch.uint8, device=device)
        keys, values = self.tensor.tensor_split([self.key_bytes], dim=2)
        self._keys = _Rows(keys, self.key_type, shape.page_rows, by_column=not shape.latent)
        self._values = (
            None if shape.latent else _Rows(values, self.value_type, shape.page_rows, by_column=False)
        )

    def __getitem__(self, pages: int | list[int]) -> Tensor:
        return self.tensor[pages]

    def free_pages(self, pages: range) -> None:
        """Returns the memory of `pages` to the system. On a GPU it does nothing."""
        if self._mapping:
            self._mapping.discard(pages.start * self.tensor.stride(0), pages.stop * self.tensor.stride(0))

    def store(self, batch: Batch, keys: Tensor, values: Tensor | None) -> None:
        """Quantises and stores a batch's keys and values, which are [token, head, dimension].

        A latent cache takes no values. With a ratio, only the tokens that end a row are stored.
        """
        ratio = self.shape.ratio
        ends = np.flatnonzero((batch.positions + 1) % ratio == 0)
        if not len(ends):
            return
        pages = torch.from_numpy(batch.for_group(self.group).row_pages[ends]).to(keys.device)
        slots = torch.from_numpy(batch.positions[ends] % PAGE_TOKENS // ratio).to(keys.device)
        self._keys.store(pages, slots, keys[ends])
        if self._values:
            assert values is not None
            self._values.store(pages, slots, values[ends])

    def pages_with_rows(self, table: Tensor, position: int = 0) -> Tensor:
        """Returns the pages whose slots, in order, are the rows of a table that starts at `position`."""
        stride = self.shape.page_stride
        return table[(-1 - position // PAGE_TOKENS) % stride :: stride]

    def load(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys and values in every slot of `pages`, as float32 [slot, head, dimension]."""
        keys = self._keys.load(pages)
        return keys, self._values.load(pages) if self._values else keys[..., : self.shape.value_size]

    def load_slots(self, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what `load` would, for only the given slot of each page."""
        keys = self._keys.load(pages, slots)
        return keys, self._values.load(pages, slots) if self._values else keys[..., : self.shape.value_size]

    def read_rows(self, pages: Tensor) -> Tensor:
        """Returns every slot of `pages` as bytes [slot, head, key and then value], in GGUF's row layout."""
        return torch.cat([rows.read(pages) for rows in (self._keys, self._values) if rows], dim=2)

    def write_rows(self, pages: Tensor, rows: Tensor) -> None:
        """Writes rows that `read_rows` returned into the first slots of `pages`."""
        index = torch.arange(len(rows), device=rows.device)
        slots = self.shape.page_rows
        places = pages[index // slots], index % slots
        keys, values = rows.tensor_split([self.key_bytes // slots], dim=2)
        self._keys.write(*places, keys)
        if self._values:
            self._values.write(*places, values)


class _Rows:
    """A view of a layer's keys or of its values, whose rows have the bytes that GGUF gives their type.

    Stored by row, a head's share of a page is [slot, row]. Stored by column, each float, scale or byte of
    codes in the row is followed by the same field of the other slots. `store` and `load` work in floats, and
    `write` and `read` in bytes.
    """

    def __init__(self, memory: Tensor, kind: TensorType, slots: int, *, by_column: bool) -> None:
        self._kind = kind
        # Each field is a view as [page, slot, head, block, field]. Side by side, they make up the rows'
        # blocks.
        if not by_column:
            self._fields = [memory.unflatten(2, (slots, 1, -1)).transpose(1, 2)]
            return
        if kind.name in FLOATS:
            parts = [memory.view(FLOATS[kind.name]).unsqueeze(2)]
        else:
            blocks = memory.unflatten(2, (-1, slots * BLOCK_SIZES[kind][1]))
            scales, codes = blocks.tensor_split([slots * _SCALE_BYTES], dim=3)
            parts = [scales.view(torch.float16), codes]
        self._fields = [part.unflatten(3, (-1, slots)).permute(0, 4, 1, 2, 3) for part in parts]

    def store(self, pages: Tensor, slots: Tensor, rows: Tensor) -> None:
        self.write(pages, slots, quantize(rows, self._kind))

    def load(self, pages: Tensor, slots: Tensor | None = None) -> Tensor:
        rows = self.read(pages, slots)
        return dequantize(rows.flatten(0, 1), self._kind).view(*rows.shape[:2], -1)

    def write(self, pages: Tensor, slots: Tensor, rows: Tensor) -> None:
        blocks = rows.unflatten(2, (self._fields[0].shape[3], -1))
        sizes = [field.shape[4] * field.itemsize for field in self._fields]
        for field, part in zip(self._fields, blocks.split(sizes, dim=3), strict=True):
            field[pages, slots] = part.contiguous().view(field.dtype)

    def read(self, pages: Tensor, slots: Tensor | None = None) -> Tensor:
        parts = [
            (field[pages].flatten(0, 1) if slots is None else field[pages, slots]).contiguous()
            for field in self._fields
        ]
        count, heads, blocks, _ = parts[0].shape
        as_bytes = [part.flatten().view(torch.uint8).view(count * heads, blocks, -1) for part in parts]
        rows = as_bytes[0] if len(parts) == 1 else torch.cat(as_bytes, dim=2)
        return rows.view(count, heads, -1)
