"""One fake shard process. It takes and refuses orders as `layerline_shard.worker` does."""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from layerline.errors import LINK_FAILED, SHARD_BUSY, STALE_ORDER, LayerlineError
from layerline.plan import PAGE_TOKENS
from layerline.proto.layerline_pb2 import StepResult
from layerline.states import Capabilities, Holding, Memory, Progress, ShardState
from simulation.clock import later, now
from simulation.model import LAYER_BYTES, MIB
from simulation.network import Host, Wire
from simulation.stage import run_step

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


class Shard(Host):
    def __init__(self, world, pod):
        super().__init__(pod.name)
        self._world, self._pod, self._profile = world, pod, world.profile
        self.incarnation = f"{world.random.getrandbits(48):x}"
        self.process = 50 * MIB + world.random.randrange(2 * MIB)
        self.stopping = False
        self.kv, self.pages, self.held = {}, 0, 0
        self.stage = None
        self._ends = set()  # of "embedding" and "head"
        self._coordinator, self._epoch, self._heard_at = "", 0, -math.inf
        self._attached = None
        self._standing_by = self._loading = False
        self._ordering, self._tasks = asyncio.Lock(), []
        self._steps = deque()
        self._ran = range(0)  # its layers in the last ring that it joined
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
    def needed(self):
        return bool(self.kv) and now() - self._heard_at < _ABANDONED_SECONDS

    def kill(self):
        self.alive = False
        for task in self._tasks:
            task.cancel()
        self._world.network.changed()

    def describe(self, caller):
        if caller.coordinator:
            self._heard_at = now()
        ram, idle = self._pod.ram, "Loaded" if self.kv else "Standby" if self._standing_by else "Empty"
        return ShardState(
            incarnation=self.incarnation,
            capabilities=self._capabilities,
            memory=Memory(
                pool=ram.name, limit=ram.limit, free=ram.free, process=self.process, held=self.held
            ),
            coordinator=self._coordinator,
            epoch=self._epoch,
            phase="Serving" if self.stage else "Loading" if self._loading else idle,
            stopping=self.stopping,
            holdings=(Holding(revision="r", layers=tuple(sorted(self.kv))),) if self.kv else (),
            progress=Progress(),
            fetched_bytes=0,
            refetched_bytes=0,
        )

    def obey(self, action, order, reply):
        async def carry_out():
            try:
                if self._attached and self._attached.coordinator != order.coordinator:
                    raise LayerlineError(SHARD_BUSY, "this shard is serving another coordinator")
                rival = order.epoch == self._epoch and order.coordinator != self._coordinator
                self._require(order.epoch >= self._epoch and not rival, f"epoch {order.epoch} is over")
                self._coordinator, self._epoch, self._heard_at = order.coordinator, order.epoch, now()
                async with self._ordering:
                    self._require(order.epoch == self._epoch, "the epoch ended while this order waited")
                    await action(self, order, reply.awaited)
                reply()
            except LayerlineError as refusal:
                reply(refusal)

        self._tasks = [*(task for task in self._tasks if not task.done()), self._world.spawn(carry_out())]

    async def load(self, order, awaited):
        self._resize(order.pages)
        try:
            for layer in [layer for layer in order.layers.indices if layer not in self.kv]:
                self._loading = True
                await self._work(LOAD_SECONDS)
                self._require(order.epoch == self._epoch and awaited(), "the load was called off")
                self._world.note_load(self, layer, again=layer in self._ran)
                self.kv[layer] = {}
                self._account()
        finally:
            self._loading = False
        self._ends |= self._ends_of(order.layers.indices)
        self._account()

    async def release(self, order, _):
        kept = [layer for layers in order.keep for layer in layers.indices]
        if self.stage and not all(layer in kept for layer in self.stage.layers):
            self._switch(None)
        self.kv = {layer: cache for layer, cache in self.kv.items() if layer in kept}
        self._ends &= self._ends_of(kept)
        self._resize(order.pages)

    async def activate(self, order, _):
        if order.layers is None:
            self._switch(None)
            self._standing_by, self._ran = True, range(0)
            return
        stage = _Stage(order.epoch, order.layers.indices)
        self._require_layers(stage.layers)
        self._require(self._ends >= self._ends_of(stage.layers), "the embedding or the head is not loaded")
        if order.next_address:
            network, patience = self._world.network, order.detection_seconds
            try:
                await network.call(self, order.next_address, lambda _, reply: reply(), patience)
            except LayerlineError:
                raise LayerlineError(LINK_FAILED, "cannot reach the next shard") from None
            stage.next = Wire(network, self, order.next_address, patience, partial(self._link_broke, stage))
        self._switch(stage)
        self._ran = stage.layers

    async def pull(self, order, _):
        self._require_layers(order.layers)
        assert max(order.pages) < self.pages, "a copied page is outside the pool"
        for layer in order.layers:
            read = partial(Shard._read_pages, layer=layer, pages=order.pages)
            pages = await self._world.network.call(self, order.source_address, read)
            await self._work(COPY_SECONDS * len(pages))
            self._require(order.epoch == self._epoch, "the copy was called off")
            self.kv[layer].update(pages)

    def attach(self, epoch, attachment, reply):
        if self.stage and self.stage.epoch == epoch:
            self._attached, attachment.coordinator = attachment, self._coordinator
            reply()
        else:
            reply(LayerlineError(STALE_ORDER, f"this shard is no stage of epoch {epoch}"))

    def detach(self, attachment):
        if self._attached is attachment:
            self._attached = None
        attachment.hang_up()

    def take_step(self, step, refuse):
        self._steps.append((step, refuse))
        if len(self._steps) == 1:
            self._begin_step()

    def _begin_step(self):
        step = self._steps[0][0]
        layers = len(self.stage.layers) if self.stage and step.spans else 0
        later(layers * self._layer_seconds, self._finish_step)

    def _finish_step(self):
        if self.silent and self.alive:
            later(0.5, self._finish_step)
        if self.silent or not self.alive:
            return
        (step, refuse), stage = self._steps.popleft(), self.stage
        if self._steps:
            self._begin_step()
        if stage is None or stage.epoch != step.epoch:
            refuse()
            return
        self._world.rebuilding_steps += bool(step.stop_layer)
        layer_count = len(self._profile.layers)
        try:
            outcome = run_step(step, stage.layers, layer_count, self.kv, self.pages, self._layer_seconds)
        except AssertionError as error:  # no fault if the coordinator has given this step up
            outcome = StepResult(id=step.id, error=str(error))
        if isinstance(outcome, StepResult):
            self._answer(stage, outcome)
        else:
            refuse = partial(stage.next.send, self._link_broke, stage)
            stage.next.send(stage.next.far.take_step, outcome, refuse)

    @property
    def _layer_seconds(self):
        return LAYER_SECONDS * self._pod.slowdown / self._pod.group.speed

    def _answer(self, stage, result):
        if self._attached and stage is self.stage:
            self._attached.answer(result)

    def _link_broke(self, stage):
        self._answer(stage, StepResult(error="the link to the next shard broke"))

    def _read_pages(self, reply, layer, pages):
        if layer in self.kv:
            reply({page: list(self.kv[layer].get(page, ())) for page in pages})
        else:
            reply(LayerlineError(STALE_ORDER, "this shard has not loaded those layers"))

    def _switch(self, stage):
        old, self.stage, self._standing_by = self.stage, stage, False
        if self._attached:
            self.detach(self._attached)
        if old and old.next:
            old.next.close()

    def _resize(self, pages):
        self.pages = pages
        self.kv = {
            layer: {n: keys for n, keys in cache.items() if n < pages} for layer, cache in self.kv.items()
        }
        self._account()

    def _account(self):
        model, before = self._profile, self.held
        layer = LAYER_BYTES + self.pages * PAGE_TOKENS * model.layers[0].kv_bytes_per_token
        ends = min(len(self._ends), 1 if model.tied else 2) * model.embedding_bytes
        self.held = len(self.kv) * layer + ends + WORKSPACE_BYTES * bool(self.kv)
        assert self.held <= before or self._pod.ram.free >= KERNEL_BYTES, f"{self.name} is over its memory"

    def _ends_of(self, layers):
        ends = {"embedding": 0, "head": len(self._profile.layers) - 1}
        return {end for end, layer in ends.items() if layer in layers}

    async def _work(self, seconds):
        await asyncio.sleep(seconds)
        while self.silent:
            await asyncio.sleep(0.5)

    def _require_layers(self, layers):
        self._require(all(layer in self.kv for layer in layers), "this shard has not loaded those layers")

    def _require(self, condition, otherwise):
        if not condition:
            raise LayerlineError(STALE_ORDER, otherwise)
