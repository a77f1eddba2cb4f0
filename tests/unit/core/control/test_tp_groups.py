"""NCCL has no encryption, so a group of GPUs stays within a pod wherever it can, and says so where not."""

import random

from layerline.control.desired_state import Member
from layerline.control.report import Report
from layerline.control.tp_groups import plaintext_tp_groups
from layerline.planner.tp_groups import form_tp_groups
from layerline.protocol.links import Link
from layerline.protocol.plan import pod_of
from support.control import Cluster, in_virtual_time
from support.planning import model, shard, state


class GpuPods(Cluster):
    def __init__(self, device="cuda", **counts):
        super().__init__(model(ranks=2))
        self.device = device
        self.want(members=tuple(Member(name=name, address=f"{name}:0") for name in counts))
        for pod, count in counts.items():
            self.start(pod, count)

    def start(self, pod, count):
        for name in [pod, *(f"{pod}/{number}" for number in range(1, count))]:
            blank = state(name, 1000)
            own = {"capabilities": blank.capabilities.model_copy(update={"device": self.device})}
            self.states[name] = blank.model_copy(update=own | {"companions": tuple(range(1, count))})

    async def describe_shard(self, address):
        return await super().describe_shard(address.removesuffix(":0").replace(":", "/"))

    @property
    def groups(self):
        return {frozenset(stage.names) for stage in self.coordinator.plan.stages}


def test_no_gpu_leaves_its_pod_while_that_could_fill_a_group():
    for seed in range(200):
        chance = random.Random(seed)
        ranks, counts = chance.randint(2, 4), [chance.randint(1, 6) for _ in range(chance.randint(1, 4))]
        names = [f"{pod}/{number}" for pod, count in enumerate(counts) for number in range(count)]
        chance.shuffle(names)
        gpus = [
            shard(
                name,
                900,
                device="cuda",
                likeness=chance.choice("xy"),
                links={other: Link(delay_seconds=chance.random() / 500) for other in names},
            )
            for name in names
        ]
        pods = [{pod_of(rank.name) for rank in group} for group in form_tp_groups(gpus, ranks)]
        assert len(pods) == len(names) // ranks
        assert sum(len(some) == 1 for some in pods) == sum(count // ranks for count in counts), seed


@in_virtual_time
async def test_a_spare_pod_takes_over_whole_from_one_that_has_lost_a_gpu():
    cluster = GpuPods(a=2, b=2)
    cluster.want(spares={"": 1})
    await cluster.settle()
    assert cluster.groups == {frozenset({"a", "a/1"})}
    standbys = cluster.coordinator.directive.standbys
    assert {stage.display_name for plan in standbys for stage in plan.stages} == {"b+b/1"}
    del cluster.states["a/1"]
    cluster.coordinator_is(phase="Interrupted")
    assert plaintext_tp_groups(await cluster.settle()) == []
    assert cluster.groups == {frozenset({"b", "b/1"})}


@in_virtual_time
async def test_a_group_across_pods_is_reported_and_lasts_only_while_there_is_no_other_way():
    cluster = GpuPods(a=2, b=2)
    await cluster.settle()
    del cluster.states["a/1"], cluster.states["b/1"]
    cluster.coordinator_is(phase="Interrupted")
    (why,) = plaintext_tp_groups(await cluster.settle())
    assert cluster.groups == {frozenset("ab")} and "NCCL" in why and "a multiple of 2 GPUs" in why
    cluster.start("a", 2)
    cluster.start("b", 2)
    assert plaintext_tp_groups(await cluster.settle()) == []
    assert cluster.groups == {frozenset({"a", "a/1"}), frozenset({"b", "b/1"})}
    decisions = len(cluster.saved)
    await cluster.settle()
    assert len(cluster.saved) == decisions


@in_virtual_time
async def test_cpu_ranks_are_reported_only_while_one_has_no_tls():
    cluster = GpuPods("cpu", a=1, b=1)
    plan = (await cluster.settle()).plan

    def reported(*able):
        shards = {
            name: one.model_copy(update={"team_tls": name in able}) for name, one in cluster.states.items()
        }
        return plaintext_tp_groups(Report("Ready", plan=plan, shards=shards))

    assert reported("a") == ["a+b has a rank of an earlier release, which has no TLS"] and not reported(
        "a", "b"
    )
