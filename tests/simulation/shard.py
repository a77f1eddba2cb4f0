"""One fake shard process. It takes and refuses orders as `layerline_shard.server.worker` does."""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from layerline.errors import LINK_FAILED, SHARD_BUSY, SHARD_LOST, STALE_ORDER, LayerlineError
from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto.layerline_pb2 import Step, StepResult
from layerline.protocol.shard_requests import RendezvousAddress
from layerline.protocol.shard_state import Capabilities, LoadedLayers, Memory, Progress, ShardState
from simulation.clock import later, now
from simulation.model import LAYER_BYTES, MIB, Release
from simulation.network import Host, Wire
from simulation.stage import effort, run_step
from simulation.team import Team

LAYER_SECONDS = 0.04
LOAD_SECONDS = 0.3
COPY_SECONDS = 0.004  # for one page of one layer
WORKSPACE_BYTES = 24 * MIB
KERNEL_BYTES = 24 * MIB  # what the system takes of a limit
_ABANDONED_SECONDS = 4.0


@dataclass
class Ram:
    name: str
    limit: int
    users: list = field(default_factory=list)

    @property
    def free(self):
        return self.limit - sum(user.process + user.held for user in self.users if user.alive)


@dataclass
class _Stage:
    epoch: int
    layers: range
    next: Wire | None = None
    attached: object = None
    team: Team | None = None

    def leave_team(self):
        if self.team:
            self.team.is_cut = True


@dataclass
class _Held:
    """Of one revision."""

    release: Release
    rank: int = 0
    kv: dict = field(default_factory=dict)
    pages: int = 0
    ends: set = field(default_factory=set)  # of "embedding" and "head"
    stage: _Stage | None = None

    @property
    def bytes(self):
        model = self.release.profile
        layer = LAYER_BYTES + self.pages * PAGE_TOKENS * model.layers[0].kv_bytes_per_token
        ends = min(len(self.ends), 1 if model.tied else 2) * model.embedding_bytes
        return len(self.kv) * layer + ends + WORKSPACE_BYTES * bool(self.kv)

    def ends_of(self, layers):
        ends = {"embedding": 0, "head": len(self.release.profile.layers) - 1}
        return {end for end, layer in ends.items() if layer in layers}


