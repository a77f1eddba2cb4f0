"""Samples a token on the CPU. The token depends only on the logits, the settings and the position."""

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline_shard.backends import _native


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    """Samples a token as native/cpu/scalar/sampler.h describes. Returns -1 if a logit is not finite."""
    return _native.sample(
        logits, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.seed, position
    )
