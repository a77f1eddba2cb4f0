"""Declares kernels so that their variants are known before a step, and starts them."""

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from layerline_shard.backends.device_copies import make_current

Kernel = Any
_INTERPRETER = threading.Lock()  # it keeps its state in modules


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """Only the pointers that are named may be taken as aligned.

    Left alone, Triton compiles anew whenever an integer is first 1 or a multiple of 16, in mid-service.
    """

    def declare(function: Callable[..., None]) -> Kernel:
        names = inspect.signature(function).parameters
        return triton.jit(function, do_not_specialize=[n for n in names if n.islower() and n not in aligned])

    return declare


class KernelLaunch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]  # the parameters in capitals, and the compiler's options


def run(launch: KernelLaunch) -> None:
    launch.kernel[launch.grid](*launch.arguments, **launch.constants)


def interpret(launch: KernelLaunch) -> None:
    with _INTERPRETER, np.errstate(all="ignore"):  # a GPU does not mind what masked lanes compute
        run(launch)


@dataclass(frozen=True)
class Launcher:
    device: torch.device
    processors: int  # streaming multiprocessors, which a grid should keep busy
    start: Callable[[KernelLaunch], None]

    def __call__(self, kernel: Kernel, grid: tuple[int, ...], /, *arguments: Any, **constants: Any) -> None:
        make_current(self.device)
        self.start(KernelLaunch(kernel, grid, arguments, constants))

    def compiling(self) -> "Launcher":
        """Over an empty grid, a kernel is compiled and loaded onto the device, and does nothing."""
        return replace(self, start=lambda launch: self.start(launch._replace(grid=(0,))))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def optional(self, vector: Tensor | None) -> tuple[Tensor, int]:
        """Floats, and whether they are there. None in their place would make a variant."""
        return (self._no_floats, 0) if vector is None else (vector, 1)

    @cached_property
    def _no_floats(self) -> Tensor:
        return self.empty(0)

    @cached_property
    def no_integers(self) -> Tensor:
        return self.empty(0, dtype=torch.int32)


def ceil_div(count: int, size: int) -> int:
    """How many of `size` cover `count`."""
    return -(-count // size)


def next_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
