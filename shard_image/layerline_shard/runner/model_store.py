"""Tracks the model revisions that a shard has in memory, and which of their tensors stay on disk."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import chain, filterfalse
from typing import Any, NamedTuple

from layerline.errors import SOURCE_UNAVAILABLE, STALE_ORDER, LayerlineError, Problem
from layerline.models.cache_spec import CacheGroup
from layerline.models.draft_model import draft_errors
from layerline.models.gguf_header import TensorInfo
from layerline.models.mtp_head import mtp_tensors, runnable_mtp
from layerline.models.tensor_parallel import partition_for_rank
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.progress import Progress
from layerline.protocol.shard_requests import LoadRequest, PrefetchRequest, ReleaseRequest
from layerline.protocol.shard_state import HostSpeeds, LoadedLayers
from layerline_shard.backends.interface import Backend
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.runner.draft.loading import DraftLoader, draft_location, tolerate_draft_failure
from layerline_shard.runner.draft.proposer import DraftModelProposer
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.fetch_stats import FetchStats, Tally
from layerline_shard.weights.fetcher import WeightFetcher
from layerline_shard.weights.unfinished_load import UnfinishedLoad

_MTP_HEAD = "the MTP head"


class _LoadKey(NamedTuple):
    """What two loads must have in common for the second to go on from the first."""

    revision: str
    rank: int
    layers: range
    host_experts: tuple[int, ...]


class ModelStore:
    """Loads, prefetches and releases model revisions and their draft models.

    Only one load or release may run at a time, but a prefetch may run beside them. The `check` that they take
    is called often, and raises to cancel the work.
    """

    def __init__(
        self,
        backend: Backend[Any],
        cache: DiskCache | None,
        step_lock: AbstractContextManager[Any],
        host_speeds: HostSpeeds | None = None,
    ) -> None:
        self.fetches = FetchStats()
        self.loading = False
        self.disk_problem: Problem | None = None
        self._backend, self._cache, self._step_lock = backend, cache, step_lock
        self._host_speeds = host_speeds
        # These dictionaries are replaced and never mutated, so that any thread may read them.
        self._models: dict[str, tuple[ModelLocation, ModelRunner]] = {}
        # A draft model is keyed by its target's revision, and is held only together with the target's head.
        self._drafts: dict[str, tuple[ModelLocation, DraftModelProposer]] = {}
        self._prefetch_is_latest = False
        # This is what the last load had got if it failed.
        self._unfinished: dict[_LoadKey, UnfinishedLoad] = {}

    def get(self, revision: str) -> ModelRunner | None:
        return self._models.get(revision, (None, None))[1]

    def proposer(self, revision: str) -> DraftModelProposer | None:
        return self._drafts.get(revision, (None, None))[1]

    @property
    def holdings(self) -> tuple[LoadedLayers, ...]:
        return tuple(
            LoadedLayers(
                revision=revision,
                layers=tuple(sorted(model.layers)),
                draft=revision in self._drafts or bool(model.mtp),
                host_experts=(on_host := tuple(i for i in model.experts.on_host if i in model.layers)),
                host_bytes=model.experts.loaded_bytes(on_host),
            )
            for revision, (_, model) in self._models.items()
            if model.layers
        )

    @property
    def progress(self) -> Progress:
        """The progress of the load or the prefetch, whichever started last."""
        return (self.fetches.prefetch if self._prefetch_is_latest else self.fetches.load).progress

    def load(self, request: LoadRequest, check: Callable[[], None]) -> None:
        """Loads the requested layers beside those already held, and sizes the KV pool.

        A held layer's experts move to the side that the request names, while the layer keeps its KV.
        The last stage also loads the draft model, if there is one, or the MTP head, if that is asked for.
        If it is called off or loses its source, the same request goes on from there.
        """
        key = _LoadKey(request.revision, request.rank, request.layers.indices, request.host_experts)
        unfinished = self._unfinished.pop(key, None) or UnfinishedLoad()
        for other in self._unfinished:
            self._drop_unfinished(other.revision)
        try:
            with ExitStack() as fetchers:
                self._load(request, check, unfinished, fetchers)
        except LayerlineError as error:
            if error.reason in (SOURCE_UNAVAILABLE, STALE_ORDER):
                self._unfinished = {key: unfinished}
            raise
        finally:
            if not self._unfinished:
                unfinished.drop()

    def _load(
        self, request: LoadRequest, check: Callable[[], None], unfinished: UnfinishedLoad, fetchers: ExitStack
    ) -> None:
        def weights_of(where: ModelLocation, revision: str, kept: UnfinishedLoad | None) -> WeightFetcher:
            on_bytes = partial(self.fetches.record, revision)
            latest = partial(self._location_of, request.revision)
            return fetchers.enter_context(
                WeightFetcher(
                    where, self._backend, check, on_bytes, self._cache, request.neighbours, kept, latest
                )
            )

        started, location, layers = time.monotonic(), request.model, request.layers.indices
        weights = weights_of(location, request.revision, unfinished)
        if (model := self.get(request.revision)) is None:
            part = partition_for_rank(weights.architecture(), request.rank, location.options.tensor_parallel)
            model = ModelRunner(part, self._backend, weights, self._step_lock, location.options)
        self._models = self._models | {request.revision: (location, model)}
        if not layers or layers.stop > model.architecture.layers:
            raise LayerlineError("InvalidLayers", f"the model has no layers {request.layers}")
        model.check_range(layers)
        if not request.state_slots and CacheGroup.STATE in model.architecture.cache_groups:
            raise LayerlineError("InvalidLayers", "the plan has no slots for the model's recurrent state")
        model.resize_pool(request.pages, request.window_pages, request.state_slots)
        model.set_step_rows(request.step_rows)
        model.experts.plan(request.host_experts, request.host_threads, self._host_speeds)
        moving = model.experts.begin_moves(index for index in layers if index in model.layers)
        missing = [*model.experts.tensors(moving), *model.missing_tensors(layers)]
        draft = None
        if layers.stop == model.architecture.layers and (where := self._draft_to_load(request)):
            with tolerate_draft_failure():
                draft = DraftLoader(where, weights_of(where, where.revision, None))
        mtp = _missing_mtp_tensors(model, layers) if request.mtp and not request.model.draft else []
        if not (missing or draft or mtp):
            model.load(layers, weights)  # a tied head or embedding may be new, though it needs no fetch
            return
        tables = model.architecture.disk_tables(index for index in layers if index not in model.layers)
        total = _size_of(chain(missing, tables, mtp, draft.tensors if draft else ()))
        self.fetches.load = Tally(total, weights.bytes_in_hand(chain(missing, mtp)))
        self._prefetch_is_latest = False
        self.loading = True
        try:
            weights.reserve_tables(tables)
            weights.reserve(missing)
            self.disk_problem = weights.cache_problem
            for index in moving:
                model.experts.move(index, LayerLoader(model.architecture, weights, self._backend, None).mlp)
                unfinished.forget_loaded()
            model.load(layers, weights, unfinished.forget_loaded)
            if draft and (
                proposer := draft.load(self._backend, self._step_lock, model.architecture.vocabulary)
            ):
                self._drafts = self._drafts | {request.revision: (draft.location, proposer)}
            if mtp:
                with tolerate_draft_failure(_MTP_HEAD):
                    weights.reserve(mtp)
                    model.load_mtp(weights)
        finally:
            self.loading = False
        self.disk_problem = weights.cache_problem or (draft.weights.cache_problem if draft else None)
        self.fetches.load_seconds = time.monotonic() - started

    def _location_of(self, revision: str) -> ModelLocation:
        return self._models[revision][0]

    def _draft_to_load(self, request: LoadRequest) -> ModelLocation | None:
        """Returns the draft model, or None if there is none, or it is loaded or not this rank's."""
        return None if request.rank or request.revision in self._drafts else draft_location(request.model)

    def prefetch(self, request: PrefetchRequest, check: Callable[[], None]) -> None:
        """Fetches the requested layers' tensors into the disk cache, without loading them."""
        with ExitStack() as fetchers:
            self._prefetch(request, check, fetchers)

    def _prefetch(self, request: PrefetchRequest, check: Callable[[], None], fetchers: ExitStack) -> None:
        def weights_of(location: ModelLocation) -> WeightFetcher:
            on_bytes = partial(self.fetches.record_prefetched, location.revision)
            return fetchers.enter_context(
                WeightFetcher(location, self._backend, check, on_bytes, self._cache)
            )

        weights = weights_of(request.model)
        architecture, layers = weights.architecture(), request.layers.indices
        part = partition_for_rank(architecture, request.rank, request.model.options.tensor_parallel)
        tensors = [*architecture.tensors_for(layers), *part.disk_tables(layers)]
        draft: DraftLoader | None = None
        if (
            not request.rank
            and layers.stop == architecture.layers
            and (location := draft_location(request.model))
        ):
            with draft_errors():
                draft = DraftLoader(location, weights_of(location))
        head = runnable_mtp(architecture) if request.mtp and layers.stop == architecture.layers else None
        mtp = [tensor for tensor in mtp_tensors(head) if tensor not in tensors] if head else []
        self.fetches.prefetch = Tally(_size_of(chain(tensors, mtp, draft.tensors if draft else ())))
        self._prefetch_is_latest = True
        weights.prefetch(tensors)
        if mtp:
            with tolerate_draft_failure(_MTP_HEAD):
                weights.prefetch(mtp)
        if draft:
            with draft_errors():
                draft.weights.prefetch(draft.tensors, request.model)

    def release(self, request: ReleaseRequest) -> None:
        """Frees every revision and layer that `request` does not keep, and lets their tensors be evicted."""
        kept, staying = [layers.indices for layers in request.keep], (request.revision, *request.beside)
        dropped = not kept or any(revision not in staying for revision in self._models)
        for revision, _, layers, _ in self._unfinished:
            if revision == request.revision and not set(layers) <= set(chain(*kept)):
                self._drop_unfinished(revision)
        with_head = list(filter(self._has_head, self._models))
        for revision in self._models.keys() - staying:
            self.forget(revision)
        if model := self.get(request.revision):
            if model.mtp and not request.mtp:
                model.drop_mtp()
                dropped = True
            model.keep_only(kept)
            if request.host_experts is not None:
                model.experts.free_misplaced(request.host_experts)
            model.resize_pool(request.pages, request.window_pages, request.state_slots)
            model.set_step_rows(request.step_rows)
        for revision in filterfalse(self._has_head, with_head):
            self._forget_draft(revision)
            dropped = True  # the planner budgets for the logits' buffer only on the last stage
        if not kept:
            self.fetches.load, self._prefetch_is_latest, self.disk_problem = Tally(), False, None
        # A GPU's driver needs memory to load kernels and for NCCL, and cannot use what torch has cached.
        if dropped or self._backend.device.type == "cuda":
            with self._step_lock:
                self._backend.drop_buffers()
        if self._cache:
            held = [*self._models.values(), *((where, draft.model) for where, draft in self._drafts.values())]
            self._cache.keep_only([(where, _tensors_in(model)) for where, model in held])

    def forget(self, revision: str) -> None:
        """Drops a revision and its draft model.

        The runner is emptied too, because a failed call's traceback can keep it alive until the next garbage
        collection.
        """
        if model := self.get(revision):
            self._models = {other: held for other, held in self._models.items() if other != revision}
            model.keep_only(())
        self._forget_draft(revision)
        self._drop_unfinished(revision)

    def _drop_unfinished(self, revision: str) -> None:
        for key, unfinished in self._unfinished.items():
            if key.revision == revision:
                unfinished.drop()
                self._unfinished = {}

    def _forget_draft(self, revision: str) -> None:
        if proposer := self.proposer(revision):
            self._drafts = {other: held for other, held in self._drafts.items() if other != revision}
            proposer.model.keep_only(())

    def _has_head(self, revision: str) -> bool:
        model = self.get(revision)
        return model is not None and model.architecture.layers - 1 in model.layers


def _size_of(tensors: Iterable[TensorInfo]) -> int:
    return sum(tensor.size for tensor in tensors)


def _missing_mtp_tensors(model: ModelRunner, layers: range) -> list[TensorInfo]:
    """Returns what a stage over `layers` has yet to fetch for the MTP head, beyond its own tensors."""
    architecture = model.architecture
    if model.mtp or layers.stop < architecture.layers or not (head := runnable_mtp(architecture)):
        return []
    own = architecture.tensors_for(layers)
    return [tensor for tensor in mtp_tensors(head) if tensor not in own]


def _tensors_in(model: ModelRunner) -> list[TensorInfo]:
    architecture = model.architecture
    tensors = [t for layer in model.layers for t in architecture.tensors_for(range(layer, layer + 1))]
    tensors += architecture.disk_tables(model.layers)
    return tensors + (mtp_tensors(architecture.mtp) if model.mtp and architecture.mtp else [])
