"""The Triton back end with an H100's choices of tiles, which notes each launch and runs nothing."""

import weakref

import torch

from layerline_shard.backends.cuda.backend import TritonBackend
from layerline_shard.backends.cuda.launcher import HOPPER, Launcher


class DryGpu(TritonBackend):
    def __init__(self, architecture=HOPPER):
        super().__init__(torch.device("meta"))
        self.variants = {}  # a launch of each kernel that Triton would compile
        self.launches = []  # the name of each launch's kernel
        self.scratch = self.peak_scratch = 0
        gpu = self

        class Counting(Launcher):
            def empty(self, *shape, dtype=torch.float32):
                tensor = super().empty(*shape, dtype=dtype)
                gpu._count(tensor.nbytes)
                weakref.finalize(tensor.untyped_storage(), gpu._count, -tensor.nbytes)
                return tensor

        self.launch = Counting(self.device, 132, self._note, architecture)

    def _count(self, size):
        self.scratch += size
        self.peak_scratch = max(self.peak_scratch, self.scratch)

    def _note(self, launch):
        self.launches.append(launch.kernel.fn.__name__)
        types = tuple(getattr(argument, "dtype", type(argument)) for argument in launch.arguments)
        hollow = [
            torch.empty(0, dtype=argument.dtype) if isinstance(argument, torch.Tensor) else argument
            for argument in launch.arguments
        ]
        key = launch.kernel.fn.__name__, types, tuple(launch.constants.items())
        self.variants.setdefault(key, launch._replace(arguments=tuple(hollow)))
