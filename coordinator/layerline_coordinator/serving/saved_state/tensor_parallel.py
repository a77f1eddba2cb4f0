"""Converts between a cache as a file holds it, and the parts that tensor-parallel ranks hold."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from layerline.models.cache_spec import CacheGroup
from layerline.models.features import KvShape, StateShape
from layerline.models.layout import Layer
from layerline.models.rank_share import RankShare
from layerline.models.recurrent import Recurrent


def saved_state_values(shape: StateShape) -> int:
    """Returns how many floats a file keeps of a slot: the state, and the convolution's history."""
    return shape.state_values + (shape.conv_width - 1) * shape.conv_channels


def joined(layer: Layer, number: int, parts: Sequence[bytes], tokens: int) -> bytes:
    """Returns the block that the ranks' `parts` of a cache make up. A block of KV is for so many `tokens`."""
    shape = layer.caches[number].shape
    if len(parts) == 1 or (isinstance(shape, KvShape) and shape.latent):  # Every rank has all of that.
        return parts[0]
    if isinstance(shape, KvShape):
        return np.hstack([np.frombuffer(part, np.uint8).reshape(tokens, -1) for part in parts]).tobytes()
    values = np.frombuffer(b"".join(parts), np.uint32)
    whole = np.empty_like(values)
    whole[_order_by_rank(layer, len(parts))] = values
    return whole.tobytes()


def for_ranks(layer: Layer, group: CacheGroup, block: bytes, ranks: int) -> bytes:
    """Returns a block as `KvRows` carries it, which for recurrent state is one rank's part after another."""
    if ranks == 1 or group is not CacheGroup.STATE:
        return block
    return np.frombuffer(block, np.uint32)[_order_by_rank(layer, ranks)].tobytes()


def _order_by_rank(layer: Layer, ranks: int) -> NDArray[np.int64]:
    """Returns the place in the file's block of each of rank 0's values, then of rank 1's, and so on."""
    block = layer.attention
    assert isinstance(block, Recurrent)
    shape, places = block.shape, []
    rows = shape.state_values + shape.conv_channels * np.arange(shape.conv_width - 1)
    for rank in range(ranks):
        own = block.for_rank(RankShare(rank, ranks))
        places.append(_indices(own.head_runs(shape.key_size * shape.value_size)))
        places.append(np.add.outer(rows, _indices(own.channel_runs())).ravel())
    return np.concatenate(places)


def _indices(runs: Iterable[range]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(run.start, run.stop) for run in runs])
