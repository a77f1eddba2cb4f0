"""Picks a token from one row of logits. The choice depends only on the row, the seed and the position."""

import numpy as np
from numpy.typing import NDArray

from layerline.proto.layerline_pb2 import Sampling


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    """Temperature, then top_k, top_p and min_p, as transformers orders them. Ties at a cut are all kept."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / np.float32(max(sampling.temperature, 1e-30)))
    floor = np.float32(0)
    if 0 < sampling.top_k < len(weights):
        floor = np.partition(weights, -sampling.top_k)[-sampling.top_k]
    if sampling.top_p < 1:
        descending = np.sort(weights[weights >= floor])[::-1]
        mass = descending.cumsum(dtype=np.float64)
        floor = descending[mass.searchsorted(sampling.top_p * mass[-1])]
    kept = np.flatnonzero(weights >= max(floor, np.float32(sampling.min_p)))
    mass = weights[kept].cumsum(dtype=np.float64)
    return int(kept[mass.searchsorted(_uniform(sampling.seed, position) * mass[-1], side="right")])


def _uniform(seed: int, position: int) -> float:
    """From the raw bits, which numpy promises never to change."""
    return (int(np.random.Philox(key=seed, counter=position).random_raw()) >> 11) / (1 << 53)
