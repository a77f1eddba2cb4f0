"""Chooses the sampler for a backend."""

from typing import Any

from layerline_shard.backends.interface import Backend
from layerline_shard.sampling.host_sampler import HostSampler
from layerline_shard.sampling.sampler import Sampler


def create_sampler(backend: Backend[Any], vocabulary: int, non_finite_error: str) -> Sampler:
    """Returns a sampler with empty slots. It fails a sequence with that error if a logit is not finite."""
    return HostSampler(vocabulary, non_finite_error)
