"""Declares Triton kernels so that their variants are known before any step, and launches them."""

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from layerline_shard.backends.device_copies import make_current

Kernel = Any
_INTERPRETER = threading.Lock()  # Triton's interpreter keeps its state in module globals
COUNTERS = 1 << 16

# Otherwise a pointer into 2 GiB or more would compile another variant on AMD, as when the KV pool grows.
triton.knobs.amd.use_buffer_ops = False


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


class Architecture(NamedTuple):
    """A kind of card, which is all that a tile's shape may depend on besides the model."""

    name: str  # such as sm_90 or gfx942
    shared_bytes: int  # the most shared memory that one program may have
    warp_size: int

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def has_tensor_cores(self) -> bool:
        """Whether `tl.dot` uses them, which it does not before Ampere."""
        return self.is_amd or int(self.name.removeprefix("sm_")) >= 80

    @property
    def is_rdna(self) -> bool:
        """RDNA holds a dot's operands in both halves of a warp, which leaves few registers."""
        return self.is_amd and self.warp_size == 32

    def register_limit(self, registers: int = 255) -> dict[str, int]:
        """Returns the compiler's option for it. Left to choose, ptxas may spill a few to fit more warps."""
        return {} if self.is_amd else {"maxnreg": registers}


HOPPER = Architecture("sm_90", 227 << 10, 32)


@dataclass(frozen=True)
class Launcher:
    """Launches kernels on one device through `start`, which may run, interpret or record them."""

    device: torch.device
    processors: int  # streaming multiprocessors, which a grid should keep busy
    start: Callable[[KernelLaunch], None]
    architecture: Architecture = HOPPER
    _kept: dict[str, Tensor] = field(default_factory=dict)  # Copies of this launcher share these.

    def __call__(self, kernel: Kernel, grid: tuple[int, ...], /, *arguments: Any, **constants: Any) -> None:
        # The compiler could fuse a * b + c for one row of a tile and not for another. Kernels use `tl.fma`.
        constants["enable_fp_fusion"] = False
        make_current(self.device)
        self.start(KernelLaunch(kernel, grid, arguments, constants))

    def compiling(self) -> "Launcher":
        """Returns a launcher that only compiles and loads kernels, by launching them on an empty grid."""
        return replace(self, start=lambda launch: self.start(launch._replace(grid=(0,))))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    @property
    def counters(self) -> Tensor:
        """COUNTERS integers, with which programs find the last of them to arrive.

        They are zero between launches, so a kernel resets those that it uses.
        """
        if "counters" not in self._kept:
            self._kept["counters"] = torch.zeros(COUNTERS, dtype=torch.int32, device=self.device)
        return self._kept["counters"]

    @property
    def tickets(self) -> Tensor:
        """The three integers with which a product's programs share out the quantisation of its input."""
        if "tickets" not in self._kept:
            self._kept["tickets"] = torch.zeros(3, dtype=torch.int32, device=self.device)
        return self._kept["tickets"]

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


def launcher_for(device: torch.device) -> Launcher:
    """Returns a card's launcher, or for the CPU one that interprets the kernels with Hopper's tiles."""
    if device.type != "cuda":
        return Launcher(device, 2, interpret)
    make_current(device)
    driver = triton.runtime.driver.active
    target, card = (
        driver.get_current_target(),
        driver.utils.get_device_properties(driver.get_current_device()),
    )
    name = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    architecture = Architecture(name, card["max_shared_mem"], target.warp_size)
    return Launcher(device, torch.cuda.get_device_properties(device).multi_processor_count, run, architecture)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
