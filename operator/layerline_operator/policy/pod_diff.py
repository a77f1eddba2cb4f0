"""Decides which shard pods to create and which to retire, so that a replica comes to match its template."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from layerline.control.report import Report
from layerline.protocol.plan import pod_of
from layerline_operator.kube.pods import Pod


@dataclass(frozen=True)
class DesiredGroup:
    """How many pods a shard group should have, and of which template version."""

    pods: int
    version: str


class PodDiff:
    """Compares one replica's shard pods with its desired groups. Terminating pods count as gone."""

    def __init__(self, wanted: Mapping[str, DesiredGroup], pods: Sequence[Pod]) -> None:
        self._wanted = wanted
        self._anyone_leaving = any(pod.leaving for pod in pods)
        self._staying = [pod for pod in pods if not pod.leaving]

    @property
    def missing(self) -> dict[str, int]:
        """How many pods each group lacks. An outdated pod is only missed once it has been retired."""
        gaps = {name: group.pods - len(self._members(name)) for name, group in self._wanted.items()}
        return {name: gap for name, gap in gaps.items() if gap > 0}

    @property
    def complete(self) -> bool:
        """Whether the pods are exactly those that are wanted."""
        total = sum(group.pods for group in self._wanted.values())
        return not self.missing and len(self._staying) == total and all(map(self._is_current, self._staying))

    def to_retire(self, report: Report, refused: Collection[str] = ()) -> list[Pod]:
        """Returns the surplus and outdated pods that may be retired now.

        Pods without layers go first and together. Pods with layers go one at a time, and never while layers
        move. `refused` are the groups for which the API server would not create a pod.
        """

        def layers_on(pod: Pod) -> int:
            stages = report.plan.stages if report.plan and pod.started else ()
            return sum(
                len(stage.layer_range.indices)
                for stage in stages
                for name in stage.names
                if pod_of(name) == pod.name
            )

        surplus: list[Pod] = []
        for name in dict.fromkeys(pod.group for pod in self._staying):
            keep = self._wanted[name].pods if name in self._wanted else 0
            best_first = sorted(
                self._members(name),
                key=lambda pod: (-layers_on(pod), not pod.started, not self._is_current(pod), pod.created),
            )
            surplus += reversed(best_first[keep:])
        outdated = [pod for pod in self._staying if not self._is_current(pod) and pod not in surplus]
        unwanted = [*surplus, *outdated]

        # While layers move, a pod that has none in the serving plan may be the one that receives them.
        layers_moving = report.busy or self._anyone_leaving
        idle = [pod for pod in unwanted if not layers_on(pod) and not (pod.started and layers_moving)]
        if idle or layers_moving:
            return idle
        return [pod for pod in unwanted if self._may_go(pod, report, refused)][:1]

    def _may_go(self, pod: Pod, report: Report, refused: Collection[str]) -> bool:
        """Returns whether a pod that holds layers may be retired.

        It must wait until the coordinator reaches the new pods, so that its layers have somewhere to go and a
        bad edit stops short, unless they are waiting for its room.
        """
        usable = report.shards.keys() - set(map(pod_of, report.cut_off))
        late = [new for new in self._staying if self._is_current(new) and new.name not in usable]
        if any(not new.lacks_room for new in late) or any(name not in refused for name in self.missing):
            return False
        return pod.group not in {new.group for new in late} | self.missing.keys() or self._is_surplus(
            pod.group
        )

    def _members(self, group: str) -> list[Pod]:
        return [pod for pod in self._staying if pod.group == group]

    def _is_surplus(self, group: str) -> bool:
        return len(self._members(group)) > self._wanted[group].pods

    def _is_current(self, pod: Pod) -> bool:
        return pod.group in self._wanted and pod.version == self._wanted[pod.group].version