class Shard(Host):
    def __init__(self, world, pod):
        super().__init__(pod.name)
        self._world, self._pod = world, pod
        self.incarnation = f"{world.random.getrandbits(48):x}"
        self.process = 50 * MIB + world.random.randrange(2 * MIB)
        self.stopping = False
        self.models, self.held = {}, 0
        self._staged, self._progress = set(), 0
        self._coordinator, self._epoch, self._heard_at = "", 0, -math.inf
        self._standing_by = self._loading = False
        self._ordering, self._tasks = asyncio.Lock(), []
        self._steps = deque()
        self._ran = set()  # its revision and layers in the last ring that it joined
        self._capabilities = Capabilities(
            device="cpu",
            backend="native",
            instruction_set="none",
            gpus=(),
            core_pool=pod.name,
            cores=2,
            threads=2,
            bytes_per_second=pod.group.speed * LAYER_BYTES / LAYER_SECONDS,
            macs_per_second=1e12,
        )
        pod.ram.users.append(self)

    @property
    def layers(self):
        return sorted((revision, layer) for revision, model in self.models.items() for layer in model.kv)

    @property
    def _stages(self):
        return [model.stage for model in self.models.values() if model.stage]

    @property
    def needed(self):
        return bool(self.layers) and now() - self._heard_at < _ABANDONED_SECONDS

    def kill(self):
        self.alive = False
        for task in self._tasks:
            task.cancel()
        self._world.network.changed()

    def describe(self, caller):
        if caller.coordinator:
            self._heard_at = now()
        ram, idle = self._pod.ram, "Loaded" if self.layers else "Standby" if self._standing_by else "Empty"
        return ShardState(
            incarnation=self.incarnation,
            capabilities=self._capabilities,
            memory=Memory(
                pool=ram.name, limit=ram.limit, free=ram.free, process=self.process, held=self.held
            ),
            coordinator=self._coordinator,
            epoch=self._epoch,
            phase="Serving" if self._stages else "Loading" if self._loading else idle,
            stopping=self.stopping,
            holdings=[LoadedLayers(revision=r, layers=sorted(m.kv)) for r, m in self.models.items() if m.kv],
            progress=Progress(done=self._progress),
            fetched_bytes=0,
            refetched_bytes=0,
        )

    def obey(self, action, order, reply):
        async def carry_out():
            try:
                if any(s.attached and s.attached.coordinator != order.coordinator for s in self._stages):
                    raise LayerlineError(SHARD_BUSY, "this shard is serving another coordinator")
                rival = order.epoch == self._epoch and order.coordinator != self._coordinator
                self._require(order.epoch >= self._epoch and not rival, f"epoch {order.epoch} is over")
                self._coordinator, self._epoch, self._heard_at = order.coordinator, order.epoch, now()
                async with self._ordering:
                    self._require(order.epoch == self._epoch, "the epoch ended while this order waited")
                    outcome = await action(self, order, reply.awaited)
                reply(outcome)
            except LayerlineError as refusal:
                reply(refusal)

        self._tasks = [*(task for task in self._tasks if not task.done()), self._world.spawn(carry_out())]

    def stage(self, order, reply):
        async def carry_out():
            try:
                for layer in order.layers.indices:
                    await self._fetch(order.model.revision, layer, reply.awaited)
                    self._staged.add((order.model.revision, layer))
                reply()
            except LayerlineError as refusal:
                reply(refusal)

        self._tasks.append(self._world.spawn(carry_out()))

    async def load(self, order, awaited):
        if order.revision in self.models and self.models[order.revision].rank != order.rank:
            self._switch(self.models.pop(order.revision), None)
            self._ran = set()
        model = self.models.setdefault(
            order.revision, _Held(self._world.releases[order.revision], order.rank)
        )
        self._resize(model, order.pages)
        try:
            for layer in [layer for layer in order.layers.indices if layer not in model.kv]:
                self._loading = True
                await self._fetch(order.revision, layer, lambda: order.epoch == self._epoch and awaited())
                if model.release.flaw == "kills":
                    self._world.owner.kill(self._pod, restart_after=1)
                    await asyncio.sleep(0)
                self._world.note_load(self, layer, again=(order.revision, layer) in self._ran)
                model.kv[layer] = {}
                self._account()
        finally:
            self._loading = False
        model.ends |= model.ends_of(order.layers.indices)
        self._account()

    async def release(self, order, _):
        for revision in [r for r in self.models if r not in (order.revision, *order.beside)]:
            self._switch(self.models.pop(revision), None)
        if model := self.models.get(order.revision):
            kept = [layer for layers in order.keep for layer in layers.indices]
            if model.stage and not all(layer in kept for layer in model.stage.layers):
                self._switch(model, None)
            model.kv = {layer: cache for layer, cache in model.kv.items() if layer in kept}
            model.ends &= model.ends_of(kept)
            self._resize(model, order.pages)
        self._account()

    async def listen(self, order, _):
        return RendezvousAddress(port=0, key=f"{self.incarnation} {order.epoch}")

    async def activate(self, order, _):
        if order.layers is None:
            if order.revision in self.models:
                self._switch(self.models[order.revision], None)
            self._standing_by, self._ran = True, set()
            return
        stage = _Stage(order.epoch, order.layers.indices)
        model = self._holding(order.revision, stage.layers)
        self._require(model.ends >= model.ends_of(stage.layers), "the embedding or the head is not loaded")
        self._require(model.rank == (order.team.rank if order.team else 0), "it holds another rank's part")
        if order.team:
            stage.team = await self._meet(order, model)
        if order.next_address:
            network, patience = self._world.network, order.detection_seconds
            try:
                await network.call(self, order.next_address, lambda _, reply: reply(), patience)
            except LayerlineError:
                raise LayerlineError(LINK_FAILED, "cannot reach the next shard") from None
            stage.next = Wire(network, self, order.next_address, patience, partial(self._link_broke, stage))
        self._switch(model, stage)
        self._ran = {(order.revision, layer) for layer in stage.layers}

    async def _meet(self, order, model):
        if model.stage:
            model.stage.leave_team()
        doors, deadline = order.team.doors, now() + order.detection_seconds
        team = Team(self._world.network, len(doors), 3 * order.detection_seconds)
        team = self._world.teams.setdefault(doors, team)
        team.ranks[model.rank] = self, model
        while not team.in_touch:
            if now() > deadline:
                team.is_cut = True
                raise LayerlineError(SHARD_LOST, "the ranks of a team cannot connect to each other")
            await self._work(0.01)
        return team

    async def pull(self, order, _):
        model = self._holding(order.revision, order.layers)
        assert max(order.pages) < model.pages, "a copied page is outside the pool"
        for layer in order.layers:
            read = partial(Shard._read_pages, order=order, layer=layer, rank=model.rank)
            pages = await self._world.network.call(self, order.source_address, read)
            await self._work(COPY_SECONDS * len(pages))
            self._require(order.epoch == self._epoch, "the copy was called off")
            model.kv[layer].update(pages)

    def attach(self, epoch, attachment, reply):
        if model := self._model_at(epoch):
            model.stage.attached, attachment.coordinator = attachment, self._coordinator
            reply()
        else:
            reply(LayerlineError(STALE_ORDER, f"this shard is no stage of epoch {epoch}"))

    def detach(self, attachment):
        for stage in self._stages:
            if stage.attached is attachment:
                stage.attached = None
                stage.leave_team()
        attachment.hang_up()

    def take_step(self, step, refuse):
        self._steps.append((step, refuse))
        if len(self._steps) == 1:
            self._begin_step()

    def _begin_step(self):
        step = self._steps[0][0]
        model = self._model_at(step.epoch)
        layers = len(model.stage.layers) if model and step.chunks else 0
        later(layers * self._layer_seconds * effort(step), self._finish_step)

    def _finish_step(self):
        if not self.alive:
            return
        model = self._model_at(self._steps[0][0].epoch)
        if self.silent or (model and model.stage.team and model.stage.team.must_wait()):
            later(0.5, self._finish_step)
            return
        step, refuse = self._steps.popleft()
        if self._steps:
            self._begin_step()
        if not model:
            refuse()
            return
        self._world.rebuilding_steps += bool(step.stop_layer)
        stage = model.stage
        try:
            outcome = self._run(step, model)
        except AssertionError as error:  # no fault if the coordinator has given this step up
            outcome = StepResult(id=step.id, error=str(error))
        if isinstance(outcome, StepResult):
            self._answer(stage, outcome)
        else:
            refuse = partial(stage.next.send, self._link_broke, stage)
            stage.next.send(stage.next.far.take_step, outcome, refuse)

    def _run(self, step, model):
        layers, team, seconds = model.stage.layers, model.stage.team, self._layer_seconds
        if not team:
            return run_step(step, layers, model.release, model.kv, model.pages, seconds)
        assert not model.rank, "a step is sent to a rank that does not lead"
        if team.is_cut:
            return StepResult(error="it lost another rank of its team")
        first, *others = (
            run_step(
                Step.FromString(step.SerializeToString()), layers, part.release, part.kv, part.pages, seconds
            )
            for _, part in team.ranks
        )
        assert all(other == first for other in others), "the ranks' KV differs"
        return first

    @property
    def _layer_seconds(self):
        return LAYER_SECONDS * self._pod.slowdown / self._pod.group.speed

    def _answer(self, stage, result):
        if stage.attached:
            stage.attached.answer(result)

    def _link_broke(self, stage):
        self._answer(stage, StepResult(error="the link to the next shard broke"))

    def _read_pages(self, reply, order, layer, rank):
        if (order.revision, layer) in self.layers:
            assert self.models[order.revision].rank == rank or not reply.awaited(), "KV goes to another rank"
            cache = self.models[order.revision].kv[layer]
            reply({page: list(cache.get(page, ())) for page in order.pages})
        else:
            reply(LayerlineError(STALE_ORDER, "this shard has not loaded those layers"))

    def _model_at(self, epoch):
        return next((m for m in self.models.values() if m.stage and m.stage.epoch == epoch), None)

    def _switch(self, model, stage):
        old, model.stage, self._standing_by = model.stage, stage, False
        if old:
            old.leave_team()
        if old and old.attached:
            old.attached.hang_up()
            old.attached = None
        if old and old.next:
            old.next.close()

    def _resize(self, model, pages):
        model.pages = pages
        model.kv = {
            layer: {n: keys for n, keys in cache.items() if n < pages} for layer, cache in model.kv.items()
        }
        self._account()

    def _account(self):
        before, self.held = self.held, sum(model.bytes for model in self.models.values())
        assert self.held <= before or self._pod.ram.free >= KERNEL_BYTES, f"{self.name} is over its memory"

    async def _fetch(self, revision, layer, wanted):
        flaw = self._world.releases[revision].flaw
        await self._work(self._world.disk_seconds if (revision, layer) in self._staged else LOAD_SECONDS)
        while flaw == "stalls" and wanted():
            await self._work(LOAD_SECONDS)
        self._require(wanted(), "it was called off")
        if flaw == "unreadable":
            raise LayerlineError("ModelChanged", "the file was overwritten")
        self._progress += 1

    async def _work(self, seconds):
        await asyncio.sleep(seconds)
        while self.silent:
            await asyncio.sleep(0.5)

    def _holding(self, revision, layers):
        model = self.models.get(revision)
        self._require(model and all(i in model.kv for i in layers), "this shard has not loaded those layers")
        return model

    def _require(self, condition, otherwise):
        if not condition:
            raise LayerlineError(STALE_ORDER, otherwise)
