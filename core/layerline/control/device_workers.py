"""A shard with several devices runs a companion for each but the first, and the loop plans with them all."""

from collections.abc import Mapping, Sequence

from layerline.control.desired_state import DesiredState, Member
from layerline.protocol.plan import MAX_SHARDS, device_worker_name, pod_of
from layerline.protocol.shard_state import ShardState


class DeviceWorkers:
    """It remembers those of a shard that has fallen silent, since they may serve on."""

    def __init__(self) -> None:
        self._ports: dict[str, tuple[int, ...]] = {}  # in the order in which the shards first answered

    def learn(self, members: Sequence[Member], states: Mapping[str, ShardState]) -> bool:
        """Whether there is news."""
        names = [member.name for member in members]
        known = {name: ports for name, ports in self._ports.items() if name in names}
        heard = {name: states[name].companions for name in names if name in states}
        self._ports = {name: ports for name, ports in (known | heard).items() if ports}
        return self._ports != known

    def among(self, members: Sequence[Member]) -> tuple[Member, ...]:
        """Each member, and then its companions. Beyond the limit, the last to be heard of stay idle."""
        listed = [(name, *each) for name, ports in self._ports.items() for each in enumerate(ports, 1)]
        admitted = listed[: max(0, MAX_SHARDS - len(members))]
        everyone = []
        for member in members:
            everyone += [
                member,
                *(_companion(member, *own) for name, *own in admitted if name == member.name),
            ]
        return tuple(everyone)

    def added_to(self, goal: DesiredState) -> DesiredState:
        """A group's second devices are a group of their own, and so on, each with as many spares."""
        members = self.among(goal.members)
        spares = {member.group: goal.spares.get(pod_of(member.group), 0) for member in members}
        return goal.model_copy(update={"members": members, "spares": spares}) if self._ports else goal


def _companion(first: Member, number: int, port: int) -> Member:
    own = {
        "name": device_worker_name(first.name, number),
        "group": device_worker_name(first.group, number),
        "address": first.address and f"{first.address.rpartition(':')[0]}:{port}",
    }
    return first.model_copy(update=own)
