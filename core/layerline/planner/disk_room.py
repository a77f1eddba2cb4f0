"""Judges whether shards' disks hold the n-gram tables of their layers."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from layerline.errors import LayerlineError
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate
from layerline.quantity import format_bytes

_NAMED_SHARDS = 4


def disk_of(shard: Candidate) -> Hashable:
    return shard.disk_pool or shard.names


def rooms_for_tables(profile: ModelProfile, shards: Sequence[Candidate]) -> list[int]:
    """Returns how many bytes of tables each shard may be given, whatever the others are.

    Of shards that share a disk which cannot hold every table, only one may have more than it has now: the
    one that has most, or else the first with the most room. The others keep theirs, because each one's room
    shrinks by the tables in its neighbours' caches.
    """
    if not (total := _total(profile)):
        return [UNKNOWN_CAPACITY] * len(shards)
    held = bytes_on_each_disk(profile, shards, (shard.holds for shard in shards))
    takers: dict[Hashable, Candidate] = {}
    for shard in sorted(shards, key=lambda shard: (-profile.disk_bytes(shard.holds), -shard.disk)):
        takers.setdefault(disk_of(shard), shard)

    def room_of(shard: Candidate) -> int:
        if shard.disk >= total:
            return shard.disk
        own, disk = profile.disk_bytes(shard.holds), disk_of(shard)
        spare = max(0, shard.disk - held[disk]) if takers[disk] is shard else 0
        return min(shard.disk, own + spare)

    return list(map(room_of, shards))


def lack_room_for_tables(profile: ModelProfile, shards: Sequence[Candidate]) -> bool:
    """Whether any shard's disk restricts the layers that it may be given."""
    total = _total(profile)
    return any(shard.disk < min(total, UNKNOWN_CAPACITY) for shard in shards)


def bytes_on_each_disk(
    profile: ModelProfile, shards: Sequence[Candidate], layers: Iterable[Iterable[int]]
) -> Counter[Hashable]:
    used = Counter[Hashable]()
    for shard, own in zip(shards, layers, strict=True):
        used[disk_of(shard)] += profile.disk_bytes(own)
    return used


def has_disk_for_move(
    profile: ModelProfile, shards: Sequence[Candidate], old: Sequence[range], new: Sequence[range]
) -> bool:
    """Whether each shard that gains a table can keep it beside those that its disk has until the switch."""
    used = bytes_on_each_disk(
        profile, shards, ({*before, *after} for before, after in zip(old, new, strict=True))
    )
    return all(
        used[disk_of(shard)] <= shard.disk
        for shard, before, after in zip(shards, old, new, strict=True)
        if profile.disk_bytes(set(after).difference(before))
    )


def no_disk_error(
    profile: ModelProfile, shards: Sequence[Candidate], stages: Mapping[str, range]
) -> LayerlineError:
    """Returns the refusal for want of disk. `stages` is a split that the shards' memory holds, by name."""
    tables = " and ".join(
        f"{format_bytes(layer.disk_bytes)} for layer {index}"
        for index, layer in enumerate(profile.layers)
        if layer.disk_bytes
    )
    needs = []
    for shard, room in zip(shards, rooms_for_tables(profile, shards), strict=True):
        if (needed := profile.disk_bytes(stages.get(shard.name, ()))) > room:
            needed = needed if room == shard.disk else _total(profile)
            needs.append(
                f"{format_bytes(needed)} on {shard.display_name}, which has {format_bytes(shard.disk)}"
            )
    return LayerlineError(
        "ModelDoesNotFit",
        f"the model does not fit for want of disk: its n-gram tables stay on the disks of the shards with "
        f"their layers, and take {tables}{' on each rank' * (profile.ranks > 1)}. It would fit with room for "
        f"{', and '.join(needs[:_NAMED_SHARDS])}. Free space, or raise cache.storage.size (--cache-size)",
    )


def _total(profile: ModelProfile) -> int:
    return profile.disk_bytes(range(len(profile.layers)))
