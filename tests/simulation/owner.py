"""Owns the pods as the operator and the kubelets do, and ticks the real control loop."""

import asyncio
from dataclasses import dataclass

from layerline.control.decision import Decision
from layerline.control.desired_state import DesiredState, Member
from layerline.control.loop import ControlLoop
from layerline.control.report import Report
from layerline.protocol.plan import LayerRange
from simulation.clock import later, now
from simulation.shard import Ram, Shard

TICK_SECONDS = 1.0
GRACE_SECONDS = 30.0
WRITE_OFF_SECONDS = 15.0


@dataclass
class Group:
    name: str
    count: int
    memory: int
    spares: int = 0
    speed: float = 1.0
    pin: LayerRange | None = None


@dataclass(eq=False)
class Pod:
    name: str
    group: Group
    node: str
    ram: Ram
    shard: Shard | None = None  # None until its container first starts
    leaving: bool = False
    slowdown: float = 1.0
    oom_kills: int = 0
    heard_at: float = 0.0

    @property
    def running(self):
        return self.shard is not None and self.shard.alive and not self.shard.silent


class Owner:
    def __init__(self, world):
        self._world, self._setup = world, world.setup
        self.pods = []
        self.nodes = [f"node-{number}" for number in range(self._setup.nodes)]
        self.limits = self._setup.limits
        self.release = world.releases["0"]
        self.paused = self.asleep = False
        self.attempt = ""
        self.creating = True  # False while the cluster has no room for new pods
        self.report = Report("Pending")
        self._created = 0
        self._shared = Ram("host", self._setup.shared_memory) if self._setup.shared_memory else None
        self.loop = self._task = None
        self.restart(after=0)

    def restart(self, after):
        """Kills the loop wherever it is. The next one has only what was saved."""
        if self._task:
            self._task.cancel()
        self.report = Report("Pending")
        self._task = self._world.spawn(self._run(after))

    def kill(self, pod, restart_after):
        pod.shard.kill()
        later(restart_after, self._start, pod)

    def delete(self, pod):
        self.pods.remove(pod)
        if pod.shard:
            pod.shard.kill()

    def drain(self, pod):
        async def stop():
            deadline = now() + GRACE_SECONDS
            while (
                pod.shard and pod.shard.alive and (pod.shard.needed or pod.shard.silent) and now() < deadline
            ):
                pod.shard.stopping = True
                await asyncio.sleep(0.25)
            if pod in self.pods:
                self.delete(pod)

        pod.leaving = True
        self._world.spawn(stop())

    def staying(self, group=None):
        return [pod for pod in self.pods if not pod.leaving and group in (None, pod.group)]

    @property
    def intent(self):
        return repr(
            ([(group.count, group.pin) for group in self._setup.groups], self.limits, self.release.number)
        )

    async def _run(self, after):
        await asyncio.sleep(after)
        saved = self._world.saved
        self.loop = ControlLoop(self._world, Decision.model_validate_json(saved) if saved else None)
        for pod in self.pods:
            pod.heard_at = now()
        while True:
            self.report = await self.loop.tick(self._goal())
            self._world.note_report(self.report)
            self._reconcile()
            await asyncio.sleep(TICK_SECONDS)

    def _goal(self):
        groups = self._setup.groups
        members = tuple(
            Member(
                name=pod.name,
                address=pod.shard and pod.name,
                group=pod.group.name,
                node=pod.node,
                pin=pod.group.pin,
                leaving=pod.leaving,
                oom_kills=pod.oom_kills,
            )
            for pod in self.pods
        )
        return DesiredState(
            model=self.release.location,
            upgrades=self._setup.upgrades,
            paused=self.paused,
            asleep=self.asleep,
            attempt=self.attempt,
            members=members,
            spares={group.name: group.spares for group in groups},
            limits=self.limits,
            patience=self._setup.patience,
            rebalancing=self._setup.rebalancing,
            intent=self.intent,
            complete=all(len(self.staying(group)) == group.count + group.spares for group in groups),
        )

    def _reconcile(self):
        for pod in list(self.pods):
            if pod.name in self.report.shards or not (pod.shard and pod.shard.silent):
                pod.heard_at = now()
            elif now() - pod.heard_at > WRITE_OFF_SECONDS:
                self.delete(pod)
        if self.asleep:
            for pod in self.staying() if self.report.asleep else ():
                self.drain(pod)
            self.asleep = not self._world.served.engine.handles
            return
        for group in self._setup.groups:
            missing = group.count + group.spares - len(self.staying(group))
            for _ in range(missing * self.creating):
                self._create(group)
            if missing < 0 and not self.report.busy and self.staying() == self.pods:
                self.drain(self.staying(group)[-1])

    def _create(self, group):
        self._created += 1
        name = f"{group.name}-{self._created}"
        node = min(self.nodes, key=lambda node: sum(pod.node == node for pod in self.pods))
        self.pods.append(Pod(name, group, node, self._shared or Ram(name, group.memory)))
        later(self._world.random.uniform(0.5, 6), self._start, self.pods[-1])

    def _start(self, pod):
        if pod in self.pods and pod.node not in self.nodes:
            self.delete(pod)
        elif pod in self.pods and not pod.leaving:
            pod.shard = self._world.network.hosts[pod.name] = Shard(self._world, pod)
