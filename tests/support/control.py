"""Runs the real control loop against fake shards, and a coordinator that obeys at once."""

import asyncio
from functools import wraps

from layerline.control.desired_state import DesiredState, Member, Rebalancing
from layerline.control.loop import ControlLoop
from layerline.errors import UNREACHABLE, LayerlineError
from layerline.protocol.coordinator_state import CoordinatorState, StageTiming
from layerline.protocol.links import Link, Survey
from layerline.protocol.plan import shards_in
from simulation import clock
from support.planning import LOCATION, model, split_of, state

POLICY = Rebalancing(threshold=0.25, min_samples=100, cooldown_seconds=60)


def in_virtual_time(test):
    return wraps(test)(lambda **fixtures: clock.run(test(**fixtures)))


class Cluster:
    """The fake shards and coordinator, which are also the loop's `Ports`.

    Each keyword names a shard and gives its memory in MiB.
    """

    def __init__(self, profile=None, **memories):
        self.profile = profile or model()
        self.states = {name: state(name, mib) for name, mib in memories.items()}
        members = tuple(Member(name=name, address=name) for name in memories)
        self.desired = DesiredState(model=LOCATION, members=members, rebalancing=POLICY)
        self.coordinator = CoordinatorState(
            phase="Idle", epoch=0, directive=None, plan=None, changing_to=None, problem=None
        )
        self.surveys, self.delay = [], lambda one, other: 0.0
        self.loop, self.saved, self.obedient = ControlLoop(self), [], True

    def want(self, **changes):
        self.desired = self.desired.model_copy(update=changes)

    def member(self, name, **changes):
        others = {member.name: member for member in self.desired.members}
        others[name] = others.get(name, Member(name=name, address=name)).model_copy(update=changes)
        self.want(members=tuple(others.values()))

    def coordinator_is(self, **changes):
        self.coordinator = self.coordinator.model_copy(update=changes)

    def lose(self, name):
        del self.states[name]
        self.want(
            members=tuple(member for member in self.desired.members if member.name != name), complete=False
        )
        self.coordinator_is(phase="Interrupted")

    @property
    def split(self):
        return split_of(self.coordinator.plan)

    async def settle(self):
        """Ticks often enough for any change to end, and returns the last report."""
        return [await self.loop.tick(self.desired) for _ in range(5)][-1]

    async def serve(self, seconds, steps, **slowdowns):
        """Ticks every ten seconds, with so many steps timed in between."""
        for _ in range(seconds // 10):
            await asyncio.sleep(10)
            samples = steps + max((timing.samples for timing in self.coordinator.timings.values()), default=0)
            self.coordinator_is(
                timings={
                    stage.leader.name: StageTiming(
                        samples=samples, seconds_per_layer=slowdowns.get(stage.leader.name, 1)
                    )
                    for stage in self.coordinator.plan.stages
                }
            )
            await self.loop.tick(self.desired)

    async def describe_shard(self, address):
        if address not in self.states:
            raise LayerlineError(UNREACHABLE, "no answer")
        return self.states[address]

    async def describe_coordinator(self):
        return self.coordinator

    async def survey(self, origin, addresses):
        self.surveys.append((origin, addresses))
        return Survey(links={other: Link(delay_seconds=self.delay(origin, other)) for other in addresses})

    async def open_model(self, location):
        return self.profile

    async def save(self, decision):
        self.saved.append(decision)

    async def apply(self, directive):
        assert self.saved[-1].directive == directive, "applied before it was saved"
        self.coordinator_is(directive=directive)
        if self.obedient and all(shard.name in self.states for shard in shards_in(directive.plan.stages)):
            self.coordinator_is(phase="Serving", plan=directive.plan, timings={})


async def ready(*arguments, **memories):
    """Returns a cluster that serves its first plan."""
    cluster = Cluster(*arguments, **memories)
    assert (await cluster.settle()).phase == "Ready"
    return cluster
