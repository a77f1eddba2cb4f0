"""A fake shard process, which accepts and refuses requests as the real shard's worker does."""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from layerline.errors import LINK_FAILED, SHARD_BUSY, SHARD_LOST, STALE_ORDER, LayerlineError
from layerline.protocol.plan import DEFAULT_STEP_ROWS
from layerline.protocol.progress import Progress
from layerline.protocol.proto.layerline_pb2 import Step, StepResult
from layerline.protocol.sequence_slots import LAST_SAMPLED
from layerline.protocol.shard_requests import RendezvousAddress
from layerline.protocol.shard_state import Capabilities, LoadedLayers, Memory, ShardState
from simulation.clock import later, now
from simulation.fakes.forward_pass import run_step, step_cost
from simulation.fakes.layer_caches import Pools
from simulation.fakes.model import LAYER_BYTES, MIB, ModelVersion
from simulation.fakes.network import Connection
from simulation.fakes.process import Process
from simulation.fakes.sequence_slots import SequenceSlots
from simulation.fakes.source import read_from_source
from simulation.fakes.tp_group import TPGroup

LAYER_SECONDS = 0.04
LOAD_SECONDS = 0.3
COPY_SECONDS = 0.004  # Copying one page of one layer takes this long.
WORKSPACE_BYTES = 24 * MIB
KERNEL_BYTES = 24 * MIB  # The system takes this much of a memory limit.
_PROCESS_BYTES = 100 * MIB  # The operator's forecasts rely on a shard taking at least 96 MiB.
_ABANDONED_SECONDS = 4.0


@dataclass
class MemoryPool:
    """The memory of one container, or of a host that several shards share."""

    name: str
    limit: int
    users: list = field(default_factory=list)

    @property
    def free(self):
        return self.limit - sum(user.process_bytes + user.held_bytes for user in self.users if user.alive)


@dataclass
class _Stage:
    """The layers that a shard runs in one epoch, and its connections in that epoch's pipeline."""

    epoch: int
    layers: range
    slots: SequenceSlots | None = None
    next: Connection | None = None
    attached: object = None
    group: TPGroup | None = None

    def leave_group(self):
        if self.group:
            self.group.broken = True


@dataclass
class _LoadedModel:
    """What a shard has loaded of one revision. The layers are the keys of `kv`."""

    version: ModelVersion
    rank: int = 0
    kv: dict = field(default_factory=dict)
    pools: Pools = field(default_factory=Pools)
    step_rows: int = DEFAULT_STEP_ROWS
    ends: set = field(default_factory=set)  # It may have "embedding" and "head".
    stage: _Stage | None = None

    @property
    def bytes(self):
        model = self.version.profile
        layers = sum(LAYER_BYTES + self.pools.bytes_of(model.layers[layer]) for layer in self.kv)
        ends = min(len(self.ends), 1 if model.tied else 2) * model.embedding_bytes
        return layers + ends + WORKSPACE_BYTES * bool(self.kv)

    def group_of(self, layer):
        return self.pools.group_of(self.version.profile.layers[layer])

    def ends_of(self, layers):
        ends = {"embedding": 0, "head": len(self.version.profile.layers) - 1}
        return {end for end, layer in ends.items() if layer in layers}


