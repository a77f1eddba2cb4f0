"""One observation of the shards, sorted into who may be given layers."""

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from layerline.control.desired_state import DesiredState
from layerline.control.link_surveys import Links
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import Candidate
from layerline.planner.layout import Layout
from layerline.planner.shard_capacity import candidates_from
from layerline.protocol.plan import Assignment, Plan, ShardRef
from layerline.protocol.shard_state import ShardState

_SHARE_AFTER_OOM = 0.85
_MOST_OOM_KILLS = 4
_LEEWAY_BYTES = 8 << 20


def share_after(oom_kills: int, share: float = _SHARE_AFTER_OOM) -> float:
    """How much of its capacity a shard is planned with after it has run out of memory so often."""
    return share ** min(oom_kills, _MOST_OOM_KILLS)


def runs_on(plan: Plan, shards: Sequence[Candidate]) -> bool:
    return {stage.names for stage in plan.stages} <= {shard.names for shard in shards}


@dataclass(frozen=True)
class ObservedState:
    goal: DesiredState
    profile: ModelProfile
    states: Mapping[str, ShardState]  # of the members that answered
    set_aside: Collection[str]
    slowdowns: Mapping[str, float]
    cut_off: Collection[str] = ()  # they answer the loop but not the coordinator, so they cannot serve
    links: Links = field(default_factory=dict)
    leeway: int = 0
    share_after_oom: float = _SHARE_AFTER_OOM

    @cached_property
    def lenient(self) -> "ObservedState":
        """Plans fill memory to the brim, and a little drift in what is free must not undo one that fitted."""
        return replace(self, leeway=_LEEWAY_BYTES)

    @cached_property
    def alone(self) -> "ObservedState":
        """With single shards for candidates, even under tensor parallelism."""
        return self

    @property
    def as_if_complete(self) -> "ObservedState":
        return replace(self, goal=self.goal.model_copy(update={"complete": True}))

    @cached_property
    def candidates(self) -> dict[tuple[str, ...], Candidate]:
        """Every shard that answers, leaving or not."""
        members = {member.name: member for member in self.goal.members}
        pins = {name: member.pin for name, member in members.items()}
        candidates = {}
        for shard in candidates_from(self.states, pins, self.goal.limits.threads, self.leeway):
            slowdown = self.slowdowns.get(shard.name, 1.0)
            share = share_after(members[shard.name].oom_kills, self.share_after_oom)
            candidates[shard.names] = replace(
                shard,
                capacity=int(shard.capacity * share),
                bytes_per_second=shard.bytes_per_second / slowdown,
                macs_per_second=shard.macs_per_second / slowdown,
                links=self.links.get(shard.name, {}),
            )
        return candidates

    @cached_property
    def present(self) -> list[Candidate]:
        names = (member.name for member in self.goal.members)
        return [
            self.candidates[(name,)] for name in names if name in self.states and name not in self.cut_off
        ]

    @cached_property
    def staying(self) -> list[Candidate]:
        leaving = {member.name for member in self.goal.members if member.leaving}
        return [s for s in self.present if s.name not in leaving and not self.states[s.name].stopping]

    @cached_property
    def trusted(self) -> list[Candidate]:
        return [shard for shard in self.staying if shard.name not in self.set_aside]

    @cached_property
    def absent(self) -> list[str]:
        staying = {shard.name for shard in self.alone.staying}
        return [member.name for member in self.goal.members if not (member.leaving or member.name in staying)]

    @property
    def whole(self) -> bool:
        return self.goal.complete and not self.absent

    def after_losing(self, plan: Plan, lost: Collection[str]) -> list[Candidate]:
        """Those that could stand in if `plan` lost these shards."""
        return [shard for shard in self.trusted if shard.name not in lost]

    def without_spares(self, shards: Sequence[Candidate], plan: Plan | None) -> list[Candidate]:
        """A group's spares are those of its shards that have no layers in `plan`."""
        working = {stage.leader.name for stage in plan.stages} if plan else ()
        return self.filling_places(shards, working) or list(shards)

    def filling_places(self, shards: Sequence[Candidate], first: Container[str]) -> list[Candidate]:
        """As many of each group as are not spares."""
        groups = {member.name: member.group for member in self.goal.members}
        openings = Counter(member.group for member in self.goal.members if not member.leaving)
        openings.subtract(self.goal.spares)
        chosen = set()
        for shard in sorted(shards, key=lambda shard: shard.name not in first):
            if openings[groups[shard.name]] > 0:
                openings[groups[shard.name]] -= 1
                chosen.add(shard.name)
        return [shard for shard in shards if shard.name in chosen]

    def workers(self, plan: Plan) -> list[Candidate]:
        """Those to spread the layers over. While any shard is out, whoever stands in for it stays."""
        names = {shard.name for shard in self.without_spares(self.trusted, plan)}
        if self.set_aside or not self.whole:
            names |= {stage.leader.name for stage in plan.stages}
        return [shard for shard in self.staying if shard.name in names]

    def basis(self, shards: Sequence[Candidate]) -> str:
        """Changes when a split over `shards` would, short of a change in measured speed."""
        kills = {member.name: member.oom_kills for member in self.goal.members}
        return " ".join(sorted(f"{s.display_name}:{sum(kills[rank] for rank in s.names)}" for s in shards))

    def as_plan(self, layout: Layout) -> Plan:
        stages = [
            Assignment(
                ranks=tuple(ShardRef(name=name, address="") for name in p.shard.names),
                threads=p.shard.threads,
                layers=p.layers,
                memory=p.memory,
            )
            for p in layout.placements
            if p.layers
        ]
        return self.refreshed(Plan(model=self.goal.model, sizing=layout.sizing, assignments=tuple(stages)))

    def refreshed(self, plan: Plan) -> Plan:
        """The same stages, with today's addresses and today's idle shards."""
        current = {m.name: ShardRef(name=m.name, address=m.address) for m in self.goal.members if m.address}
        stages = [
            stage.model_copy(update={"ranks": tuple(current.get(rank.name, rank) for rank in stage.ranks)})
            for stage in plan.stages
        ]
        idle = [Assignment.idle(shard) for name, shard in current.items() if not plan.layers_of(name)]
        return plan.model_copy(update={"model": self.goal.model, "assignments": (*stages, *idle)})
