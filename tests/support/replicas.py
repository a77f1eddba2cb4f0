"""A real coordinator process over real shards, driven by the real control loop as the operator drives it."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import httpx

from layerline.control.desired_state import DesiredState, Member
from layerline.control.loop import ControlLoop
from layerline.planner.candidate import Limits
from layerline.rpc.clients import CoordinatorClient, describe_shard
from support.processes import eventually, free_port, started


@dataclass
class Replica:
    """One coordinator process with its shards, and the control loop that drives them."""

    url: str
    address: str
    client: CoordinatorClient
    members: tuple
    sources: list = field(default_factory=list)

    def __post_init__(self):
        self.survey = self.client.survey_from
        self.loop = ControlLoop(self)
        self.open_model, self.apply = self.client.open_model, self.client.apply
        self.describe_shard, self.describe_coordinator = describe_shard, self.client.describe
        self.http = httpx.AsyncClient(base_url=self.url, timeout=120, trust_env=False)
        self.reports = []

    async def save(self, decision):
        pass

    async def converge(self, location, until=lambda report: report.phase in ("Ready", "Failed"), **options):
        self.sources.append(location)
        options = {
            "members": self.members,
            "limits": Limits(context=512),
            "intent": location.revision,
        } | options
        goal = DesiredState(model=location, sources=self.sources, **options)
        async with asyncio.timeout(120):
            while True:
                self.reports.append(report := await self.loop.tick(goal))
                if until(report):
                    return report
                await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def replica_over(addresses):
    port, control = free_port(), free_port()
    with started("coordinator", "--host", "127.0.0.1", "--port", port, "--control-port", control) as process:
        await asyncio.to_thread(eventually, lambda: "listening on" in process.log())
        members = tuple(Member(name=f"shard-{i}", address=address) for i, address in enumerate(addresses))
        address = f"127.0.0.1:{control}"
        replica = Replica(f"http://127.0.0.1:{port}", address, CoordinatorClient(address), members)
        replica.process = process
        try:
            yield replica
        finally:
            await replica.http.aclose()
            await replica.client.close()
