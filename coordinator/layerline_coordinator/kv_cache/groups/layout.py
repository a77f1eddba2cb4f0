"""Says which cache groups a model's layers are in."""

from dataclasses import dataclass

from layerline.models.cache_spec import CacheGroup
from layerline.models.profile import ModelProfile, PartProfile


@dataclass(frozen=True)
class CacheLayout:
    """Holds what the scheduler knows of a model's caches. By default, every layer has full attention."""

    window: int = 0  # It is the widest sliding window, in tokens.
    groups: tuple[CacheGroup | None, ...] = ()  # A layer that owns no cache has None.

    @classmethod
    def of(cls, profile: ModelProfile) -> "CacheLayout":
        return cls(profile.window, tuple(map(_group_of, profile.layers)))

    @property
    def recurrent(self) -> bool:
        return CacheGroup.STATE in self.groups


def _group_of(layer: PartProfile) -> CacheGroup | None:
    if layer.state_bytes:
        return CacheGroup.STATE
    if not layer.kv_bytes_per_token:
        return None
    return CacheGroup.WINDOW if layer.windowed else CacheGroup.FULL
