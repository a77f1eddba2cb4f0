"""Reads rows of safetensors files as float32.

The library checks each file. The rows are read here, since it has no bfloat16 for numpy, and since the
pages that it maps would count as the process's memory.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from layerline.convert.json_files import invalid
from layerline.errors import LayerlineError

Floats = NDArray[np.float32]

# These leave out consolidated.safetensors, in which Mistral publishes the same weights again.
WEIGHT_FILES = re.compile(r"(model((\.safetensors)?-\d+-of-\d+)?|layers-\d+|outside|mtp)\.safetensors")
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I32": "<i4", "I64": "<i8"}
_STORAGE |= dict.fromkeys(("F8_E4M3", "F8_E8M0", "U8", "I8"), "u1")
_EXPONENT_BIAS = 127
_SLICE_VALUES = 1 << 18
_TABLE = TypeAdapter(dict[str, Any])


class _Entry(BaseModel):
    """One tensor in the table that a safetensors file starts with."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, which is read some rows at a time."""

    name: str
    path: Path | None  # None if only the file's table was fetched
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def read_stored(self, start: int, stop: int) -> NDArray[Any]:
        """Returns a range of the outermost dimension, in the type that it is stored in."""
        assert self.path
        storage, inner = np.dtype(_STORAGE[self.dtype]), math.prod(self.shape[1:])
        offset = self.offset + start * inner * storage.itemsize
        return np.fromfile(self.path, storage, (stop - start) * inner, offset=offset).reshape(
            -1, *self.shape[1:]
        )

    def read(self, start: int, stop: int) -> Floats:
        """Returns a range of the outermost dimension as float32."""
        stored = self.read_stored(start, stop)
        if self.dtype == "BF16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        if self.dtype == "F8_E8M0":  # A byte is only an exponent, and 255 means NaN.
            powers = np.exp2(np.where(stored < 255, stored - np.float32(_EXPONENT_BIAS), np.nan))
            return powers.astype(np.float32)
        return stored.astype(np.float32, copy=False)

    def slices(self, multiple: int = 1) -> Iterator[Floats]:
        """Yields the whole tensor in small slices, each with a whole `multiple` of rows.

        Without its file it yields none, so a head that a config calls tied passes for the embedding's copy.
        """
        if not self.path:
            return
        step = max(1, _SLICE_VALUES // (math.prod(self.shape[1:]) * multiple)) * multiple
        for start in range(0, self.shape[0], step):
            yield self.read(start, min(start + step, self.shape[0]))


def read_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    """Lists the tensors of all the model's safetensors files, by name."""
    every = sorted(folder.glob("*.safetensors"))
    paths = [path for path in every if path.name.startswith("model") or WEIGHT_FILES.fullmatch(path.name)]
    if not paths:
        raise LayerlineError("InvalidModel", "the model has no model*.safetensors file")
    return _by_name((path.name, _list_tensors(path)) for path in paths)


def outline_checkpoint(tables: Iterable[tuple[str, bytes]]) -> dict[str, StoredTensor]:
    """Lists the tensors from each file's name and the JSON that it starts with. They cannot be read."""
    return _by_name((file, _outline_tensors(file, table)) for file, table in tables)


def _by_name(files: Iterable[tuple[str, list[StoredTensor]]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    owners: dict[str, str] = {}
    for file, own in files:
        for tensor in own:
            if tensor.name in tensors:
                raise invalid(f"tensor {tensor.name:.100} is in both {owners[tensor.name]} and {file}")
            tensors[tensor.name], owners[tensor.name] = tensor, file
    return tensors


def _outline_tensors(file: str, table: bytes) -> list[StoredTensor]:
    try:
        entries = {
            name: _Entry.model_validate(entry)
            for name, entry in _TABLE.validate_json(table).items()
            if name != "__metadata__"
        }
    except ValidationError:
        raise invalid(f"{file} does not start with a table of tensors") from None
    return [
        StoredTensor(name, None, entry.dtype, entry.shape, 0, entry.data_offsets[1] - entry.data_offsets[0])
        for name, entry in entries.items()
    ]


def _list_tensors(path: Path) -> list[StoredTensor]:
    try:
        with safe_open(path, "numpy") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise invalid(f"{path.name}: {error}") from None
    with path.open("rb") as file:
        table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    tensors = []
    for name in names:
        entry = table[name]
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors.append(StoredTensor(name, path, entry["dtype"], shape, data_start + start, end - start))
    return tensors
