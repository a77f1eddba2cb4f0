"""One cluster: an owner with its loop, a coordinator, shards and clients, and what must hold of them."""

import asyncio
import random
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from types import SimpleNamespace

from layerline.control.desired_state import Rebalancing
from layerline.errors import MODEL_REPLACED, LayerlineError
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import Limits
from layerline.protocol.directive import Timeouts, UpgradePolicy
from layerline.protocol.links import Link as Reading
from layerline.protocol.links import Survey
from layerline.protocol.plan import PAGE_TOKENS, shards_in
from layerline.protocol.proto.layerline_pb2 import Generation, Sampling
from layerline.protocol.shard_requests import Caller
from layerline_coordinator.serving.revision_manager import RevisionManager
from simulation import clock, model
from simulation.link import Link
from simulation.network import LATENCY, Host, Network
from simulation.owner import Group, Owner

_RESTARTED = "CoordinatorRestarted"
_SETTLING_SECONDS = 600
# The first two pass for the choices of one request.
_CALLERS = [{"request_id": 1}, {"request_id": 1}, {"client": "b"}, {"client": "b", "cache_salt": "x"}, {}]


@dataclass
class Setup:
    groups: list[Group]
    profile: ModelProfile = field(default_factory=lambda: model.profile(8, 128, 64 << 10))
    limits: Limits = field(default_factory=lambda: Limits(step_tokens=32))
    nodes: int = 3
    shared_memory: int | None = None  # of one host that all shards run on, as in local mode
    patience: Timeouts = field(default_factory=Timeouts)
    upgrades: UpgradePolicy = field(default_factory=lambda: UpgradePolicy(progress_deadline_seconds=30))
    rebalancing: Rebalancing = field(default_factory=lambda: Rebalancing(min_samples=20, cooldown_seconds=5))


def simulate(setup, story, seed=0):
    """Runs `story(world)` from the first Ready. A failed check anywhere ends it, and is raised."""

    async def main():
        world = World(setup, seed)

        async def tell():
            await world.until_ready()
            result = await story(world)
            if not world.outcome.done():
                world.outcome.set_result(result)

        world.spawn(tell())
        try:
            return await world.outcome
        finally:
            world.outcome.cancel()

    return clock.run(main())


async def _check(served, _):
    with closing(served.engine.submit(Generation(tokens=[1, 2], max_tokens=1))) as ticket:
        try:
            await ticket.next()
        except LayerlineError as error:
            raise LayerlineError("CheckFailed", str(error)) from None


