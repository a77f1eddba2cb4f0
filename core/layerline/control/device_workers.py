"""Makes each further device of a shard a member of its own, so that the loop plans with all of them."""

from collections.abc import Mapping, Sequence

from layerline.control.desired_state import DesiredState, Member
from layerline.protocol.plan import MAX_SHARDS, device_worker_name, pod_of
from layerline.protocol.shard_state import ShardState


class DeviceWorkers:
    """Knows the device workers that each shard runs, one for each of its devices but the first.

    It remembers those of a shard that has fallen silent, since they may go on serving.
    """

    def __init__(self) -> None:
        self._ports: dict[str, tuple[int, ...]] = {}  # in the order in which the shards first replied

    def learn(self, members: Sequence[Member], states: Mapping[str, ShardState]) -> bool:
        """Takes in the workers that the members have reported, and returns whether anything has changed."""
        names = [member.name for member in members]
        known = {name: ports for name, ports in self._ports.items() if name in names}
        heard = {name: states[name].companions for name in names if name in states}
        self._ports = {name: ports for name, ports in (known | heard).items() if ports}
        return self._ports != known

    def among(self, members: Sequence[Member]) -> tuple[Member, ...]:
        """Returns each member and then its workers. Past `MAX_SHARDS`, the latest workers are left out."""
        listed = [(name, *each) for name, ports in self._ports.items() for each in enumerate(ports, 1)]
        admitted = listed[: max(0, MAX_SHARDS - len(members))]
        everyone = []
        for member in members:
            everyone += [
                member,
                *(_device_worker(member, *own) for name, *own in admitted if name == member.name),
            ]
        return tuple(everyone)

    def added_to(self, desired: DesiredState) -> DesiredState:
        """Returns the desired state with the workers among its members.

        The second devices of a shard group form a group of their own, and so on, each with as many spares.
        """
        members = self.among(desired.members)
        spares = {member.group: desired.spares.get(pod_of(member.group), 0) for member in members}
        return desired.model_copy(update={"members": members, "spares": spares}) if self._ports else desired


def _device_worker(first: Member, number: int, port: int) -> Member:
    own = {
        "name": device_worker_name(first.name, number),
        "group": device_worker_name(first.group, number),
        "address": first.address and f"{first.address.rpartition(':')[0]}:{port}",
    }
    return first.model_copy(update=own)
