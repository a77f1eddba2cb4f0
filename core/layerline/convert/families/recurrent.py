"""What the families with recurrent layers share: their settings' keys, and tensors whose rows must move."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from pydantic import Field

from layerline.convert.json_files import unsupported
from layerline.convert.quantization import Weight
from layerline.convert.safetensors_reader import Floats, StoredTensor
from layerline.convert.weight_mapping import Transform, WeightMapper, unchanged
from layerline.models.features import StateShape
from layerline.models.layer_builder import MAX_HEADS
from layerline.models.recurrent_builder import shape_fault

Heads = Annotated[int, Field(gt=0, le=MAX_HEADS)]


def check_state(shape: StateShape) -> None:
    if fault := shape_fault(shape):
        raise unsupported(fault)


def add_ssm_settings(writer: GGUFWriter, shape: StateShape) -> None:
    writer.add_ssm_conv_kernel(shape.conv_width)
    writer.add_ssm_state_size(shape.key_size)
    writer.add_ssm_group_count(shape.key_heads)
    writer.add_ssm_time_step_rank(shape.heads)
    writer.add_ssm_inner_size(shape.heads * shape.value_size)


def runs_at(starts: Iterable[int], size: int) -> list[range]:
    return [range(start, start + size) for start in starts]


def gather_rows(mapping: WeightMapper, name: str, source: StoredTensor, runs: Sequence[range]) -> None:
    """Adds a matrix that is some runs of the rows of `source`, in the order given."""
    mapping.add(_gathered(name, (sum(map(len, runs)), source.shape[1]), source, runs, unchanged, None))


def keep_float(
    mapping: WeightMapper,
    name: str,
    shape: tuple[int, ...],
    source: StoredTensor,
    runs: Sequence[range] = (),
    change: Transform = unchanged,
) -> None:
    """Adds a small tensor that is never quantised, from all of `source` or from some runs of its rows."""
    runs = runs or [range(source.shape[0])]
    mapping.add(_gathered(name, shape, source, runs, change, GGMLQuantizationType.F32))


def decay_rates(logarithms: Floats) -> Floats:
    """Turns a checkpoint's `A_log` into a GGUF's `ssm_a`."""
    with np.errstate(over="ignore"):  # An infinity is refused when the tensor is written.
        return -np.exp(logarithms)


def _gathered(
    name: str,
    shape: tuple[int, ...],
    source: StoredTensor,
    runs: Sequence[range],
    change: Transform,
    kind: GGMLQuantizationType | None,
) -> Weight:
    def slices() -> Iterator[Floats]:
        return (change(source.read(run.start, run.stop)) for run in runs)

    return Weight(
        name, shape, slices, source.name, source.size * math.prod(shape) // math.prod(source.shape), kind
    )
