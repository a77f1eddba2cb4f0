"""The revisions that a shard has in memory, and what it keeps of them on disk."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, filterfalse
from typing import Any

from layerline.errors import LayerlineError, Problem
from layerline.models.draft_model import draft_errors
from layerline.models.gguf_header import TensorInfo
from layerline.models.tensor_parallel import partition_for_rank
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.shard_requests import LoadRequest, PrefetchRequest, ReleaseRequest
from layerline.protocol.shard_state import LoadedLayers, Progress
from layerline_shard.backends.interface import Backend
from layerline_shard.runner.draft.loading import DraftLoader, draft_location, tolerate_draft_failure
from layerline_shard.runner.draft.proposer import DraftModelProposer
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.fetch_stats import FetchStats
from layerline_shard.weights.fetcher import WeightFetcher


class ModelStore:
    """One load or release at a time; a staging may run beside them. `check` raises to call work off."""

    def __init__(
        self, backend: Backend[Any], cache: DiskCache | None, step_lock: AbstractContextManager[Any]
    ) -> None:
        self.fetches = FetchStats()
        self.loading = False
        self.disk_problem: Problem | None = None
        self._backend, self._cache, self._step_lock = backend, cache, step_lock
        # Replaced, never changed, so that any thread may read it.
        self._models: dict[str, tuple[ModelLocation, ModelRunner]] = {}
        self._drafts: dict[
            str, tuple[ModelLocation, DraftModelProposer]
        ] = {}  # by the model's revision, with its head
        self._prefetch_is_latest = False

    def get(self, revision: str) -> ModelRunner | None:
        return self._models.get(revision, (None, None))[1]

    def proposer(self, revision: str) -> DraftModelProposer | None:
        return self._drafts.get(revision, (None, None))[1]

    @property
    def holdings(self) -> tuple[LoadedLayers, ...]:
        return tuple(
            LoadedLayers(
                revision=revision, layers=tuple(sorted(model.layers)), draft=revision in self._drafts
            )
            for revision, (_, model) in self._models.items()
            if model.layers
        )

    @property
    def progress(self) -> Progress:
        return self.fetches.staging if self._prefetch_is_latest else self.fetches.progress

    def load(self, order: LoadRequest, check: Callable[[], None]) -> None:
        started, location, layers = time.monotonic(), order.model, order.layers.indices
        on_bytes = partial(self.fetches.note, order.revision)
        weights = WeightFetcher(location, self._backend, check, on_bytes, self._cache, order.neighbours)
        if (model := self.get(order.revision)) is None:
            part = partition_for_rank(weights.architecture(), order.rank, location.options.tensor_parallel)
            model = ModelRunner(part, self._backend, weights, self._step_lock, location.options)
            self._models = self._models | {order.revision: (location, model)}
        if not layers or layers.stop > model.architecture.layers:
            raise LayerlineError("InvalidLayers", f"the model has no layers {order.layers}")
        model.resize_pool(order.pages)
        missing = model.missing_tensors(layers)
        draft = self._draft_to_load(order, check) if layers.stop == model.architecture.layers else None
        if not (missing or draft):
            model.load(layers, weights)  # a tied head or embedding may be new
            return
        self.fetches.progress = _progress_of(chain(missing, draft.tensors if draft else ()))
        self._prefetch_is_latest = False
        weights.reserve(missing)
        self.disk_problem = weights.cache_problem
        self.loading = True
        try:
            model.load(layers, weights)
            if draft and (
                proposer := draft.load(self._backend, self._step_lock, model.architecture.vocabulary)
            ):
                self._drafts = self._drafts | {order.revision: (draft.location, proposer)}
        finally:
            self.loading = False
        self.disk_problem = weights.cache_problem or (draft.weights.cache_problem if draft else None)
        self.fetches.load_seconds = time.monotonic() - started

    def _draft_to_load(self, order: LoadRequest, check: Callable[[], None]) -> DraftLoader | None:
        if (
            not order.rank
            and order.revision not in self._drafts
            and (location := draft_location(order.model))
        ):
            on_bytes = partial(self.fetches.note, location.revision)
            with tolerate_draft_failure():
                return DraftLoader(
                    location,
                    WeightFetcher(location, self._backend, check, on_bytes, self._cache, order.neighbours),
                )
        return None

    def prefetch(self, order: PrefetchRequest, check: Callable[[], None]) -> None:
        def weights_of(location: ModelLocation) -> WeightFetcher:
            on_bytes = partial(self.fetches.note_prefetched, location.revision)
            return WeightFetcher(location, self._backend, check, on_bytes, self._cache)

        weights = weights_of(order.model)
        architecture, layers = weights.architecture(), order.layers.indices
        tensors = architecture.tensors_for(layers)
        draft: DraftLoader | None = None
        if (
            not order.rank
            and layers.stop == architecture.layers
            and (location := draft_location(order.model))
        ):
            with draft_errors():
                draft = DraftLoader(location, weights_of(location))
        self.fetches.staging = _progress_of(chain(tensors, draft.tensors if draft else ()))
        self._prefetch_is_latest = True
        weights.prefetch(tensors)
        if draft:
            with draft_errors():
                draft.weights.prefetch(draft.tensors, order.model)

    def release(self, order: ReleaseRequest) -> None:
        kept, staying = [layers.indices for layers in order.keep], (order.revision, *order.beside)
        dropped = not kept or any(revision not in staying for revision in self._models)
        with_head = list(filter(self._has_head, self._models))
        for revision in self._models.keys() - staying:
            self.forget(revision)
        if model := self.get(order.revision):
            model.keep_only(kept)
            model.resize_pool(order.pages)
        for revision in filterfalse(self._has_head, with_head):
            self._forget_draft(revision)
            dropped = True  # only the last stage is planned with room for logits
        if not kept:
            self.fetches.progress, self._prefetch_is_latest, self.disk_problem = Progress(), False, None
        # A GPU's driver, which loads kernels and serves NCCL, cannot use what torch keeps for itself.
        if dropped or self._backend.device.type == "cuda":
            with self._step_lock:
                self._backend.drop_buffers()
        if self._cache:
            held = [*self._models.values(), *((where, draft.model) for where, draft in self._drafts.values())]
            self._cache.keep_only([(where, _tensors_in(model)) for where, model in held])

    def forget(self, revision: str) -> None:
        """Empties it too: a failed call's traceback can refer to it until the garbage collector comes."""
        if model := self.get(revision):
            self._models = {other: held for other, held in self._models.items() if other != revision}
            model.keep_only(())
        self._forget_draft(revision)

    def _forget_draft(self, revision: str) -> None:
        if proposer := self.proposer(revision):
            self._drafts = {other: held for other, held in self._drafts.items() if other != revision}
            proposer.model.keep_only(())

    def _has_head(self, revision: str) -> bool:
        model = self.get(revision)
        return model is not None and model.architecture.layers - 1 in model.layers


def _progress_of(tensors: Iterable[TensorInfo]) -> Progress:
    return Progress(total=sum(tensor.size for tensor in tensors))


def _tensors_in(model: ModelRunner) -> list[TensorInfo]:
    return [
        tensor for layer in model.layers for tensor in model.architecture.tensors_for(range(layer, layer + 1))
    ]
