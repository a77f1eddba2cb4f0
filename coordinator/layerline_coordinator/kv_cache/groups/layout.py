"""Says which cache groups a model's layers are in."""

from dataclasses import dataclass
from functools import cached_property

from layerline.models.cache_spec import CacheGroup
from layerline.models.profile import ModelProfile


@dataclass(frozen=True)
class CacheLayout:
    """Holds what the scheduler knows of a model's caches. By default, every layer has full attention."""

    window: int = 0  # It is the widest sliding window, in tokens.
    groups: tuple[tuple[CacheGroup, ...], ...] = ()  # Each layer has those in which it owns a cache.
    history: int = 0  # Each chunk brings so many of the token ids before it, which no shard keeps.

    @classmethod
    def of(cls, profile: ModelProfile) -> "CacheLayout":
        return cls(profile.window, tuple(layer.cache_groups for layer in profile.layers), profile.history)

    @cached_property
    def recurrent(self) -> bool:
        return any(CacheGroup.STATE in own for own in self.groups)

    def groups_of(self, layer: int) -> tuple[CacheGroup, ...]:
        return self.groups[layer] if self.groups else (CacheGroup.FULL,)
