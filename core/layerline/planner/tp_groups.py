"""Tensor parallelism: which shards work as one stage. The rest of the planner takes a team for one shard."""

from collections.abc import Sequence
from dataclasses import replace

from layerline.errors import LayerlineError
from layerline.planner.candidate import Candidate
from layerline.protocol.links import Link
from layerline.protocol.plan import pod_of

GroupMembers = Sequence[Candidate]  # by rank

# Links that differ by less measure now one way and now the other.
_GRAIN_SECONDS = 0.0005


def can_join(one: Candidate, other: Candidate) -> bool:
    return (one.backend, one.device, one.pin) == (other.backend, other.device, other.pin)


def is_unencrypted(team: GroupMembers) -> bool:
    """Whether its activations would leave a pod through NCCL, which has no encryption."""
    return team[0].device == "cuda" and len({pod_of(rank.name) for rank in team}) > 1


def closest(to: GroupMembers, free: Sequence[Candidate]) -> list[Candidate]:
    """Those that could join, best first."""
    able = [shard for shard in free if shard not in to and can_join(to[0], shard)]
    return sorted(able, key=lambda shard: max(_distance(rank, shard) for rank in to))


def form_tp_groups(free: Sequence[Candidate], ranks: int) -> list[GroupMembers]:
    """A team is as slow as its slowest rank and link, so like shards come together, the nearest first.

    Before all else, the GPUs of one pod come together.
    """
    left, teams = list(free), []
    while options := [team for one in left if len(team := [one, *closest([one], left)][:ranks]) == ranks]:
        best = min(options, key=lambda team: max(_distance(team[0], rank) for rank in team))
        teams.append(sorted(best, key=left.index))
        left = [shard for shard in left if shard not in best]
    return sorted(teams, key=lambda team: free.index(team[0]))


def within_pods(teams: Sequence[GroupMembers], idle: Sequence[Candidate]) -> list[GroupMembers]:
    """As many teams, with the exposed ones formed anew from their GPUs and `idle` if fewer are exposed then.

    Only GPUs of one make and size take each other's places, so that the model goes on fitting.
    """

    def kind(shard: Candidate) -> object:
        return shard.backend, shard.device, shard.pin, shard.likeness

    exposed: dict[object, list[GroupMembers]] = {}
    for team in teams:
        if is_unencrypted(team) and len(set(map(kind, team))) == 1:
            exposed.setdefault(kind(team[0]), []).append(team)
    result = list(teams)
    for wanted, before in exposed.items():
        free = [rank for team in before for rank in team] + [shard for shard in idle if kind(shard) == wanted]
        after = sorted(form_tp_groups(free, len(before[0])), key=is_unencrypted)[: len(before)]
        if not is_unencrypted(after[0]):
            result = [team for team in result if team not in before] + after
    return result


def as_candidates(teams: Sequence[GroupMembers]) -> list[Candidate]:
    def as_one(team: GroupMembers) -> Candidate:
        leader, process = team[0], max(rank.process for rank in team)
        inner = [one.links.get(other.name, Link()) for one in team for other in team]
        return replace(
            leader,
            followers=tuple(rank.name for rank in team[1:]),
            capacity=process + min(rank.capacity - rank.process for rank in team),
            process=process,
            bytes_per_second=min(rank.bytes_per_second for rank in team),
            macs_per_second=min(rank.macs_per_second for rank in team),
            threads=min(rank.threads for rank in team),
            memory_pool=tuple(rank.memory_pool or rank.name for rank in team),
            group_link=max(inner, key=lambda link: link.typical_seconds),
        )

    return list(map(as_one, teams))


def no_tp_group_error(ranks: int, shards: int) -> LayerlineError:
    return LayerlineError(
        "InvalidSpec",
        f"a tensor degree of {ranks} needs {ranks} shards with the same kind of device and the same pinned "
        f"layers, if any, and " + (f"no {ranks} of these are such" if shards >= ranks else f"has {shards}"),
    )


def _distance(one: Candidate, other: Candidate) -> tuple[bool, bool, int, bool]:
    seconds = one.links.get(other.name, Link()).typical_seconds
    unlike, far = one.likeness != other.likeness, int(seconds / _GRAIN_SECONDS)
    return is_unencrypted([one, other]), unlike, far, one.machine != other.machine