class ShardProcess(Process):
    """Loads layers, copies pages and runs steps in virtual time. Exceeding its memory fails the run."""

    def __init__(self, cluster, pod):
        super().__init__(cluster, pod.name)
        self._pod, self._speed = pod, cluster.config.speeds.get(pod.group, 1)
        limit = int(pod.container["resources"]["limits"]["memory"])
        self._memory = cluster.shared_memory or MemoryPool(pod.name, limit)
        self.incarnation = f"{cluster.random.getrandbits(48):x}"
        self.process_bytes = _PROCESS_BYTES + cluster.random.randrange(2 * MIB)
        self.stopping = False
        self._keeps_slots = not (cluster.config.mixed_releases and int(self.incarnation, 16) % 3 == 0)
        self.models, self.held_bytes = {}, 0
        self._prefetched, self._progress = set(), 0
        self._coordinator, self._epoch, self._heard_at = "", 0, -math.inf
        self._standing_by = self._loading = False
        self._lock = asyncio.Lock()
        self._steps = deque()
        self._ran = set()  # It has the revision and the layers of the last stage that this shard ran.
        self._capabilities = Capabilities(
            device="cpu",
            backend="native",
            instruction_set="none",
            gpus=(),
            core_pool=pod.name,
            cores=2,
            threads=2,
            bytes_per_second=self._speed * LAYER_BYTES / LAYER_SECONDS,
            macs_per_second=1e12,
        )
        self._memory.users.append(self)

    @property
    def layers(self):
        """The layers that it has loaded, as pairs of a revision and an index."""
        return sorted((revision, layer) for revision, model in self.models.items() for layer in model.kv)

    @property
    def _stages(self):
        return [model.stage for model in self.models.values() if model.stage]

    @property
    def needed(self):
        """Whether it has layers, and a coordinator has been in touch lately."""
        return bool(self.layers) and now() - self._heard_at < _ABANDONED_SECONDS

    @property
    def ready(self):
        return bool(self._stages) or self._standing_by

    async def terminate(self):
        """Returns when the process would exit after SIGTERM, which is when no coordinator would miss it."""
        while self.needed or self.silent:
            self.stopping = True
            await asyncio.sleep(0.25)

    def describe(self, caller):
        if caller.coordinator:
            self._heard_at = now()
        memory, idle = self._memory, "Loaded" if self.layers else "Standby" if self._standing_by else "Empty"
        return ShardState(
            incarnation=self.incarnation,
            capabilities=self._capabilities,
            memory=Memory(
                pool=memory.name,
                limit=memory.limit,
                free=memory.free,
                process=self.process_bytes,
                held=self.held_bytes,
            ),
            coordinator=self._coordinator,
            epoch=self._epoch,
            phase="Serving" if self._stages else "Loading" if self._loading else idle,
            stopping=self.stopping,
            holdings=[LoadedLayers(revision=r, layers=sorted(m.kv)) for r, m in self.models.items() if m.kv],
            progress=Progress(done=self._progress),
            fetched_bytes=0,
            refetched_bytes=0,
            team_tls=True,
            source_tls=True,
            cache_groups=True,
            sequence_slots=self._keeps_slots,
        )

    def serve_fenced(self, action, request, reply):
        """Runs `action` for one request at a time, but refuses a stale epoch or a rival coordinator."""

        async def serve():
            try:
                if any(s.attached and s.attached.coordinator != request.coordinator for s in self._stages):
                    raise LayerlineError(SHARD_BUSY, "this shard is serving another coordinator")
                rival = request.epoch == self._epoch and request.coordinator != self._coordinator
                self._require(request.epoch >= self._epoch and not rival, f"epoch {request.epoch} is over")
                self._coordinator, self._epoch, self._heard_at = request.coordinator, request.epoch, now()
                async with self._lock:
                    self._require(request.epoch == self._epoch, "the epoch ended while this request waited")
                    outcome = await action(self, request, reply.awaited)
                reply(outcome)
            except LayerlineError as refusal:
                reply(refusal)

        self.spawn(serve())

    def prefetch(self, request, reply):
        async def serve():
            try:
                for layer in request.layers.indices:
                    await self._fetch(request.model, layer, reply.awaited)
                    self._prefetched.add((request.model.revision, layer))
                reply()
            except LayerlineError as refusal:
                reply(refusal)

        self.spawn(serve())

    async def load(self, request, awaited):
        if request.revision in self.models and self.models[request.revision].rank != request.rank:
            self._switch(self.models.pop(request.revision), None)
            self._ran = set()
        model = self.models.setdefault(
            request.revision, _LoadedModel(self.cluster.version_of(request.revision), request.rank)
        )
        self._resize(model, request)
        try:
            for layer in [layer for layer in request.layers.indices if layer not in model.kv]:
                self._loading = True
                await self._fetch(request.model, layer, lambda: request.epoch == self._epoch and awaited())
                if model.version.flaw == "kills":
                    self.cluster.kubelet.crash(self._pod, restart_after=1)
                    await asyncio.sleep(0)
                self.cluster.loads.append((self._pod, layer))
                if (request.revision, layer) in self._ran:
                    self.cluster.reloads.append((self._pod, layer))
                model.kv[layer] = {}
                self._account()
        finally:
            self._loading = False
        model.ends |= model.ends_of(request.layers.indices)
        self._account()

    async def release(self, request, _):
        for revision in [r for r in self.models if r not in (request.revision, *request.beside)]:
            self._switch(self.models.pop(revision), None)
        if model := self.models.get(request.revision):
            kept = [layer for layers in request.keep for layer in layers.indices]
            if model.stage and not all(layer in kept for layer in model.stage.layers):
                self._switch(model, None)
            model.kv = {layer: cache for layer, cache in model.kv.items() if layer in kept}
            model.ends &= model.ends_of(kept)
            self._resize(model, request)
        self._account()

    async def listen(self, request, _):
        return RendezvousAddress(port=0, key=f"{self.incarnation} {request.epoch}")

    async def activate(self, request, _):
        if request.layers is None:
            if request.revision in self.models:
                self._switch(self.models[request.revision], None)
            self._standing_by, self._ran = True, set()
            return
        stage = _Stage(request.epoch, request.layers.indices)
        model = self._require_loaded(request.revision, stage.layers)
        self._require(model.ends >= model.ends_of(stage.layers), "the embedding or the head is not loaded")
        self._require(
            model.rank == (request.team.rank if request.team else 0), "it holds another rank's part"
        )
        is_whole = len(stage.layers) == len(model.version.profile.layers) and not request.team
        stage.slots = SequenceSlots(self._keeps_slots, self.cluster.config.overlaps and is_whole)
        if request.team:
            stage.group = await self._join_group(request, model)
        if request.next_address:
            network, timeout = self.cluster.network, request.detection_seconds
            try:
                await network.call(self, request.next_address, lambda _, reply: reply(), timeout)
            except LayerlineError:
                raise LayerlineError(LINK_FAILED, "cannot reach the next shard") from None
            stage.next = Connection(
                network, self, request.next_address, timeout, partial(self._link_broke, stage)
            )
        self._switch(model, stage)
        self._ran = {(request.revision, layer) for layer in stage.layers}

    async def _join_group(self, request, model):
        if model.stage:
            model.stage.leave_group()
        addresses, deadline = request.team.doors, now() + request.detection_seconds
        group = TPGroup(self.cluster.network, len(addresses), 3 * request.detection_seconds)
        group = self.cluster.tp_groups.setdefault(addresses, group)
        group.ranks[model.rank] = self, model
        while not group.connected:
            if now() > deadline:
                group.broken = True
                raise LayerlineError(SHARD_LOST, "the ranks of a group cannot connect to each other")
            await self._work(0.01)
        return group

    async def pull(self, request, _):
        model = self._require_loaded(request.revision, request.layers)
        for layer in request.layers:
            numbers = Pools.of(request)[group := model.group_of(layer)]
            assert all(number < model.pools[group] for number in numbers), "a copied page is outside the pool"
            read = partial(ShardProcess._read_pages, request=request, layer=layer, rank=model.rank)
            pages = await self.cluster.network.call(self, request.source_address, read)
            await self._work(COPY_SECONDS * len(pages))
            self._require(request.epoch == self._epoch, "the copy was called off")
            model.kv[layer].update(pages)

    def attach(self, epoch, attachment, reply):
        if model := self._model_at(epoch):
            model.stage.attached, attachment.coordinator = attachment, self._coordinator
            reply(StepResult(keeps_slots=model.stage.slots.keeps_slots, overlaps=model.stage.slots.overlaps))
        else:
            reply(LayerlineError(STALE_ORDER, f"this shard is no stage of epoch {epoch}"))

    def detach(self, attachment):
        for stage in self._stages:
            if stage.attached is attachment:
                stage.attached = None
                stage.leave_group()
        attachment.hang_up()

    def receive_step(self, step, refuse):
        """Queues a step. If this shard runs no stage of the step's epoch, it calls `refuse` instead."""
        self._steps.append((step, refuse))
        if len(self._steps) == 1:
            self._begin_step()

    def _begin_step(self):
        step = self._steps[0][0]
        model = self._model_at(step.epoch)
        layers = len(model.stage.layers) if model and step.tokens else 0
        later(layers * self._layer_seconds * step_cost(step), self._finish_step)

    def _finish_step(self):
        if not self.alive:
            return
        model = self._model_at(self._steps[0][0].epoch)
        if self.silent or (model and model.stage.group and model.stage.group.must_wait()):
            later(0.5, self._finish_step)
            return
        step, refuse = self._steps.popleft()
        if self._steps:
            self._begin_step()
        if not model:
            refuse()
            return
        self.cluster.num_recompute_steps += bool(step.stop_layer)
        self.cluster.num_tokens_ahead += step.tokens[:].count(LAST_SAMPLED)
        stage = model.stage
        try:
            outcome = self._run(step, model)
        except AssertionError as error:  # This is no fault if the coordinator has given the step up.
            outcome = StepResult(id=step.id, error=str(error))
        if isinstance(outcome, StepResult):
            self._send_result(stage, outcome)
        else:
            refuse = partial(stage.next.send, self._link_broke, stage)
            stage.next.send(stage.next.server.receive_step, outcome, refuse)

    def _run(self, step, model):
        layers, group, seconds = model.stage.layers, model.stage.group, self._layer_seconds
        if not group:
            return run_step(
                step,
                layers,
                model.version,
                model.kv,
                model.pools,
                seconds,
                model.stage.slots,
                model.step_rows,
            )
        assert not model.rank, "a step is sent to a rank that does not lead"
        if group.broken:
            return StepResult(error="it lost another rank of its group")
        first, *others = (
            run_step(
                Step.FromString(step.SerializeToString()),
                layers,
                part.version,
                part.kv,
                part.pools,
                seconds,
                part.stage.slots,
                part.step_rows,
            )
            for _, part in group.ranks
        )
        assert all(other == first for other in others), "the ranks' KV differs"
        return first

    @property
    def _layer_seconds(self):
        return LAYER_SECONDS * self._pod.slowdown / self._speed

    def _send_result(self, stage, result):
        if stage.attached:
            stage.attached.send_result(result)

    def _link_broke(self, stage):
        self._send_result(stage, StepResult(error="the link to the next shard broke"))

    def _read_pages(self, reply, request, layer, rank):
        if (request.revision, layer) in self.layers:
            assert self.models[request.revision].rank == rank or not reply.awaited(), (
                "KV goes to another rank"
            )
            model = self.models[request.revision]
            numbers = Pools.of(request)[model.group_of(layer)]
            reply({page: list(model.kv[layer].get(page, ())) for page in numbers})
        else:
            reply(LayerlineError(STALE_ORDER, "this shard has not loaded those layers"))

    def _model_at(self, epoch):
        return next((m for m in self.models.values() if m.stage and m.stage.epoch == epoch), None)

    def _switch(self, model, stage):
        """Makes the model run another stage, or none, and breaks the connections of the last."""
        old, model.stage, self._standing_by = model.stage, stage, False
        if old:
            old.leave_group()
        if old and old.attached:
            old.attached.hang_up()
            old.attached = None
        if old and old.next:
            old.next.close()

    def _resize(self, model, request):
        """A layer that changes its group, because the window pool comes or goes, loses its cache."""
        pools, model.step_rows = Pools.of(request), request.step_rows
        groups, model.pools = {layer: model.group_of(layer) for layer in model.kv}, pools
        for layer, cache in model.kv.items():
            size = pools[groups[layer]] if model.group_of(layer) is groups[layer] else 0
            model.kv[layer] = {number: keys for number, keys in cache.items() if number < size}
        self._account()

    def _account(self):
        """Counts the bytes that it holds, and fails the run if they have grown past its memory."""
        before, self.held_bytes = self.held_bytes, sum(model.bytes for model in self.models.values())
        assert self.held_bytes <= before or self._memory.free >= KERNEL_BYTES, (
            f"{self.name} is over its memory"
        )

    async def _fetch(self, location, layer, wanted):
        """Reads one layer from the disk or the source. `wanted()` says whether the caller still waits."""
        flaw = self.cluster.version_of(location.revision).flaw
        if (location.revision, layer) in self._prefetched:
            await self._work(self.cluster.disk_seconds)
        else:
            await self._work(LOAD_SECONDS)
            read_from_source(self, location)
        while flaw == "stalls" and wanted():
            await self._work(LOAD_SECONDS)
        self._require(wanted(), "it was called off")
        if flaw == "unreadable":
            raise LayerlineError("ModelChanged", "the file was overwritten")
        self._progress += 1

    async def _work(self, seconds):
        """Takes this long, and then waits for as long as the process is frozen."""
        await asyncio.sleep(seconds)
        while self.silent:
            await asyncio.sleep(0.5)

    def _require_loaded(self, revision, layers):
        model = self.models.get(revision)
        self._require(model and all(i in model.kv for i in layers), "this shard has not loaded those layers")
        return model

    def _require(self, condition, otherwise):
        if not condition:
            raise LayerlineError(STALE_ORDER, otherwise)
