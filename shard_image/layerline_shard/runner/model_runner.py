"""Holds this shard's part of one model revision, and runs batches through it."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.errors import LayerlineError
from layerline.models.gguf_header import TensorInfo
from layerline.models.layout import Architecture
from layerline.models.rope import Rope
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import DEFAULT_STEP_ROWS
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.device_copies import as_rows, to_host, wait_for
from layerline_shard.backends.interface import Backend, PassOutput, RecordedPass, Rows
from layerline_shard.backends.numa import confine_to_one_node
from layerline_shard.distributed.native_group import NativeTPGroup
from layerline_shard.distributed.socket_mesh import SocketMesh
from layerline_shard.distributed.torch_group import TorchTPGroup
from layerline_shard.distributed.tp_group import TPGroup
from layerline_shard.kv_cache.kv_pool import KvPool
from layerline_shard.kv_cache.mtp_pool import MtpPool
from layerline_shard.model.embedding import Embedding, Head
from layerline_shard.model.expert_placement import ExpertPlacement
from layerline_shard.model.forward_pass import ForwardPass, LayerStack, to_rank_local_tokens
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.layers import Layer
from layerline_shard.model.mixer import Caches
from layerline_shard.model.mtp_head import MtpHead
from layerline_shard.model.wire_rows import WireRows
from layerline_shard.runner.mtp_proposer import MtpProposer
from layerline_shard.weights.fetcher import WeightFetcher

# This is roughly the share of a layer's work that comes after its keys and values are stored.
_SKIPPED_SHARE = 0.8


class ModelRunner:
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
        self.architecture = model
        self.options = options
        local = options.numa == "local" and backend.device.type == "cpu"
        self.confinement = confine_to_one_node() if local else None
        self.kv = KvPool([layer.caches for layer in model.blocks], options, backend.device)
        self.layers: dict[int, Layer] = {}
        self.mtp: MtpProposer | None = None  # It comes and goes between two steps.
        self.step_rows = DEFAULT_STEP_ROWS
        self._backend = backend
        self._tp_group = _tp_group_for(model, backend)
        self._step_lock = step_lock
        self._frequencies = {rope: _frequencies(rope, weights) for rope in model.ropes}
        self._embedding: Embedding | None = None
        self._head: Head | None = None
        # Recorded passes keep weights and KV memory alive, so they are cleared whenever either is released.
        self._passes: dict[tuple[int, int, int, bool, bool], RecordedPass] = {}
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

    def forward(self, layers: range, inputs: bytes, batch: Batch) -> PassOutput:
        """Runs `layers` on packed tokens or on rows of the wire type, and returns rows of the wire type."""
        batch = self._begin_step(layers, batch)
        return self._recorded_pass(layers, batch.context)(self._rank_local_inputs(layers, inputs), batch)

    def forward_to_logits(
        self, layers: range, inputs: bytes, batch: Batch, tails: Sequence[int]
    ) -> PassOutput:
        """Runs `layers` and the head, and returns the logits of the last `tails[i]` rows of each chunk.

        The other rows go only as far as later tokens need: until the last cache in `layers` is written.
        """
        batch = self._begin_step(layers, batch)
        inputs = self._rank_local_inputs(layers, inputs)
        if sum(tails) == batch.rows:
            return self._recorded_pass(layers, batch.context, with_head=True)(inputs, batch)
        started = time.perf_counter()
        caching = self._num_through_last_cache(layers)
        leading, trailing = layers[:caching], layers[caching:]
        non_finite_rows: list[int] = []
        seconds = 0.0
        if leading:
            x, non_finite_rows = self._run_for_tails(leading, inputs, batch, tails)
            # Report the time as if no row had been skipped, so that it compares with other stages' times.
            done = len(leading) - _SKIPPED_SHARE * (1 - len(x) / batch.rows)
            seconds = (time.perf_counter() - started) * len(layers) / done
            if not (trailing and len(x)):
                return PassOutput(as_rows(self.logits(x) if len(x) else x), seconds, non_finite_rows)
            inputs = to_host(self._forward_pass(leading, batch.context).ending(x)).tobytes()
        rows, tail = batch.tails(tails)
        if not rows:
            return PassOutput(np.empty((0, 0), np.float32), seconds, [])
        if not leading:
            inputs = np.frombuffer(inputs, np.uint8).reshape(batch.rows, -1)[rows].tobytes()
        output = self._recorded_pass(trailing, batch.context, with_head=True)(inputs, tail)
        non_finite_rows += (rows[row] for row in output.non_finite_rows)
        return PassOutput(output.rows, seconds or output.seconds, non_finite_rows)

    def forward_keeping_stream(
        self, layers: range, inputs: bytes, batch: Batch, tails: Sequence[int]
    ) -> tuple[PassOutput, Rows]:
        """Returns what `forward_to_logits` does, and every row's hidden state for the MTP head."""
        batch = self._begin_step(layers, batch)
        if sum(tails) == batch.rows:
            output = self._recorded_pass(layers, batch.context, unrounded=True)(inputs, batch)
            x = torch.as_tensor(output.rows, device=self._backend.device)
            return output._replace(rows=as_rows(self.logits(x))), self._hidden_states(output.rows)
        # A row that is not finite counts only as far as it would have been run without the MTP head.
        count = max(0, self._num_through_last_cache(layers) - 1)
        early = PassOutput(np.empty((0, 0), np.float32), 0.0, [])
        if count:
            early = self._recorded_pass(layers[:count], batch.context)(inputs, batch)
            inputs = to_host(early.rows).tobytes()
        stream, seconds, _ = self._recorded_pass(layers[count:], batch.context, unrounded=True)(inputs, batch)
        x = torch.as_tensor(stream[batch.tails(tails)[0]], device=self._backend.device)
        logits = as_rows(self.logits(x) if len(x) else x)
        return PassOutput(logits, early.seconds + seconds, early.non_finite_rows), self._hidden_states(stream)

    def embed(self, tokens: NDArray[np.int64]) -> Tensor:
        """Returns the input of `run` for the first layer, rounded as a step's would be."""
        assert self._embedding is not None
        stream = self._embedding.stream(tokens)
        WireRows(self._backend, self.architecture, self.options.wire_type).round_per_layer_embeddings(stream)
        return stream

    def run(self, layers: range, x: Tensor, batch: Batch) -> None:
        """Runs `layers` on `x` in place and without a recording, for callers that need every row."""
        batch = self._begin_step(layers, batch)
        self._stack(layers, batch.context).run(x, batch)

    def logits(self, x: Tensor) -> Tensor:
        assert self._head is not None
        return self._head.logits(x)

    def _begin_step(self, layers: range, batch: Batch) -> Batch:
        """Notes what `layers` are about to write, and returns the batch with the rows of their tables."""
        blocks = filter(None, (self.layers[index].ngrams for index in layers))
        rows = {block.name: block.look_up(batch) for block in blocks}
        self.kv.mark_written(layers, batch)
        return replace(batch, host_rows=rows) if rows else batch

    def _hidden_states(self, stream: Rows) -> Rows:
        """Returns the residual streams if the MTP head takes them all, or else the final norm's input."""
        model = self.architecture
        if not model.head_connection or (model.mtp and model.mtp.head_connection):
            return stream[:, : model.residual_width]
        assert self._head is not None
        return as_rows(self._head.collapsed(torch.as_tensor(stream, device=self._backend.device)))

    def _run_for_tails(
        self, layers: range, inputs: bytes, batch: Batch, tails: Sequence[int]
    ) -> tuple[Tensor, list[int]]:
        """Runs `layers`, of which the last only writes its cache for the rows before each chunk's tail.

        It returns the tails' residual stream, and the rows that were not finite before the last layer.
        """
        final = self._forward_pass(layers[-1:], batch.context)
        if len(layers) > 1:
            rows, _, non_finite_rows = self._recorded_pass(layers[:-1], batch.context)(inputs, batch)
        else:
            rows = np.frombuffer(bytearray(inputs), np.uint8).reshape(batch.rows, final.row_bytes)
            non_finite_rows = []
        x = final.stack.run_tail_rows(final.read_input(torch.as_tensor(rows).view(torch.uint8)), batch, tails)
        wait_for(self._backend.device)
        return x, non_finite_rows

    @property
    def _tables(self) -> dict[str, Any]:
        """The loaded matrices that have a row for each token, by the names of their tensors."""
        tables = dict(self.mtp.head.tables) if self.mtp else {}
        if self._embedding:
            tables[self.architecture.embedding.name] = self._embedding.table
        if self._head:
            tables[self.architecture.output.name] = self._head.output
        return tables

    def _num_through_last_cache(self, layers: range) -> int:
        """Returns how many of `layers` there are up to and including the last that owns a cache."""
        return next((i + 1 - layers.start for i in reversed(layers) if self.kv[i]), 0)

    def _caches_for(self, index: int) -> Caches:
        borrowed = self.architecture.blocks[index].borrowed_caches
        return *(self.kv[layer][number] for layer, number in borrowed), *self.kv[index]

    def _rank_local_inputs(self, layers: range, inputs: bytes) -> bytes:
        return (
            to_rank_local_tokens(inputs, self.architecture) if self._tp_group and not layers.start else inputs
        )

    def _recorded_pass(
        self, layers: range, context: int, *, with_head: bool = False, unrounded: bool = False
    ) -> RecordedPass:
        key = layers.start, layers.stop, context, with_head, unrounded
        if key not in self._passes:
            self._passes[key] = self._backend.record(
                self._forward_pass(layers, context, with_head=with_head, unrounded=unrounded)
            )
        return self._passes[key]

    def _forward_pass(
        self, layers: range, context: int, *, with_head: bool = False, unrounded: bool = False
    ) -> ForwardPass:
        assert self._head or not with_head
        embedding, head = None if layers.start else self._embedding, self._head if with_head else None
        return ForwardPass(embedding, self._stack(layers, context), head, unrounded)

    def _stack(self, layers: range, context: int) -> LayerStack:
        """Pairs `layers` with their caches, and picks the RoPE frequencies for the planned `context`."""
        frequencies = {
            rope: short if (context or self.architecture.context) <= rope.short_context else usual
            for rope, (short, usual) in self._frequencies.items()
        }
        held = [(self.layers[index], self._caches_for(index)) for index in layers]
        return LayerStack(
            self._backend, self.architecture, held, frequencies, self.options.wire_type, layers.start
        )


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
