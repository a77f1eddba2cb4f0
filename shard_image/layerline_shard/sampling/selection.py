"""Chooses how a backend samples. The device's modules are imported late, as only they need Triton."""

from functools import partial
from typing import Any

from layerline_shard.backends.interface import Backend
from layerline_shard.sampling.host_sampler import HostSampler, draw_drafts
from layerline_shard.sampling.sampler import DrawDrafts, Sampler


def create_sampler(backend: Backend[Any], vocabulary: int, non_finite_error: str) -> Sampler:
    """Returns a sampler with empty slots. It fails a sequence with that error if a logit is not finite."""
    if backend.name != "triton":
        return HostSampler(vocabulary, non_finite_error)
    from layerline_shard.sampling import device_sampler

    return device_sampler.DeviceSampler(device_sampler.launcher_of(backend), vocabulary, non_finite_error)


def draft_drawing_for(backend: Backend[Any]) -> DrawDrafts:
    if backend.name != "triton":
        return draw_drafts
    from layerline_shard.sampling import device_sampler

    return partial(device_sampler.draw_drafts, device_sampler.launcher_of(backend))
