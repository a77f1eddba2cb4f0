"""Samples a token on the CPU. The token depends only on the logits, the settings and the position."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline_shard.backends import _native
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.interface import Rows, SampleRequest


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    """Samples a token as native/cpu/scalar/sampler.h describes.

    Raises FloatingPointError if a logit is not finite.
    """
    if (token := sample_token(logits, sampling, position)) < 0:
        raise FloatingPointError("a logit is not finite")
    return token


def sample_on_host(logits: Rows, draws: Sequence[SampleRequest]) -> Callable[[int], int]:
    """Implements `Backend.sample` lazily, so that the rows after a rejected draft token cost nothing."""
    rows = to_host(logits)
    return lambda index: sample_token(rows[index], *draws[index])


def sample_token(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    """Returns what `sample` does, or -1 where that raises."""
    return _native.sample(
        logits, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.seed, position
    )
