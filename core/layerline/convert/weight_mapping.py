"""Collects a GGUF's weights from a checkpoint's tensors. A tensor that nothing takes is refused."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from layerline.convert.json_files import invalid, unsupported
from layerline.convert.packed_weights import (
    FP8_BLOCKS,
    FP8_TABLE_BLOCK,
    INT4_GROUP,
    INT4_PER_WORD,
    MXFP4_BLOCK,
    Fp8Tensor,
    Int4Tensor,
    mxfp4_blocks,
)
from layerline.convert.quantization import Weight
from layerline.convert.safetensors_reader import Floats, StoredTensor

Transform = Callable[[Floats], Floats]
# What a checkpoint calls an expert's gate, up and down projections. An expert may have no gate.
ExpertNames = tuple[str | None, str, str]
_USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")
_FLOAT_TYPES = ("F32", "F16", "BF16")
_BYTE_TYPES = ("U8", "I8", "F8_E8M0")


def unchanged(values: Floats) -> Floats:
    return values


class WeightMapper:
    """Builds the GGUF's `weights` from a checkpoint, and keeps the tensors not yet taken in `unused`.

    Names are relative to the layer that was last entered.
    """

    def __init__(self, checkpoint: dict[str, StoredTensor]) -> None:
        self.weights: list[Weight] = []
        self.unused = dict(checkpoint)
        self._source = self._target = ""

    def enter(self, layer: int | None, source: str | None = None) -> None:
        """Makes the names that follow relative to `layer`, or absolute if that is None.

        `source` is the start of the checkpoint's names, if it is not the usual one.
        """
        self._source, self._target = (
            ("", "") if layer is None else (f"model.layers.{layer}.", f"blk.{layer}.")
        )
        self._source = self._source if source is None else source

    def holds(self, name: str) -> bool:
        return self._source + name in self.unused

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Returns the shape of a tensor that has not been taken, or no axes if there is none."""
        return self.unused[self._source + name].shape if self.holds(name) else ()

    def skip(self, *prefixes: str) -> None:
        """Leaves out the unused tensors whose names start so, which must have no part in the logits."""
        whole = tuple(self._source + prefix for prefix in prefixes)
        self.unused = {name: tensor for name, tensor in self.unused.items() if not name.startswith(whole)}

    def take(self, name: str, *shape: int, types: tuple[str, ...] = _FLOAT_TYPES) -> StoredTensor:
        """Removes a tensor from `unused` and returns it. It must have this shape and one of `types`."""
        if len(shape) == 2 and shape[1] % INT4_GROUP == 0 and self.holds(f"{name}_packed"):
            return self._take_int4(name, *shape)
        tensor = self.unused.pop(self._source + name, None)
        if tensor is None:
            raise invalid(f"tensor {self._source}{name} is in none of its safetensors files")
        if tensor.shape != shape:
            raise invalid(f"tensor {tensor.name} has shape {tensor.shape}, and config.json implies {shape}")
        if tensor.dtype == "F8_E4M3" and len(shape) == 2 and self.holds(f"{name}_scale_inv"):
            return self._with_fp8_scales(name, tensor)
        if tensor.dtype not in types:
            raise unsupported(f"tensor {tensor.name} is {tensor.dtype}, not {' or '.join(types)}")
        return tensor

    def add(self, weight: Weight) -> None:
        self.weights.append(replace(weight, name=self._target + weight.name))

    def drop_last_if_copy_of(self, name: str) -> bool:
        """Removes the last weight if the earlier one called `name` has its values, and says if it did."""
        last = self.weights[-1]
        for weight in self.weights:
            if weight.name == name and all(map(np.array_equal, weight.slices(), last.slices())):
                self.weights.pop()
                return True
        return False

    def derive(
        self, name: str, shape: tuple[int, ...], source: StoredTensor, change: Transform, multiple: int = 1
    ) -> None:
        """Adds a weight that `change` computes from `source`, given a whole `multiple` of rows at a time."""
        share = source.size * math.prod(shape) // math.prod(source.shape)
        self.add(Weight(name, shape, lambda: map(change, source.slices(multiple)), source.name, share))

    def copy(
        self, name: str, source: str, *shape: int, change: Transform = unchanged, multiple: int = 1
    ) -> None:
        """Takes the tensor `source`, and adds it as the weight `name` of the same shape."""
        self.derive(name, shape, self.take(source, *shape), change, multiple)

    def linear(
        self,
        role: str,
        module: str,
        rows: int,
        columns: int,
        *,
        bias: bool = False,
        change: Transform = unchanged,
        multiple: int = 1,
    ) -> None:
        """Copies a linear module's matrix, and its bias if `bias` is set."""
        self.copy(f"{role}.weight", f"{module}.weight", rows, columns, change=change, multiple=multiple)
        if bias:
            self.copy(f"{role}.bias", f"{module}.bias", rows, change=change, multiple=multiple)

    def side_by_side(self, role: str, modules: Iterable[str], rows: int, columns: int) -> None:
        """Adds one matrix that has the columns of several linear modules of this shape."""
        parts = [self.take(f"{module}.weight", rows, columns) for module in modules]

        def slices() -> Iterator[Floats]:
            return map(np.hstack, zip(*(part.slices() for part in parts), strict=True))

        shape, size = (rows, len(parts) * columns), sum(part.size for part in parts)
        self.add(Weight(f"{role}.weight", shape, slices, parts[0].name, size))

    def mlp(self, module: str, hidden: int, width: int, *, bias: bool = False, suffix: str = "") -> None:
        self.linear(f"ffn_gate{suffix}", f"{module}.gate_proj", width, hidden, bias=bias)
        self.linear(f"ffn_up{suffix}", f"{module}.up_proj", width, hidden, bias=bias)
        self.linear(f"ffn_down{suffix}", f"{module}.down_proj", hidden, width, bias=bias)

    def experts(
        self, module: str, count: int, hidden: int, width: int, names: ExpertNames = _USUAL_NAMES
    ) -> None:
        """Adds the router, and stacks the experts' gate, up and down projections."""
        self.linear("ffn_gate_inp", f"{module}.gate", count, hidden)
        self.expert_stacks(f"{module}.experts", count, hidden, width, names)

    def expert_stacks(
        self, module: str, count: int, hidden: int, width: int, names: ExpertNames = _USUAL_NAMES
    ) -> None:
        """Adds the experts' projections, from a tensor for each expert or from ones that hold them all."""
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        both = None
        if names[0] and self.holds(f"{module}.gate_up_proj"):
            both = self.take(f"{module}.gate_up_proj", count, 2 * width, hidden)
        for half, ((role, shape), name) in enumerate(zip(shapes.items(), names, strict=True)):
            stack = f"ffn_{role}_exps.weight"
            if both and role != "down":
                self.derive(stack, (count, *shape), both, partial(_half, half))
            elif self.holds(f"{module}.{role}_proj"):
                self.copy(stack, f"{module}.{role}_proj", count, *shape)
            elif self.shape_of(f"{module}.0.{name}.weight_packed") == (shape[0], shape[1] // 2):
                self._mxfp4_stack(stack, [f"{module}.{i}.{name}.weight" for i in range(count)], *shape)
            elif name:
                parts = [self.take(f"{module}.{i}.{name}.weight", *shape) for i in range(count)]
                source, size = f"{self._source}{module}.*.{name}.weight", sum(part.size for part in parts)
                self.add(Weight(stack, (count, *shape), partial(_chained, parts), source, size))

    def _mxfp4_stack(self, name: str, matrices: list[str], rows: int, columns: int) -> None:
        """Adds matrices that compressed-tensors has packed as MXFP4, which they stay."""
        if columns % MXFP4_BLOCK:
            raise unsupported(f"tensor {self._source}{matrices[0]}_packed is not in whole MXFP4 blocks")
        widths = {"packed": columns // 2, "scale": columns // MXFP4_BLOCK}
        parts = [
            [self.take(f"{matrix}_{part}", rows, width, types=_BYTE_TYPES) for part, width in widths.items()]
            for matrix in matrices
        ]

        def blocks() -> Iterator[NDArray[np.uint8]]:
            return (mxfp4_blocks(*(tensor.read_stored(0, rows) for tensor in pair)) for pair in parts)

        shape, size = (len(parts), rows, columns), sum(codes.size + scales.size for codes, scales in parts)
        self.add(Weight(name, shape, blocks, self._source + matrices[0], size, GGMLQuantizationType.MXFP4))

    def _with_fp8_scales(self, name: str, tensor: StoredTensor) -> StoredTensor:
        # The activations are not rounded to FP8 here, so their scale has no use.
        self.unused.pop(f"{self._source}{name.removesuffix('weight')}activation_scale", None)
        stored = self.unused[f"{self._source}{name}_scale_inv"].shape
        (rows, columns), blocks = tensor.shape, [*zip(FP8_BLOCKS, FP8_BLOCKS, strict=True), FP8_TABLE_BLOCK]
        counts = {block: (-(-rows // block[0]), -(-columns // block[1])) for block in blocks}
        block = next((block for block in counts if counts[block] == stored), blocks[0])
        shape = stored if stored in ((), (1,)) else counts[block]
        scales = self.take(f"{name}_scale_inv", *shape, types=(*_FLOAT_TYPES, "F8_E8M0"))
        return Fp8Tensor(**vars(tensor), scales=scales, block=block)

    def _take_int4(self, name: str, rows: int, columns: int) -> StoredTensor:
        self.unused.pop(f"{self._source}{name}_shape", None)
        words = self.take(f"{name}_packed", rows, columns // INT4_PER_WORD, types=("I32",))
        scales = self.take(f"{name}_scale", rows, columns // INT4_GROUP)
        return Int4Tensor(**vars(replace(words, shape=(rows, columns))), words=words, scales=scales)


def _half(index: int, experts: Floats) -> Floats:
    """Returns the first or the second half of each expert's rows."""
    return np.split(experts, 2, axis=1)[index]


def _chained(parts: Iterable[StoredTensor]) -> Iterator[Floats]:
    for part in parts:
        yield from part.slices()
