"""Collects a GGUF's weights from a checkpoint's tensors. A tensor that nothing takes is refused."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from layerline.convert.json_files import invalid, unsupported
from layerline.convert.quantization import Weight
from layerline.convert.safetensors_reader import FP8_BLOCK, Floats, StoredTensor

Transform = Callable[[Floats], Floats]
_FLOAT_TYPES = ("F32", "F16", "BF16")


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

    def enter(self, layer: int | None) -> None:
        """Makes the names that follow relative to `layer`, or absolute if that is None."""
        self._source, self._target = (
            ("", "") if layer is None else (f"model.layers.{layer}.", f"blk.{layer}.")
        )

    def holds(self, name: str) -> bool:
        return self._source + name in self.unused

    def take(self, name: str, *shape: int, types: tuple[str, ...] = _FLOAT_TYPES) -> StoredTensor:
        """Removes a tensor from `unused` and returns it. It must have this shape and one of `types`."""
        tensor = self.unused.pop(self._source + name, None)
        if tensor is None:
            raise invalid(f"tensor {self._source}{name} is in none of its safetensors files")
        if tensor.shape != shape:
            raise invalid(f"tensor {tensor.name} has shape {tensor.shape}, and config.json implies {shape}")
        if tensor.dtype == "F8_E4M3" and len(shape) == 2 and self.holds(f"{name}_scale_inv"):
            blocks = (-(-size // FP8_BLOCK) for size in shape)
            return replace(tensor, scales=self.take(f"{name}_scale_inv", *blocks))
        if tensor.dtype not in types:
            raise unsupported(f"tensor {tensor.name} is {tensor.dtype}, not {' or '.join(types)}")
        return tensor

    def add(self, weight: Weight) -> None:
        self.weights.append(replace(weight, name=self._target + weight.name))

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

    def mlp(self, module: str, hidden: int, width: int, *, bias: bool = False, suffix: str = "") -> None:
        self.linear(f"ffn_gate{suffix}", f"{module}.gate_proj", width, hidden, bias=bias)
        self.linear(f"ffn_up{suffix}", f"{module}.up_proj", width, hidden, bias=bias)
        self.linear(f"ffn_down{suffix}", f"{module}.down_proj", hidden, width, bias=bias)

    def experts(
        self,
        module: str,
        count: int,
        hidden: int,
        width: int,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        """Adds the router, and stacks the experts' gate, up and down projections."""
        self.linear("ffn_gate_inp", f"{module}.gate", count, hidden)
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        for (role, shape), name in zip(shapes.items(), names, strict=True):
            parts = [self.take(f"{module}.experts.{i}.{name}.weight", *shape) for i in range(count)]
            source, size = f"{self._source}{module}.experts.*.{name}.weight", sum(part.size for part in parts)
            self.add(
                Weight(f"ffn_{role}_exps.weight", (count, *shape), partial(_chained, parts), source, size)
            )


def _chained(parts: Iterable[StoredTensor]) -> Iterator[Floats]:
    for part in parts:
        yield from part.slices()
