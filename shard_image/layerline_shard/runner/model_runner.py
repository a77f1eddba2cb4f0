"""Holds this shard's part of one model revision."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from layerline.errors import LayerlineError
from layerline.models.gguf_header import TensorInfo
from layerline.models.layout import Architecture
from layerline.models.rope import Rope
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import DEFAULT_STEP_ROWS
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.interface import Backend
from layerline_shard.backends.numa import confine_to_one_node
from layerline_shard.distributed.native_group import NativeTPGroup
from layerline_shard.distributed.socket_mesh import SocketMesh
from layerline_shard.distributed.torch_group import TorchTPGroup
from layerline_shard.distributed.tp_group import TPGroup
from layerline_shard.kv_cache.mtp_pool import MtpPool
from layerline_shard.model.embedding import Embedding, Head
from layerline_shard.model.expert_placement import ExpertPlacement
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.layers import Layer
from layerline_shard.model.mtp_head import MtpHead
from layerline_shard.runner.mtp_proposer import MtpProposer
from layerline_shard.runner.pass_runner import PassRunner
from layerline_shard.weights.fetcher import WeightFetcher


class ModelRunner(PassRunner):
    """The loaded layers, embedding, head and KV pool of one model revision.

    The caller holds `step_lock` during each step. Loading and resizing take it only briefly, so that steps go
    on meanwhile.
    """

    def __init__(
        self,
        model: Architecture,
        backend: Backend[Any],
        weights: WeightFetcher,
        step_lock: AbstractContextManager[Any],
        options: ModelOptions = ModelOptions(),  # noqa: B008
    ) -> None:
        local = options.numa == "local" and backend.device.type == "cpu"
        self.confinement = confine_to_one_node() if local else None
        super().__init__(model, backend, options, {rope: _frequencies(rope, weights) for rope in model.ropes})
        self.mtp: MtpProposer | None = None  # It comes and goes between two steps.
        self.step_rows = DEFAULT_STEP_ROWS
        self._tp_group = _tp_group_for(model, backend)
        self._step_lock = step_lock
        self.experts = ExpertPlacement(model, backend, options, step_lock, self._passes.clear)

    def missing_tensors(self, layers: range) -> list[TensorInfo]:
        """Returns the tensors that `load` would have to fetch for `layers`, in the order of its layers."""
        model = self.architecture
        tensors = [t for i in layers if i not in self.layers for t in model.layer_tensors(i).values()]
        shared = model.embedding.name in self._tables
        if layers.start == 0 and self._embedding is None:
            tensors[:0] = model.embedding_tensors[shared:]
        if layers.stop == model.layers and self._head is None:
            tensors += [
                *model.head_tensors,
                *([] if model.output.name in self._tables else [model.output]),
            ]
        return list(dict.fromkeys(tensors))

    def check_range(self, layers: range) -> None:
        """Raises `InvalidLayers` if a stage over `layers` would part layers that share a cache."""
        for index, block in enumerate(self.architecture.blocks):
            if (source := block.kv_source) is not None and (index in layers) != (source in layers):
                raise LayerlineError(
                    "InvalidLayers",
                    f"layer {index} reads the KV of layer {source}, so one stage must have both",
                )

    def holds(self, layers: range) -> bool:
        """Tells whether a stage over `layers` could run, with the embedding and the head if it needs them."""
        return (
            all(index in self.layers for index in layers)
            and self.experts.holds(layers)
            and (layers.start > 0 or self._embedding is not None)
            and (layers.stop < self.architecture.layers or self._head is not None)
        )

    def load(
        self, layers: range, weights: WeightFetcher, on_layer: Callable[[], None] = lambda: None
    ) -> None:
        """Loads whichever of `layers` are missing, and the embedding or the head if the range needs it.

        It calls `on_layer` each time that it has one more layer.
        """
        model = self.architecture
        loader = LayerLoader(model, weights, self._backend, self._tp_group, self.experts)
        if layers.start == 0 and self._embedding is None:
            self._embedding = Embedding(model, loader, self._tables.get(model.embedding.name))
        for index in layers:
            if index not in self.layers:
                layer = Layer(model.blocks[index], loader)
                with self._step_lock:
                    self.kv.add(index)
                    self.layers[index] = layer
                on_layer()
                self._backend.prepare(layer.requirements(self.kv[index], self.options.wire_type))
        if layers.stop == model.layers and self._head is None:
            output = self._embedding.table if self._embedding and model.tied else loader.table(model.output)
            self._head = Head(model, output, loader)

    def load_mtp(self, weights: WeightFetcher) -> None:
        """Loads the MTP head, which later steps of the last stage then run. The head must be loaded."""
        model, frequencies = (
            self.architecture,
            {rope: usual for rope, (_, usual) in self._frequencies.items()},
        )
        head = MtpHead(model, LayerLoader(model, weights, self._backend, None), self._tables, frequencies)
        proposer = MtpProposer(head, MtpPool(model, self.options, self._backend.device, self.kv.sizes[0]))
        with self._step_lock:
            self.mtp, self.kv.mtp = proposer, proposer.pool

    def drop_mtp(self) -> None:
        if self.mtp:
            with self._step_lock:
                self.mtp = self.kv.mtp = None

    def keep_only(self, ranges: Sequence[range]) -> None:
        """Frees every layer outside `ranges`, with its KV. The caller must ensure that no step needs them."""
        for index in [i for i in self.layers if not any(i in layers for layers in ranges)]:
            with self._step_lock:
                self._passes.clear()
                self.kv.drop(index)
            del self.layers[index]
        self.experts.keep_only(self.layers)
        if not any(layers.start == 0 for layers in ranges):
            self._embedding = None
        if not any(layers.stop == self.architecture.layers for layers in ranges):
            self._head = None
            self.drop_mtp()

    def resize_pool(self, pages: int, window_pages: int = 0, state_slots: int = 0) -> None:
        """Resizes the pools as `Sizing` describes, keeping what the remaining pages and slots hold."""
        if (pages, window_pages, state_slots) != self.kv.sizes:
            with self._step_lock:
                self.kv.set_sizes(pages, window_pages, state_slots)
        # Check the caches even if the sizes are unchanged, because an earlier call may have run out of memory
        # half way.
        for cache in self.kv.caches_to_resize():
            with self._step_lock:
                self._passes.clear()
                self.kv.resize_cache(cache)
        if self.mtp and self.mtp.pool.pages != pages:
            with self._step_lock:
                try:
                    self.mtp.resize(pages)
                except (MemoryError, torch.OutOfMemoryError):
                    self.mtp = self.kv.mtp = None  # The next load tries again.

    def set_step_rows(self, rows: int) -> None:
        """Sets the most chunks, and the most rows of logits, that a step may have."""
        if rows != self.step_rows:
            with self._step_lock:
                self._passes.clear()
                self.step_rows = rows

    def connect_tp_group(self, mesh: SocketMesh) -> None:
        """Makes the collectives use `mesh`. The previous mesh must have been cut, so that no step starts."""
        assert self._tp_group
        with self._step_lock:
            self._passes.clear()
            if self._backend.device.type == "cuda":
                self._backend.drop_buffers()  # NCCL needs the memory for its own buffers
        self._tp_group.connect(mesh)

    @property
    def _tables(self) -> dict[str, Any]:
        """The loaded matrices that have a row for each token, by the names of their tensors."""
        tables = dict(self.mtp.head.tables) if self.mtp else {}
        if self._embedding:
            tables[self.architecture.embedding.name] = self._embedding.table
        if self._head:
            tables[self.architecture.output.name] = self._head.output
        return tables


def _tp_group_for(model: Architecture, backend: Backend[Any]) -> TPGroup | None:
    """Returns the collectives that suit `backend`, or None without tensor parallelism."""
    if model.ranks == 1:
        return None
    if isinstance(backend, NativeBackend):
        return NativeTPGroup(backend, model.rank, model.ranks)
    return TorchTPGroup(backend.device, model.ranks)


def _frequencies(rope: Rope, weights: WeightFetcher) -> list[NDArray[np.float64]]:
    """Returns RoPE's frequencies for a short context and for any other. Only LongRoPE's differ."""
    return [
        rope.frequencies() / (weights.vector(divisors).cpu().numpy() if divisors else 1)
        for divisors in (rope.short_divisors, rope.divisors)
    ]
