"""Declares Triton kernels so that their variants are known before any step, and launches them."""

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
_INTERPRETER = threading.Lock()  # Triton's interpreter keeps its state in module globals


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declares a kernel that is specialised only on its constants and on the `aligned` pointers.

    By default Triton compiles a new variant whenever an integer is first 1 or a multiple of 16, which would
    stall a step while the shard serves.
    """

    def declare(function: Callable[..., None]) -> Kernel:
        names = inspect.signature(function).parameters
        return triton.jit(function, do_not_specialize=[n for n in names if n.islower() and n not in aligned])

    return declare


class KernelLaunch(NamedTuple):
    """One launch of a kernel, with all its arguments."""

    kernel: Kernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]  # the parameters in capitals, and the compiler's options


def run(launch: KernelLaunch) -> None:
    launch.kernel[launch.grid](*launch.arguments, **launch.constants)


def interpret(launch: KernelLaunch) -> None:
    """Runs a launch under Triton's interpreter."""
    with _INTERPRETER, np.errstate(all="ignore"):  # masked lanes may overflow, which a GPU ignores
        run(launch)


@dataclass(frozen=True)
class Launcher:
    """Launches kernels on one device through `start`, which may run, interpret or record them."""

    device: torch.device
    processors: int  # streaming multiprocessors, which a grid should keep busy
    start: Callable[[KernelLaunch], None]

    def __call__(self, kernel: Kernel, grid: tuple[int, ...], /, *arguments: Any, **constants: Any) -> None:
        make_current(self.device)
        self.start(KernelLaunch(kernel, grid, arguments, constants))

    def compiling(self) -> "Launcher":
        """Returns a launcher that only compiles and loads kernels, by launching them on an empty grid."""
        return replace(self, start=lambda launch: self.start(launch._replace(grid=(0,))))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def optional(self, vector: Tensor | None) -> tuple[Tensor, int]:
        """Returns a kernel's arguments for an optional vector: a pointer, and 1 if it is present.

        Passing None in place of the pointer would compile another variant.
        """
        return (self._no_floats, 0) if vector is None else (vector, 1)

    @cached_property
    def _no_floats(self) -> Tensor:
        return self.empty(0)

    @cached_property
    def no_integers(self) -> Tensor:
        return self.empty(0, dtype=torch.int32)

    @cached_property
    def no_bytes(self) -> Tensor:
        return self.empty(0, dtype=torch.uint8)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
