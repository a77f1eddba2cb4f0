"""Chooses which shards form tensor-parallel groups. The rest of the planner takes a group for one shard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from layerline.errors import LayerlineError
from layerline.planner.candidate import Candidate
from layerline.protocol.links import Link
from layerline.protocol.plan import pod_of

GroupMembers = Sequence[Candidate]  # by rank

# Links that differ by less count as equal, since their order changes from one measurement to the next.
_GRAIN_SECONDS = 0.0005


def can_join(one: Candidate, other: Candidate) -> bool:
    """Whether two shards may be ranks of the same group."""
    return (one.backend, one.device, one.pin) == (other.backend, other.device, other.pin)


def is_unencrypted(group: GroupMembers) -> bool:
    """Whether the group's activations would leave a pod through NCCL, which has no encryption."""
    return group[0].device == "cuda" and len({pod_of(rank.name) for rank in group}) > 1


def closest(to: GroupMembers, free: Sequence[Candidate]) -> list[Candidate]:
    """Returns the free shards that could join the ranks in `to`, best first."""
    able = [shard for shard in free if shard not in to and can_join(to[0], shard)]
    return sorted(able, key=lambda shard: max(_distance(rank, shard) for rank in to))


def form_tp_groups(free: Sequence[Candidate], ranks: int) -> list[GroupMembers]:
    """Forms as many groups of `ranks` shards as it can.

    The GPUs of one pod come together before all else. Then like shards do, the nearest first, because a group
    is as slow as its slowest rank and link.
    """
    left, groups = list(free), []
    while options := [group for one in left if len(group := [one, *closest([one], left)][:ranks]) == ranks]:
        best = min(options, key=lambda group: max(_distance(group[0], rank) for rank in group))
        groups.append(sorted(best, key=left.index))
        left = [shard for shard in left if shard not in best]
    return sorted(groups, key=lambda group: free.index(group[0]))


def within_pods(groups: Sequence[GroupMembers], idle: Sequence[Candidate]) -> list[GroupMembers]:
    """Returns as many groups, with the unencrypted ones formed anew if that brings any within one pod.

    The new groups are made of the old ones' GPUs and of `idle`. Only GPUs of one make and size take each
    other's places, so that the model goes on fitting.
    """

    def kind(shard: Candidate) -> object:
        return shard.backend, shard.device, shard.pin, shard.likeness

    unencrypted: dict[object, list[GroupMembers]] = {}
    for group in groups:
        if is_unencrypted(group) and len(set(map(kind, group))) == 1:
            unencrypted.setdefault(kind(group[0]), []).append(group)
    result = list(groups)
    for wanted, before in unencrypted.items():
        free = [rank for group in before for rank in group] + [
            shard for shard in idle if kind(shard) == wanted
        ]
        after = sorted(form_tp_groups(free, len(before[0])), key=is_unencrypted)[: len(before)]
        if not is_unencrypted(after[0]):
            result = [group for group in result if group not in before] + after
    return result


def as_candidates(groups: Sequence[GroupMembers]) -> list[Candidate]:
    """Returns one candidate for each group, with the room and the speed of its weakest rank."""

    def as_one(group: GroupMembers) -> Candidate:
        leader, process = group[0], max(rank.process for rank in group)
        disks = Counter(rank.disk_pool for rank in group)
        shares = {rank: rank.disk // (disks[rank.disk_pool] if rank.disk_pool else 1) for rank in group}
        inner = [one.links.get(other.name, Link()) for one in group for other in group]
        return replace(
            leader,
            followers=tuple(rank.name for rank in group[1:]),
            capacity=process + min(rank.capacity - rank.process for rank in group),
            process=process,
            bytes_per_second=min(rank.bytes_per_second for rank in group),
            macs_per_second=min(rank.macs_per_second for rank in group),
            threads=min(rank.threads for rank in group),
            host=None,
            large_steps=all(rank.large_steps for rank in group),
            memory_pool=tuple(rank.memory_pool or rank.name for rank in group),
            # A rank's room may already lack the tables in the others' caches.
            disk=min(max(share, rank.disk_held) for rank, share in shares.items()),
            group_link=max(inner, key=lambda link: link.typical_seconds),
        )

    return list(map(as_one, groups))


def no_tp_group_error(ranks: int, shards: int) -> LayerlineError:
    """Returns the refusal for so many shards, among which not one group can be formed."""
    return LayerlineError(
        "InvalidSpec",
        f"a tensor degree of {ranks} needs {ranks} shards with the same kind of device and the same pinned "
        f"layers, if any, and " + (f"no {ranks} of these are such" if shards >= ranks else f"has {shards}"),
    )


def _distance(one: Candidate, other: Candidate) -> tuple[bool, bool, int, bool]:
    """Returns a sort key that is least for the two shards that would make the best group."""
    seconds = one.links.get(other.name, Link()).typical_seconds
    unlike, far = one.likeness != other.likeness, int(seconds / _GRAIN_SECONDS)
    return is_unencrypted([one, other]), unlike, far, one.machine != other.machine
