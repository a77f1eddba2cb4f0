"""Groups the tokens' choices by expert, on the host, which must know them anyway to pick what to upload."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline_shard.backends.device_copies import to_device

TILE_PLACES = 64


class Places(NamedTuple):
    """A place is one token's use of one expert. An expert's places are neighbours, cut into tiles."""

    experts: NDArray[np.int64]  # those that some token chose, in order; an expert's slot is its index here
    first_tiles: list[int]  # for each slot, and then the number of tiles
    tiles: Tensor  # each has its expert, its slot, its first place and the expert's last place
    tokens: Tensor  # for each place
    of_choices: Tensor  # each choice's place


def places_for(chosen: NDArray[np.int32], count: int, device: torch.device) -> Places:
    """`chosen` has a row for each token, of experts below `count`."""
    if chosen.min() < 0 or chosen.max() >= count:
        raise ValueError("there is no such expert")
    # NumPy sorts short integers in linear time.
    choices = np.argsort(chosen.astype(np.min_scalar_type(count)), axis=None, kind="stable")
    of_choices = np.empty_like(choices)
    of_choices[choices] = np.arange(len(choices))
    experts = np.flatnonzero(sizes := np.bincount(chosen.ravel()))
    sizes = sizes[experts]
    ends, tile_counts = np.cumsum(sizes), -(-sizes // TILE_PLACES)
    first_tiles = np.concatenate([[0], np.cumsum(tile_counts)])
    slots = np.repeat(np.arange(len(experts)), tile_counts)
    firsts = (ends - sizes)[slots] + (np.arange(len(slots)) - first_tiles[slots]) * TILE_PLACES
    tiles = np.stack([experts[slots], slots, firsts, ends[slots] - 1], 1)
    tables = [
        to_device(one.astype(np.int32), device) for one in (tiles, choices // chosen.shape[1], of_choices)
    ]
    return Places(experts, first_tiles.tolist(), *tables)
