"""Reads rows of safetensors files as float32.

The library checks each file. The rows are read here, since it has no bfloat16 for numpy, and since the
pages that it maps would count as the process's memory.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from layerline.convert.files import invalid, unsupported
from layerline.errors import LayerlineError

Floats = NDArray[np.float32]

_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def read_rows(self, start: int, stop: int) -> Floats:
        """A vector is one row."""
        storage, columns = np.dtype(_STORAGE[self.dtype]), self.shape[-1]
        offset = self.offset + start * columns * storage.itemsize
        stored = np.fromfile(self.path, storage, (stop - start) * columns, offset=offset).reshape(-1, columns)
        if self.dtype == "BF16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False)


def read_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    # Not *.safetensors: Mistral publishes the same weights again as consolidated.safetensors.
    paths = sorted(folder.glob("model*.safetensors"))
    if not paths:
        raise LayerlineError("InvalidModel", "the model has no model*.safetensors file")
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        for tensor in _list_tensors(path):
            if tensor.name in tensors:
                other = tensors[tensor.name].path
                raise invalid(f"tensor {tensor.name:.100} is in both {other.name} and {path.name}")
            if tensor.dtype not in _STORAGE:
                raise unsupported(f"tensor {tensor.name:.100} is {tensor.dtype}, not F32, F16 or BF16")
            tensors[tensor.name] = tensor
    return tensors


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
