"""Chooses each tensor's type in the GGUF, and quantises it a slice at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quantize
from numpy.typing import NDArray

from layerline.convert.json_files import invalid, unsupported

_LARGEST_HALF = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Weight:
    """One tensor of the GGUF, with a way to read its values from the checkpoint."""

    name: str
    shape: tuple[int, ...]
    slices: Callable[[], Iterator[NDArray[Any]]]  # yields float32 rows, or bytes that are already blocks
    source: str
    source_bytes: int
    fixed_type: GGMLQuantizationType | None = None
    is_output: bool = False

    def choose_type(self, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
        """Returns `wanted`, or a wider type for a tensor that is sensitive or does not fit its blocks."""
        if self.fixed_type is not None:
            return self.fixed_type
        # A small error in a router sends a token to other experts.
        if len(self.shape) == 1 or self.name.endswith((".bias", "ffn_gate_inp.weight")):
            return GGMLQuantizationType.F32
        if self.shape[-1] % GGML_QUANT_SIZES[wanted][0]:
            return GGMLQuantizationType.F16
        # An error in the output matrix lands on the logits directly, so llama-quantize spares it too.
        if self.is_output and wanted == GGMLQuantizationType.Q4_0:
            return GGMLQuantizationType.Q8_0
        return wanted

    def encode(self, tensor_type: GGMLQuantizationType) -> Iterator[NDArray[Any]]:
        """Yields the tensor's data in that type, and refuses values that the type cannot hold."""
        for values in self.slices():
            if values.dtype == np.uint8:
                yield values
                continue
            largest = float(np.abs(values).max())
            if not math.isfinite(largest):
                raise invalid(f"tensor {self.source} holds a NaN or an infinity")
            if largest > _LARGEST_HALF and tensor_type != GGMLQuantizationType.F32:
                raise unsupported(f"tensor {self.source} holds {largest:g}, which is beyond float16")
            yield quantize(np.ascontiguousarray(values), tensor_type)
