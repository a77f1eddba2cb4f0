"""The ops that turn logits into tokens, as launches of Triton kernels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from layerline_shard.backends.cuda import sampling
from layerline_shard.backends.cuda.kernels import sample_table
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
        if not draws:
            return int
        table = np.stack([sampling.settings_row(draw.sampling) for draw in draws])
        table[:, sample_table.POSITION.value] = [draw.position for draw in draws]
        kernels = sampling.SamplingKernels(self.launch, rows.shape[1], len(draws))
        results = kernels.run(
            sampling.SampleBatch(table.reshape(-1), len(draws)), rows, self.launch.no_integers
        )
        tokens: list[int] = to_host(results)[:, 0].tolist()
        return tokens.__getitem__

    def _prepare_sampling(self) -> None:
        sampling.compile_sampling(self.launch)
