"""A situation under tensor parallelism, whose candidates are teams."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from layerline.control.observed_state import ObservedState
from layerline.control.report import Report
from layerline.planner.candidate import Candidate
from layerline.planner.tp_groups import (
    GroupMembers,
    as_candidates,
    can_join,
    closest,
    form_tp_groups,
    no_tp_group_error,
    within_pods,
)
from layerline.protocol.plan import Plan, pod_of


def with_tp_groups(alone: ObservedState, plans: Sequence[Plan], serving: Plan | None) -> ObservedState:
    """The teams of `plans` stay together where they can, and the earlier plan has the first claim."""
    if alone.profile.ranks == 1:
        return alone
    return _GroupedState(**_facts(alone), plans=plans, serving=serving)


def plaintext_tp_groups(report: Report) -> list[str]:
    """A sentence for each team of the plan whose activations go from pod to pod unencrypted."""
    found = []
    for stage in report.plan.stages if report.plan else ():
        names = stage.names
        states = [report.shards[name] for name in names if name in report.shards]
        if len(set(map(pod_of, names))) == 1:
            continue
        if any(state.capabilities.device.startswith("cuda") for state in states):
            found.append(
                f"the GPUs of {stage.display_name} are in different pods, and NCCL has no encryption; "
                f"give each pod a multiple of {len(names)} GPUs"
            )
        elif not all(state.team_tls for state in states):
            found.append(f"{stage.display_name} has a rank of an earlier release, which has no TLS")
    return found


def _facts(now: ObservedState) -> dict[str, Any]:
    return {field.name: getattr(now, field.name) for field in fields(ObservedState)}


@dataclass(frozen=True)
class _GroupedState(ObservedState):
    plans: Sequence[Plan] = ()
    serving: Plan | None = None

    @cached_property
    def alone(self) -> ObservedState:
        return ObservedState(**_facts(self))

    @cached_property
    def candidates(self) -> dict[tuple[str, ...], Candidate]:
        teams = self._teams(self.plans, self.serving)
        return {team.names: team for team in as_candidates(teams)}

    @cached_property
    def present(self) -> list[Candidate]:
        return list(self.candidates.values())

    @cached_property
    def staying(self) -> list[Candidate]:
        return _made_of(self.alone.staying, self.present)

    @cached_property
    def trusted(self) -> list[Candidate]:
        return _made_of(self.alone.trusted, self.present)

    def after_losing(self, plan: Plan, lost: Collection[str]) -> list[Candidate]:
        return _made_of(self.alone.trusted, as_candidates(self._teams([plan], None, lost)))

    def without_spares(self, shards: Sequence[Candidate], plan: Plan | None) -> list[Candidate]:
        """Spares are in no team."""
        if not shards:
            raise no_tp_group_error(
                self.profile.ranks, len(self.alone.without_spares(self.alone.staying, None))
            )
        return list(shards)

    def workers(self, plan: Plan) -> list[Candidate]:
        return [team for team in self.staying if team in self.trusted or plan.layers_of_stage(team.names)]

    def _teams(
        self, plans: Sequence[Plan], serving: Plan | None, lost: Collection[str] = ()
    ) -> list[GroupMembers]:
        alone, size = self.alone, self.profile.ranks
        free = {shard.name: shard for shard in alone.present if shard.name not in lost}
        staying, trusted = ({shard.name for shard in some} for some in (alone.staying, alone.trusted))
        named = dict.fromkeys(stage.names for plan in plans for stage in plan.stages)
        earlier = [names for names in named if len(names) == size]
        # While it serves, a team with a rank that is on its way out can still hand its KV to another.
        busy = {stage.names for stage in serving.stages} if serving else set()
        teams: list[GroupMembers] = []

        def enlist(team: GroupMembers) -> None:
            if all(can_join(team[0], rank) for rank in team):
                teams.append([free.pop(rank.name) for rank in team])

        for names in earlier:
            if free.keys() >= set(names) and (names in busy or trusted >= set(names)):
                enlist([free[name] for name in names])
        for usable in (trusted, staying):
            for names in earlier:
                if team := _mended(names, {name: free[name] for name in free if name in usable}):
                    enlist(team)
        taken = {rank.name for team in teams for rank in team}
        workers = alone.filling_places([s for s in alone.staying if s.name not in lost], taken)
        for usable in (trusted, staying):
            for team in form_tp_groups([s for s in workers if s.name in free and s.name in usable], size):
                enlist(team)
        # A team that was mended across pods, or formed so by an earlier release, is not to stay so for good.
        settled = [team for team in teams if trusted >= {rank.name for rank in team}]
        regrouped = within_pods(settled, [shard for name, shard in free.items() if name in trusted])
        regrouped += [team for team in teams if team not in settled]
        order = [shard.name for shard in alone.present]
        return sorted(regrouped, key=lambda team: min(order.index(rank.name) for rank in team))


def _mended(names: Sequence[str], free: dict[str, Candidate]) -> GroupMembers | None:
    """Those that are left keep their ranks, and so their weights."""
    left = [free[name] for name in names if name in free]
    substitutes = closest(left, list(free.values())) if left else []
    if len(left) + len(substitutes) < len(names):
        return None
    return [free.get(name) or substitutes.pop(0) for name in names]


def _made_of(shards: Sequence[Candidate], teams: Sequence[Candidate]) -> list[Candidate]:
    names = {shard.name for shard in shards}
    return [team for team in teams if names.issuperset(team.names)]
