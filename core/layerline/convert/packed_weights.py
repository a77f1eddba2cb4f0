"""Reads the weights of checkpoints that their publishers quantised: FP8, MXFP4 and 4-bit integers."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from layerline.convert.safetensors_reader import Floats, StoredTensor

FP8_BLOCKS = (128, 32)
FP8_TABLE_BLOCK = (1, 32)  # Each row of a table has its own scales.
INT4_GROUP = 32
INT4_PER_WORD = 8
MXFP4_BLOCK = 32


def _fp8_values() -> Floats:
    """Returns each byte's value as a sign, four bits of exponent and three of fraction, with no infinity."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = (fraction / 8 + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 7)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_FP8_VALUES = _fp8_values()


@dataclass(frozen=True)
class Fp8Tensor(StoredTensor):
    """A matrix of FP8 values, with a scale for each block, or else one for all of it."""

    scales: StoredTensor
    block: tuple[int, int]  # its rows and columns

    def read(self, start: int, stop: int) -> Floats:
        values: Floats = _FP8_VALUES[self.read_stored(start, stop)]
        if len(self.scales.shape) < 2:
            return values * self.scales.read(0, 1)
        height, width = self.block
        first = start // height
        scales = self.scales.read(first, (stop - 1) // height + 1)
        by_row = scales[np.arange(start, stop) // height - first]
        values *= by_row.repeat(width, axis=1)[:, : self.shape[1]]
        return values


@dataclass(frozen=True)
class Int4Tensor(StoredTensor):
    """A matrix whose `words` hold each value plus 8, lowest bits first, with a scale for each group."""

    words: StoredTensor
    scales: StoredTensor

    def read(self, start: int, stop: int) -> Floats:
        pairs = self.words.read_stored(start, stop).view(np.uint8)
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(stop - start, -1, INT4_GROUP)
        values: Floats = (codes.astype(np.float32) - 8) * self.scales.read(start, stop)[..., None]
        return values.reshape(stop - start, -1)


def mxfp4_blocks(pairs: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Returns a checkpoint's MXFP4 codes and their blocks' exponents as a GGUF's blocks.

    A checkpoint's byte holds two neighbouring values, and a GGUF's holds values i and i + 16.
    """
    values = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*exponents.shape, 2, MXFP4_BLOCK // 2)
    return np.concatenate([exponents[..., None], values[..., 0, :] | values[..., 1, :] << 4], axis=-1)


class _Int4Weights(BaseModel):
    """The one scheme of compressed-tensors that is read."""

    num_bits: Literal[4]
    group_size: Literal[32]
    type: Literal["int"] = "int"
    strategy: Literal["group"] = "group"
    symmetric: Literal[True] = True
    actorder: None = None


class _Int4Group(BaseModel):
    weights: _Int4Weights


class _Int4Config(BaseModel):
    quant_method: Literal["compressed-tensors"]
    format: Literal["pack-quantized"]
    config_groups: dict[str, _Int4Group]


def is_readable(quantization: Any) -> bool:
    """Returns whether the converter can read a checkpoint with this `quantization_config`."""
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method == "fp8":
        return quantization.get("weight_block_size") in (None, *([size, size] for size in FP8_BLOCKS))
    if method == "compressed-tensors" and quantization.get("format") == "mxfp4-pack-quantized":
        return True
    try:
        return method == "mxfp4" or bool(_Int4Config.model_validate(quantization))
    except ValidationError:
        return False