class World:
    """It is also the control loop's `Ports`."""

    def __init__(self, setup, seed):
        self.setup, self.random = setup, random.Random(seed)
        self.releases = {"0": model.Release(0, setup.profile)}  # by revision
        self.outcome = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self._fail(context.get("exception") or AssertionError(context["message"]))
        )
        self.network, self.saved, self._remembered = Network(), None, None
        self.lineup, self._applying = self.new_lineup(), asyncio.Lock()
        self.offline, self.disk_seconds = set(), 0.05  # revisions with no source; to load a staged layer
        self.answers = []  # of (when it was asked, when its first token came, its revision)
        self.teams = {}  # by their doors
        self.log = []  # of (time, what happened)
        self.loads, self.reloads, self.notices = [], [], []
        self.saves = self.rebuilding_steps = self.tokens = 0
        self.longest_gap = 0.0
        self._tasks, self._clients, self._asking = set(), [], False
        self._sent = {}  # by key and salt: how often each first page was asked for
        self._promises = {}  # by revision: an intent, and the context that was promised under it
        self.owner = Owner(self)

    def spawn(self, coroutine):
        def done(task):
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._fail(task.exception())

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    def say(self, what):
        self.log.append((round(clock.now(), 3), what))

    def _fail(self, error):
        if not self.outcome.done():
            error.add_note("\n".join(f"{time:9.3f} {what}" for time, what in self.log[-40:]))
            self.outcome.set_exception(error)

    @property
    def state(self):
        return self.lineup.describe()

    @property
    def served(self):
        return self.lineup.accepting

    def publish(self, profile=None, flaw=""):
        """Edits the model."""
        release = model.Release(len(self.releases), profile or self.setup.profile, flaw)
        self.releases[release.location.revision] = self.owner.release = release
        self.say(f"publish {release.number}: {len(release.profile.layers)} layers {flaw}")
        return release.location.revision

    @property
    def stages(self):
        """The pods that serve, in the ring's order."""
        plan = self.state.plan or self.state.directive.plan
        return [pod for shard in shards_in(plan.stages) for pod in self.owner.pods if pod.name == shard.name]

    async def describe_shard(self, address):
        return await Link(self.network, Host("operator"), address).describe(Caller(), 3.0)

    async def describe_coordinator(self):
        await asyncio.sleep(LATENCY)
        return self.state

    async def survey(self, origin, addresses):
        """As noisy as a real one."""
        await asyncio.sleep(10 * LATENCY)
        noise = random.Random(f"{origin} {clock.now()}")
        return Survey(links={a: Reading(delay_seconds=LATENCY * noise.uniform(1, 2)) for a in addresses})

    async def open_model(self, location):
        return (await self._open(location)).profile

    async def save(self, decision):
        self.saved, self.saves = decision.model_dump_json(), self.saves + 1
        revision = decision.target.model.revision
        if decision.intent != self._promises.get(revision, (None,))[0]:
            # Until the user's change is made, a recovery may keep either the old context or the new.
            plans = [plan for plan in (decision.target, self.state.plan) if plan]
            self._promises = {revision: (decision.intent, min(plan.sizing.context for plan in plans))}
        await asyncio.sleep(0.05)

    async def apply(self, directive):
        revision = directive.plan.model.revision
        for plan in (directive.plan, *directive.standbys):
            layers = [layer for stage in plan.stages for layer in stage.layers.indices]
            count = len(self.releases[revision].profile.layers)
            assert layers == list(range(count)), "the layers are not covered once"
            assert plan.sizing.context >= self._promises[revision][1], "the context dropped"
        await asyncio.sleep(LATENCY)
        stages = " ".join(f"{stage.display_name}:{stage.layers}" for stage in directive.plan.stages)
        upgrade = directive.upgrade and (
            directive.upgrade.directive.plan.split,
            bool(directive.upgrade.sharing),
        )
        self.say(f"apply {revision} {stages}, {directive.plan.sizing}, {directive.vacate} {upgrade}")
        await asyncio.shield(self.spawn(self._apply(directive)))

    async def _apply(self, directive):
        async with self._applying:
            try:
                await self.lineup.apply(directive)
            except LayerlineError as refusal:
                self.say(f"refused: {refusal}")

    def new_lineup(self, host="coordinator"):
        def remember(directive):
            self._remembered = directive

        return RevisionManager(self._open, partial(Link, self.network, Host(host)), _check, remember)

    async def _open(self, location):
        release = self.releases[location.revision]
        if location.revision in self.offline and not any(
            s.model.revision == location.revision for s in self.lineup.all
        ):
            raise LayerlineError("SourceUnavailable", "the source does not answer")
        if release.flaw == "unsupported":
            raise LayerlineError("UnsupportedModel", "its architecture is unknown")
        tokenizer = SimpleNamespace(stop_ids={model.STOP_TOKEN})
        return SimpleNamespace(
            name=location.name, revision=location.revision, profile=release.profile, tokenizer=tokenizer
        )

    async def replace_coordinator(self):
        """With a blank one."""
        old, self.lineup = self.lineup, self.new_lineup()
        await old.close(LayerlineError(_RESTARTED, ""))

    async def restart_coordinator(self):
        """It rejoins under its last directive, and the clients ask again."""
        async with self._applying:
            old, self.lineup = self.lineup, self.new_lineup()
            engines = [served.engine for served in old.all]
            tickets = [ticket for engine in engines for _, ticket in engine.take_all()]
            restarted = LayerlineError(_RESTARTED, "")
            await self.lineup.apply(self._remembered)
            await old.close(restarted)
            for ticket in tickets:
                ticket.put(restarted)

    def note_report(self, report):
        self.notices += report.events
        for notice in report.events:
            self.say(notice.message)
        if self.state.phase == "Serving" and not self.state.changing_to:
            scheduler = self.lineup.all[0].engine.scheduler
            assert scheduler.in_flight or not scheduler.running, "requests run, but no step is in flight"
        problem = report.problem
        assert not problem or problem.reason != "InternalError", problem.message

    def note_load(self, shard, layer, again):
        self.loads.append((shard.name, layer))
        if again:
            self.reloads.append((shard.name, layer))

    async def until(self, condition, what):
        deadline = clock.now() + _SETTLING_SECONDS
        while not condition():
            assert clock.now() < deadline, (
                f"it never {what}: {self.owner.report.problem}, {self.state.problem}"
            )
            await asyncio.sleep(0.25)

    async def until_ready(self):
        await self.until_report(lambda report: report.phase == "Ready", "settles")

    async def until_report(self, condition, what):
        """By a report that was begun after this call."""
        for _ in range(2):
            await self.until(lambda seen=self.owner.report: self.owner.report is not seen, "ticks")
        await self.until(lambda: condition(self.owner.report), what)

    async def ask(self, prompt, most, seed=0, hang_up_after=None, **caller):
        """Starts again on the terms of `Completion`, or after a restart as a client would."""
        heard, finished, heard_at, revision, asked_at = [], False, None, None, clock.now()
        while not finished:
            if revision != self.served.model.revision:
                revision, heard = self.served.model.revision, []
                expected = model.answer(self.releases[revision], prompt, seed, most)
            request = Generation(
                tokens=prompt + heard, max_tokens=most - len(heard), sampling=Sampling(seed=seed), **caller
            )
            scope = request.client, request.cache_salt
            self._sent.setdefault(scope, Counter())[tuple((prompt + expected)[:PAGE_TOKENS])] += 1
            ticket, begun = self.served.engine.submit(request), False
            try:
                while not finished and len(heard) != hang_up_after:
                    token, begun = await ticket.next(), True
                    heard.append(token.id)
                    assert heard == expected[: len(heard)], "a token is wrong, lost or repeated"
                    assert not token.cached or self._sent[scope][tuple(request.tokens[:PAGE_TOKENS])] > 1, (
                        "a page of another key or salt is used"
                    )
                    finished = bool(token.finish_reason)
                    if heard_at is None:
                        self.answers.append((asked_at, clock.now(), revision))
                    self.longest_gap = max(self.longest_gap, clock.now() - (heard_at or clock.now()))
                    self.tokens, heard_at = self.tokens + 1, clock.now()
                if not finished:
                    return await asyncio.sleep(self.random.random())  # so that it leaves in mid-step
            except LayerlineError as error:
                if error.reason != _RESTARTED and (error.reason != MODEL_REPLACED or begun):
                    raise
            finally:
                ticket.close()
        assert heard == expected, "an answer ends early"
        return None

    def start_clients(self, count, longest=45):
        async def client(choices, caller):
            while self._asking:
                prompt = choices.choices(range(model.VOCABULARY), k=choices.randint(1, longest))
                shared = choices.choice([0, len(prompt), choices.randint(0, len(prompt))])
                prompt[:shared] = choices.choice(openings)[:shared]
                hang_up_after = choices.randrange(10) if choices.random() < 0.2 else None
                most, seed = choices.randint(1, longest), choices.getrandbits(60)
                await self.ask(prompt, most, seed, hang_up_after, **caller)
                await asyncio.sleep(choices.expovariate(2))

        openings = [range(first, first + longest) for first in (1, 2)]
        self._asking = True
        for _, caller in zip(range(count), cycle(_CALLERS)):
            self._clients.append(self.spawn(client(random.Random(self.random.random()), caller)))

    async def stop_clients(self):
        self._asking = False
        await self.until(lambda: all(client.done() for client in self._clients), "answers every request")

    async def check_calm(self):
        """Once it is Ready nothing more changes, and nothing is left over."""
        before = self.state.plan, self.state.epoch, self.saves
        await self.ask([1, 2, 3], 3)
        await asyncio.sleep(6)
        assert (self.state.plan, self.state.epoch, self.saves) == before, "the plan changes after Ready"
        assert not self.owner.report.busy
        plan, pages = self.state.plan, self.served.engine.scheduler.pages
        assert pages.num_free == pages.size == plan.sizing.pages, "pages leak in the page table"
        for pod in self.owner.pods:
            layers = plan.layers_of(pod.name)
            wanted = [(plan.model.revision, layer) for layer in (layers.indices if layers else ())]
            assert pod.shard.layers == wanted, f"{pod.name} has stray layers"
            caches = (cache for held in pod.shard.models.values() for cache in held.kv.values())
            assert all(cache.keys() <= pages.cached for cache in caches), f"pages leak on {pod.name}"
            assert pod.shard.describe(Caller()).phase == ("Serving" if layers else "Standby")
