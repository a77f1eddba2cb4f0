"""Observes the shards as tensor-parallel groups, and keeps those groups stable from plan to plan."""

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


def with_tp_groups(ungrouped: ObservedState, plans: Sequence[Plan], serving: Plan | None) -> ObservedState:
    """Returns the observation with groups for candidates, or unchanged without tensor parallelism.

    The groups of `plans` stay together where they can, and an earlier plan has the first claim on a shard.
    """
    if ungrouped.profile.ranks == 1:
        return ungrouped
    return _GroupedState(**_fields_of(ungrouped), plans=plans, serving=serving)


def plaintext_tp_groups(report: Report) -> list[str]:
    """Returns a sentence for each group of the plan whose activations go from pod to pod unencrypted."""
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


def _fields_of(observed: ObservedState) -> dict[str, Any]:
    return {field.name: getattr(observed, field.name) for field in fields(ObservedState)}


@dataclass(frozen=True)
class _GroupedState(ObservedState):
    """An observation in which each candidate is a whole tensor-parallel group."""

    plans: Sequence[Plan] = ()
    serving: Plan | None = None

    @cached_property
    def ungrouped(self) -> ObservedState:
        return ObservedState(**_fields_of(self))

    @cached_property
    def candidates(self) -> dict[tuple[str, ...], Candidate]:
        groups = self._form_groups(self.plans, self.serving)
        return {group.names: group for group in as_candidates(groups)}

    @cached_property
    def present(self) -> list[Candidate]:
        return list(self.candidates.values())

    @cached_property
    def staying(self) -> list[Candidate]:
        return _made_of(self.ungrouped.staying, self.present)

    @cached_property
    def trusted(self) -> list[Candidate]:
        return _made_of(self.ungrouped.trusted, self.present)

    def after_losing(self, plan: Plan, lost: Collection[str]) -> list[Candidate]:
        return _made_of(self.ungrouped.trusted, as_candidates(self._form_groups([plan], None, lost)))

    def without_spares(self, shards: Sequence[Candidate], plan: Plan | None) -> list[Candidate]:
        """Returns all the groups, since spares are in none. Raises if no group could be formed."""
        if not shards:
            raise no_tp_group_error(
                self.profile.ranks, len(self.ungrouped.without_spares(self.ungrouped.staying, None))
            )
        return list(shards)

    def workers(self, plan: Plan) -> list[Candidate]:
        return [group for group in self.staying if group in self.trusted or plan.layers_of_stage(group.names)]

    def _form_groups(
        self, plans: Sequence[Plan], serving: Plan | None, lost: Collection[str] = ()
    ) -> list[GroupMembers]:
        """Returns the groups to plan with if the shards in `lost` were gone.

        It first keeps the earlier groups that are intact, then repairs those that lack a rank, and then forms
        new ones. Trusted shards are used before those that have been set aside.
        """
        ungrouped, size = self.ungrouped, self.profile.ranks
        free = {shard.name: shard for shard in ungrouped.present if shard.name not in lost}
        staying, trusted = ({shard.name for shard in some} for some in (ungrouped.staying, ungrouped.trusted))
        named = dict.fromkeys(stage.names for plan in plans for stage in plan.stages)
        earlier = [names for names in named if len(names) == size]
        # While it serves, a group with a rank that is leaving can still hand its KV to another.
        busy = {stage.names for stage in serving.stages} if serving else set()
        groups: list[GroupMembers] = []

        def add_group(group: GroupMembers) -> None:
            if all(can_join(group[0], rank) for rank in group):
                groups.append([free.pop(rank.name) for rank in group])

        for names in earlier:
            if free.keys() >= set(names) and (names in busy or trusted >= set(names)):
                add_group([free[name] for name in names])
        for usable in (trusted, staying):
            for names in earlier:
                if group := _repaired_group(names, {name: free[name] for name in free if name in usable}):
                    add_group(group)
        taken = {rank.name for group in groups for rank in group}
        workers = ungrouped.non_spares([s for s in ungrouped.staying if s.name not in lost], taken)
        for usable in (trusted, staying):
            for group in form_tp_groups([s for s in workers if s.name in free and s.name in usable], size):
                add_group(group)
        # A group that was repaired across pods, or formed so by an earlier release, must not stay so.
        settled = [group for group in groups if trusted >= {rank.name for rank in group}]
        regrouped = within_pods(settled, [shard for name, shard in free.items() if name in trusted])
        regrouped += [group for group in groups if group not in settled]
        order = [shard.name for shard in ungrouped.present]
        return sorted(regrouped, key=lambda group: min(order.index(rank.name) for rank in group))


def _repaired_group(names: Sequence[str], free: dict[str, Candidate]) -> GroupMembers | None:
    """Returns a group with substitutes for its missing ranks, or None if there are too few.

    The shards that are left keep their ranks, and so their weights.
    """
    left = [free[name] for name in names if name in free]
    substitutes = closest(left, list(free.values())) if left else []
    if len(left) + len(substitutes) < len(names):
        return None
    return [free.get(name) or substitutes.pop(0) for name in names]


def _made_of(shards: Sequence[Candidate], groups: Sequence[Candidate]) -> list[Candidate]:
    """Returns the groups whose ranks are all among `shards`."""
    names = {shard.name for shard in shards}
    return [group for group in groups if names.issuperset(group.names)]
