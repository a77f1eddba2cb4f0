"""Pods with several devices, as the control loop and the status see them."""

from layerline.control.desired_state import Member
from layerline.control.device_workers import DeviceWorkers
from layerline.planner.shard_capacity import candidates_from
from layerline.protocol.plan import MAX_SHARDS
from support.control import Cluster, in_virtual_time
from support.planning import split_of, state


def with_companions(first, *ports):
    return first.model_copy(update={"companions": ports})


class Pods(Cluster):
    """A cluster in which each pod has two devices."""

    def __init__(self, mib, *names):
        super().__init__()
        self.want(members=tuple(Member(name=name, address=f"{name}:7000", node="n") for name in names))
        for name in names:
            self.states |= {
                name: with_companions(state(name, mib), 7100),
                f"{name}/1": state(f"{name}/1", mib),
            }

    async def describe_shard(self, address):
        return await super().describe_shard(address.replace(":7000", "").replace(":7100", "/1"))


@in_virtual_time
async def test_every_device_is_planned_with_from_the_first_plan_on():
    cluster = Pods(300, "a", "b")
    assert (await cluster.settle()).phase == "Ready"
    assert {split_of(decision.target) for decision in cluster.saved} == {"a2 a/12 b2 b/12"}
    assert [stage.leader.address for stage in cluster.coordinator.plan.stages][:2] == ["a:7000", "a:7100"]


@in_virtual_time
async def test_a_spare_pod_stands_by_with_all_its_devices_for_the_loss_of_a_whole_pod():
    cluster = Pods(500, "a", "b")
    cluster.want(spares={"": 1})
    await cluster.settle()
    assert cluster.split == "a4 a/14"
    standbys = [
        {stage.display_name for stage in plan.stages} for plan in cluster.coordinator.directive.standbys
    ]
    assert {"b", "b/1"} in standbys


def test_device_workers_outlast_silence_but_not_their_pod_and_stop_at_the_limit():
    members = [Member(name=str(index), address="[::1]:7000") for index in range(10)]
    workers, states = (
        DeviceWorkers(),
        {m.name: with_companions(state("s", 1), *range(1, 8)) for m in members},
    )
    assert workers.learn(members, states) and not workers.learn(members, {})
    assert len(workers.among(members)) == MAX_SHARDS
    assert workers.among(members)[2] == Member(name="0/2", group="/2", address="[::1]:2")
    workers.learn(members[1:], {})
    assert "0/1" not in {member.name for member in workers.among(members)}


def test_the_cpu_beside_two_gpus_gets_all_cores_but_two():
    def on(device):
        plain = state(device, 1000, pool="pod", cores=16)
        return plain.model_copy(
            update={"capabilities": plain.capabilities.model_copy(update={"device": device})}
        )

    states = {device: on(device) for device in ("cuda:0", "cuda:1", "cpu")}
    assert candidates_from(states, dict.fromkeys(states), None)[-1].threads == 14
