"""Samples a step's tokens on the GPU, so that only their ids are copied to the host."""

import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline_shard.backends.cuda.kernels import sampling as kernels
from layerline_shard.backends.cuda.launcher import Launcher
from layerline_shard.backends.device_copies import to_device
from layerline_shard.backends.interface import SampleRequest

_WORD = (1 << 64) - 1


def draw(launch: Launcher, logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    """Returns a token for each row, or -1 for a row that has a logit that is not finite."""
    settings = to_device(np.frombuffer(bytearray().join(map(_settings, draws)), np.int64), launch.device)
    tokens = launch.empty(len(draws), dtype=torch.int32)
    arguments = logits, logits.stride(0), logits.shape[1], settings, tokens
    launch(kernels.draw, (len(draws),), *arguments, TOKENS=4096, num_warps=16)
    return tokens


def compile_sampling(launch: Launcher) -> None:
    draw(launch.compiling(), launch.empty(1, 1), [SampleRequest(Sampling(), 0)])


def _settings(draw: SampleRequest) -> bytes:
    """Packs one row's settings as the five 64-bit words that the kernel reads."""
    sampling = draw.sampling
    scale = min(max(math.log2(math.e) / sampling.temperature, 1e-30), 1e30) if sampling.temperature > 0 else 0
    least_chance = max(1, int(_clamp_probability(sampling.min_p) * 2**kernels.CHANCE_BITS.value))
    key = _random_bits(_random_bits(sampling.seed, 0), draw.position)
    return struct.pack("<3Q2d", key, sampling.top_k, least_chance, scale, _clamp_probability(sampling.top_p))


def _clamp_probability(value: float) -> float:
    """Clamps `value` to [0, 1]. NaN counts as 0."""
    return min(value, 1.0) if value > 0 else 0.0


def _random_bits(key: int, index: int) -> int:
    """Returns SplitMix64's output number `index`."""
    bits = key + (index + 1) * 0x9E3779B97F4A7C15 & _WORD
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _WORD
    return bits ^ bits >> 31
