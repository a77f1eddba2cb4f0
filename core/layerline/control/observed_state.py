"""Sorts one observation of the shards by which of them may be given layers."""

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from layerline.control.desired_state import DesiredState
from layerline.control.link_surveys import Links
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import Candidate
from layerline.planner.host_experts import can_host_experts
from layerline.planner.layout import Layout
from layerline.planner.shard_capacity import candidates_from, takes_device_plans
from layerline.planner.side_by_side import beside
from layerline.protocol.plan import Assignment, Plan, ShardRef, Sizing, shards_in
from layerline.protocol.shard_state import ShardState

_SHARE_AFTER_OOM = 0.85
_MOST_OOM_KILLS = 4
_LEEWAY_BYTES = 8 << 20


def share_after(oom_kills: int, share: float = _SHARE_AFTER_OOM) -> float:
    """Returns the share of its capacity that a shard is planned with after so many out-of-memory kills."""
    return share ** min(oom_kills, _MOST_OOM_KILLS)


def runs_on(plan: Plan, shards: Sequence[Candidate]) -> bool:
    """Whether every stage of the plan is among these candidates."""
    return {stage.names for stage in plan.stages} <= {shard.names for shard in shards}


@dataclass(frozen=True)
class ObservedState:
    """What one tick has seen of the shards, beside what is desired of them.

    Each of `candidates`, `present`, `staying` and `trusted` is a part of the one before. Under tensor
    parallelism they hold groups; see `tp_groups.py`.
    """

    desired: DesiredState
    profile: ModelProfile
    states: Mapping[str, ShardState]  # of the members that replied
    set_aside: Collection[str]  # the shards that keep failing
    slowdowns: Mapping[str, float]
    cut_off: Collection[str] = ()  # These reply to the loop but not to the coordinator, so they cannot serve.
    links: Links = field(default_factory=dict)
    leeway: int = 0  # the bytes of each memory's headroom that may be planned with
    share_after_oom: float = _SHARE_AFTER_OOM
    device_plans: bool = True  # whether the coordinator heeds a plan's rows and host experts

    @cached_property
    def lenient(self) -> "ObservedState":
        """The same observation, with a little more capacity on each shard.

        Plans fill memory to the brim, and a little drift in what is free must not undo one that fitted.
        """
        return replace(self, leeway=_LEEWAY_BYTES)

    @cached_property
    def ungrouped(self) -> "ObservedState":
        """The same observation, with single shards for candidates even under tensor parallelism."""
        return self

    @property
    def as_if_complete(self) -> "ObservedState":
        """The same observation, as if no member were still to be created or replaced."""
        return replace(self, desired=self.desired.model_copy(update={"complete": True}))

    @cached_property
    def candidates(self) -> dict[tuple[str, ...], Candidate]:
        """Every shard that replied, keyed by its `names`, with allowance for its slowdown and its kills."""
        members = {member.name: member for member in self.desired.members}
        pins = {name: member.pin for name, member in members.items()}
        candidates = {}
        for shard in candidates_from(
            self.states, pins, self.desired.limits.threads, self.leeway, device_plans=self.device_plans
        ):
            slowdown = self.slowdowns.get(shard.name, 1.0)
            share = share_after(members[shard.name].oom_kills, self.share_after_oom)
            candidates[shard.names] = replace(
                shard.with_share_of_memory(share).slowed(slowdown),
                links=self.links.get(shard.name, {}),
            )
        return candidates

    @cached_property
    def present(self) -> list[Candidate]:
        """The candidates that the coordinator can reach, in the order of the members."""
        names = (member.name for member in self.desired.members)
        return [
            self.candidates[(name,)] for name in names if name in self.states and name not in self.cut_off
        ]

    @cached_property
    def staying(self) -> list[Candidate]:
        """The present shards that have not been told to stop."""
        leaving = {member.name for member in self.desired.members if member.leaving}
        return [s for s in self.present if s.name not in leaving and not self.states[s.name].stopping]

    @cached_property
    def trusted(self) -> list[Candidate]:
        """The staying shards that have not been set aside for failing often."""
        return [shard for shard in self.staying if shard.name not in self.set_aside]

    @cached_property
    def absent(self) -> list[str]:
        """The names of the members that should be usable, and are not."""
        staying = {shard.name for shard in self.ungrouped.staying}
        return [
            member.name for member in self.desired.members if not (member.leaving or member.name in staying)
        ]

    @property
    def all_present(self) -> bool:
        """Whether every shard that the user asked for exists and is usable."""
        return self.desired.complete and not self.absent

    @property
    def sizes_by_devices(self) -> bool:
        """Whether the coordinator and any of the GPUs can take large steps and host experts."""
        return self.device_plans and any(map(takes_device_plans, self.states.values()))

    def can_run(self, plan: Plan) -> bool:
        """Whether no process that the plan needs is known to be too old for its rows or host experts."""
        states = [self.states[shard.name] for shard in shards_in(plan.stages) if shard.name in self.states]
        return not plan.needs_device_plans or (self.device_plans and all(map(takes_device_plans, states)))

    def after_losing(self, plan: Plan, lost: Collection[str]) -> list[Candidate]:
        """Returns the candidates that could serve if `plan` lost these shards.

        A lost worker may only be frozen, so the others do not get what it has of their host's memory.
        """
        shards = self.trusted
        if can_host_experts(self.profile, shards):
            trusted = {shard.name for shard in shards}
            gone = tuple(stage for stage in plan.stages if stage.leader.name in lost)
            left = beside(self.profile, plan.model_copy(update={"assignments": gone}), self.present)
            shards = [shard for shard in left if shard.name in trusted]
        return [shard for shard in shards if shard.name not in lost]

    def without_spares(self, shards: Sequence[Candidate], plan: Plan | None) -> list[Candidate]:
        """Returns the shards less each group's spares, which are those with no layers in `plan`."""
        working = {stage.leader.name for stage in plan.stages} if plan else ()
        return self.non_spares(shards, working) or list(shards)

    def non_spares(self, shards: Sequence[Candidate], first: Container[str]) -> list[Candidate]:
        """Returns as many shards of each group as are not spares, preferring those named in `first`."""
        groups = {member.name: member.group for member in self.desired.members}
        openings = Counter(member.group for member in self.desired.members if not member.leaving)
        openings.subtract(self.desired.spares)
        chosen = set()
        for shard in sorted(shards, key=lambda shard: shard.name not in first):
            if openings[groups[shard.name]] > 0:
                openings[groups[shard.name]] -= 1
                chosen.add(shard.name)
        return [shard for shard in shards if shard.name in chosen]

    def workers(self, plan: Plan) -> list[Candidate]:
        """Returns the shards to spread the layers over. While any is out, whoever stands in for it stays."""
        names = {shard.name for shard in self.without_spares(self.trusted, plan)}
        if self.set_aside or not self.all_present:
            names |= {stage.leader.name for stage in plan.stages}
        return [shard for shard in self.staying if shard.name in names]

    def basis(self, shards: Sequence[Candidate]) -> str:
        """Returns a key that changes when a split over `shards` would, short of a change in speed."""
        kills = {member.name: member.oom_kills for member in self.desired.members}
        return " ".join(sorted(f"{s.display_name}:{sum(kills[rank] for rank in s.names)}" for s in shards))

    def as_plan(self, layout: Layout) -> Plan:
        """Turns the planner's layout into a plan for the desired model."""
        stages = [
            Assignment(
                ranks=tuple(ShardRef(name=name, address="") for name in p.shard.names),
                threads=p.shard.threads,
                layers=p.layers,
                memory=p.memory,
                host_experts=p.host_experts,
                host_threads=p.shard.host.threads if p.shard.host and p.host_experts else 0,
            )
            for p in layout.placements
            if p.layers
        ]
        return self.refreshed(Plan(model=self.desired.model, sizing=layout.sizing, assignments=tuple(stages)))

    def refreshed(self, plan: Plan) -> Plan:
        """Returns a plan with the same stages, and with today's addresses and idle shards."""
        current = {
            m.name: ShardRef(name=m.name, address=m.address) for m in self.desired.members if m.address
        }
        stages = [
            stage.model_copy(update={"ranks": tuple(current.get(rank.name, rank) for rank in stage.ranks)})
            for stage in plan.stages
        ]
        idle = [Assignment.idle(shard) for name, shard in current.items() if not plan.layers_of(name)]
        return plan.model_copy(
            update={
                "model": self.desired.model,
                "sizing": self.allowed(plan.sizing),
                "assignments": (*stages, *idle),
            }
        )

    def allowed(self, sizing: Sizing) -> Sizing:
        """Returns the sizing less the MTP head, if that may no longer be used."""
        return sizing if self.profile.mtp or not sizing.mtp else sizing.model_copy(update={"mtp": False})
