"""What a layer remembers of earlier tokens, and the cache group that holds it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from layerline.models.features import KvShape, StateShape


class CacheGroup(IntEnum):
    """Caches that share one numbering, so that a number means the same in each of them."""

    FULL = 0  # pages of KV for every position
    WINDOW = 1  # pages of KV for the positions that a sliding window still sees
    STATE = 2  # slots of recurrent state, each of which sums up a whole prefix


class CacheId(NamedTuple):
    """Names one cache of a model, by the layer that owns it and its place among that layer's."""

    layer: int
    number: int = 0


@dataclass(frozen=True)
class CacheSpec:
    """One of the caches that a layer owns."""

    shape: KvShape | StateShape
    window: int = 0  # the sliding window in tokens, or 0 for the whole context

    @property
    def group(self) -> CacheGroup:
        if isinstance(self.shape, StateShape):
            return CacheGroup.STATE
        return CacheGroup.WINDOW if self.window else CacheGroup.FULL
