"""The ops that turn logits into tokens, as launches of Triton kernels."""

from collections.abc import Callable, Sequence

import torch

from layerline_shard.backends.cuda import sampling
from layerline_shard.backends.cuda.launcher import Launcher
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.interface import (
    Rows,
    SampleRequest,
)


class TritonSamplingOps:
    """The part of `TritonBackend` that samples."""

    device: torch.device
    launch: Launcher

    def sample(self, logits: Rows, draws: Sequence[SampleRequest]) -> Callable[[int], int]:
        rows = torch.as_tensor(logits, device=self.device)
        tokens: list[int] = to_host(sampling.draw(self.launch, rows, draws)).tolist() if draws else []
        return tokens.__getitem__

    def _prepare_sampling(self) -> None:
        sampling.compile_sampling(self.launch)
