"""A tensor on its way into a GGUF, a slice at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quantize
from numpy.typing import NDArray

from layerline.convert.checkpoint import Floats, StoredTensor
from layerline.convert.files import invalid, unsupported

_SLICE_VALUES = 1 << 18
_LARGEST_HALF = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Weight:
    name: str
    source: StoredTensor
    rotated_head_size: int | None = None
    is_output: bool = False

    def choose_type(self, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
        if len(self.source.shape) == 1:
            return GGMLQuantizationType.F32
        if self.source.shape[-1] % GGML_QUANT_SIZES[wanted][0]:
            return GGMLQuantizationType.F16
        # An error in the output matrix lands on the logits directly, so llama-quantize spares it too.
        if self.is_output and wanted == GGMLQuantizationType.Q4_0:
            return GGMLQuantizationType.Q8_0
        return wanted

    def slices(self) -> Iterator[Floats]:
        rows, columns = math.prod(self.source.shape[:-1]), self.source.shape[-1]
        group = self.rotated_head_size or 1
        step = max(1, _SLICE_VALUES // (columns * group)) * group
        for start in range(0, rows, step):
            values = self.source.read_rows(start, min(start + step, rows))
            if self.rotated_head_size:
                # transformers rotates row i with row i + size / 2 of a head; llama.cpp rotates neighbours.
                values = values.reshape(-1, 2, group // 2, columns).swapaxes(1, 2).reshape(-1, columns)
            yield values

    def encode(self, tensor_type: GGMLQuantizationType) -> Iterator[NDArray[Any]]:
        for values in self.slices():
            largest = float(np.abs(values).max())
            if not math.isfinite(largest):
                raise invalid(f"tensor {self.source.name} holds a NaN or an infinity")
            if largest > _LARGEST_HALF and tensor_type != GGMLQuantizationType.F32:
                raise unsupported(f"tensor {self.source.name} holds {largest:g}, which is beyond float16")
            yield quantize(values, tensor_type)
