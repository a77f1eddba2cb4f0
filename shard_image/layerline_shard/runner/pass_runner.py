"""Runs batches through the loaded layers of one model revision."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.layout import Architecture
from layerline.models.rope import Rope
from layerline.protocol.model_location import ModelOptions
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import Moment, as_rows, row_index, to_device, to_host
from layerline_shard.backends.interface import Backend, PassOutput, RecordedPass, Rows
from layerline_shard.backends.queued_pass import (
    PassInputs,
    QueuedPass,
    QueueingBackend,
    QueueingPass,
    Report,
    as_byte_rows,
)
from layerline_shard.kv_cache.kv_pool import KvPool
from layerline_shard.model.embedding import Embedding, Head
from layerline_shard.model.forward_pass import ForwardPass, LayerStack, to_rank_local_tokens
from layerline_shard.model.layers import Layer
from layerline_shard.model.mixer import Caches
from layerline_shard.model.wire_rows import WireRows

# This is roughly the share of a layer's work that comes after its keys and values are stored.
_SKIPPED_SHARE = 0.8


class PassRunner:
    """The part of `ModelRunner` that runs what is loaded. `frequencies` has RoPE's short and usual ones.

    On a `QueueingBackend`, the methods that queue a pass never wait for the device.
    """

    def __init__(
        self,
        model: Architecture,
        backend: Backend[Any],
        options: ModelOptions,
        frequencies: Mapping[Rope, Sequence[NDArray[np.float64]]],
    ) -> None:
        self.architecture = model
        self.options = options
        self.kv = KvPool([layer.caches for layer in model.blocks], options, backend.device)
        self.layers: dict[int, Layer] = {}
        self._backend = backend
        self._queueing = backend if isinstance(backend, QueueingBackend) else None
        self._frequencies = frequencies
        self._ngram_layers = [index for index, block in enumerate(model.blocks) if block.ngram_embedding]
        self._embedding: Embedding | None = None
        self._head: Head | None = None
        # Recorded passes keep weights and KV memory alive, so they are cleared whenever either is released.
        self._passes: dict[tuple[int, int, int, bool, bool], RecordedPass] = {}

    @property
    def queues(self) -> bool:
        """Whether the backend is a `QueueingBackend`."""
        return self._queueing is not None

    @property
    def host_needs_tokens(self) -> bool:
        """Whether a batch must have all its tokens, because the host or a backend on it reads them."""
        return not self._queueing or bool(self._ngram_layers) or self.architecture.ranks > 1

    def forward(self, layers: range, inputs: PassInputs, batch: Batch) -> PassOutput:
        """Runs `layers` on packed tokens or on rows of the wire type, and returns rows of the wire type."""
        return self._finished(self.queue(layers, inputs, batch))

    def forward_to_logits(
        self, layers: range, inputs: PassInputs, batch: Batch, tails: Sequence[int]
    ) -> PassOutput:
        """Runs `layers` and the head, and returns the logits of the last `tails[i]` rows of each chunk.

        The other rows go only as far as later tokens need: until the last cache in `layers` is written.
        """
        return self._finished(self.queue_to_logits(layers, inputs, batch, tails))

    def queue(self, layers: range, inputs: PassInputs, batch: Batch) -> QueuedPass:
        """Queues what `forward` does."""
        batch = self._begin_step(layers, batch)
        return self._queue(layers, self._rank_local_inputs(layers, inputs, batch), batch)

    def queue_to_logits(
        self, layers: range, inputs: PassInputs, batch: Batch, tails: Sequence[int]
    ) -> QueuedPass:
        """Queues what `forward_to_logits` does."""
        batch = self._begin_step(layers, batch)
        inputs = self._rank_local_inputs(layers, inputs, batch)
        if sum(tails) == batch.rows:
            return self._queue(layers, inputs, batch, with_head=True)
        caching = self._num_through_last_cache(layers)
        leading, trailing = layers[:caching], layers[caching:]
        rows, tail = batch.tails(tails)
        early: Report = _report_nothing
        if leading:
            x, early = self._queue_for_tails(leading, inputs, batch, rows, tail, len(layers))
            if not (trailing and rows):
                return QueuedPass(as_rows(self.logits(x) if rows else x), early)
            inputs = self._forward_pass(leading, batch.context).ending(x)
        elif not rows:
            return QueuedPass(np.empty((0, 0), np.float32), early)
        elif inputs is not None:
            given = self._input_rows(self._forward_pass(layers, batch.context), inputs, batch)
            inputs = given[row_index(rows, given.device)]
        logits, late = self._queue(trailing, inputs, tail, with_head=True)

        def report() -> tuple[float, list[int]]:
            (seconds, non_finite), (own_seconds, own_non_finite) = early(), late()
            return seconds or own_seconds, non_finite + [rows[row] for row in own_non_finite]

        return QueuedPass(logits, report)

    def queue_keeping_stream(
        self, layers: range, inputs: PassInputs, batch: Batch, tails: Sequence[int]
    ) -> tuple[QueuedPass, Rows]:
        """Returns what `queue_to_logits` does, and every row's hidden state for the MTP head."""
        batch, device = self._begin_step(layers, batch), self._backend.device
        if sum(tails) == batch.rows:
            whole = self._queue(layers, inputs, batch, unrounded=True)
            logits = self.logits(torch.as_tensor(whole.rows, device=device))
            return whole._replace(rows=as_rows(logits)), self._hidden_states(whole.rows)
        # A row that is not finite counts only as far as it would have been run without the MTP head.
        count = max(0, self._num_through_last_cache(layers) - 1)
        inputs, early = self._queue_leading(layers[:count], inputs, batch)
        stream, late = self._queue(layers[count:], inputs, batch, unrounded=True)
        x = torch.as_tensor(stream, device=device)[row_index(batch.tails(tails)[0], device)]

        def report() -> tuple[float, list[int]]:
            seconds, non_finite = early()
            return seconds + late()[0], non_finite

        return QueuedPass(as_rows(self.logits(x) if len(x) else x), report), self._hidden_states(stream)

    def embed(self, tokens: NDArray[np.int64]) -> Tensor:
        """Returns the input of `run` for the first layer, rounded as a step's would be."""
        assert self._embedding is not None
        stream = self._embedding.stream(tokens)
        WireRows(self._backend, self.architecture, self.options.wire_type).round_per_layer_embeddings(stream)
        return stream

    def run(self, layers: range, x: Tensor, batch: Batch) -> None:
        """Runs `layers` on `x` in place and without a recording, for callers that need every row."""
        batch = self._begin_step(layers, batch)
        self._stack(layers, batch.context).run(x, self._uploaded(batch))

    def logits(self, x: Tensor) -> Tensor:
        assert self._head is not None
        return self._head.logits(x)

    def _finished(self, queued: QueuedPass) -> PassOutput:
        Moment(self._backend.device).wait()
        return PassOutput(queued.rows, *queued.report())

    def _begin_step(self, layers: range, batch: Batch) -> Batch:
        """Notes what `layers` are about to write, and returns the batch with the rows of their tables."""
        blocks = [self.layers[index].ngrams for index in self._ngram_layers if index in layers]
        rows = {block.name: block.look_up(batch) for block in blocks if block}
        self.kv.mark_written(layers, batch)
        return replace(batch, host_rows=rows) if rows else batch

    def _hidden_states(self, stream: Rows) -> Rows:
        """Returns the residual streams if the MTP head takes them all, or else the final norm's input."""
        model = self.architecture
        if not model.head_connection or (model.mtp and model.mtp.head_connection):
            return stream[:, : model.residual_width]
        assert self._head is not None
        return as_rows(self._head.collapsed(torch.as_tensor(stream, device=self._backend.device)))

    def _queue_for_tails(
        self, layers: range, inputs: PassInputs, batch: Batch, rows: list[int], tail: Batch, num_timed: int
    ) -> tuple[Tensor, Report]:
        """Queues `layers`, of which the last only writes its cache for all but `rows`, which are `tail`.

        It gives those rows' residual stream, and the rows that were not finite before the last layer. Its
        time is as if `num_timed` layers had skipped no row, so that it compares with other stages'.
        """
        device, final = self._backend.device, self._forward_pass(layers[-1:], batch.context)
        start = Moment(device)
        inputs, early = self._queue_leading(layers[:-1], inputs, batch)
        uploaded = self._uploaded(batch)
        stream = final.read_input(self._input_rows(final, inputs, uploaded))
        x = final.stack.run_tail_rows(stream, uploaded, rows, self._uploaded(tail) if rows else tail)
        end, done = Moment(device), len(layers) - _SKIPPED_SHARE * (1 - len(rows) / batch.rows)
        return x, lambda: (end.seconds_since(start) * num_timed / done, early()[1])

    def _queue_leading(self, layers: range, inputs: PassInputs, batch: Batch) -> tuple[PassInputs, Report]:
        """Queues `layers`, which may be none, and returns the next layer's input."""
        if not layers:
            return inputs, _report_nothing
        rows, report = self._queue(layers, inputs, batch)
        return torch.as_tensor(rows), report

    def _uploaded(self, batch: Batch) -> Batch:
        return self._queueing.upload(batch) if self._queueing else batch

    def _input_rows(self, forward_pass: ForwardPass, inputs: PassInputs, batch: Batch) -> Tensor:
        """Returns a pass's input as rows of bytes. If that is the batch's tokens, it must be uploaded."""
        if inputs is None and self._queueing:
            return self._queueing.token_rows(batch)
        given = _packed(inputs, batch) if inputs is None else inputs
        rows = as_byte_rows(given, batch.rows, forward_pass.row_bytes)
        return rows if isinstance(rows, Tensor) else to_device(rows, self._backend.device)

    def _num_through_last_cache(self, layers: range) -> int:
        """Returns how many of `layers` there are up to and including the last that owns a cache."""
        return next((i + 1 - layers.start for i in reversed(layers) if self.kv[i]), 0)

    def _caches_for(self, index: int) -> Caches:
        borrowed = self.architecture.blocks[index].borrowed_caches
        return *(self.kv[layer][number] for layer, number in borrowed), *self.kv[index]

    def _rank_local_inputs(self, layers: range, inputs: PassInputs, batch: Batch) -> PassInputs:
        if layers.start or self.architecture.ranks == 1:
            return inputs
        return to_rank_local_tokens(_packed(inputs, batch), self.architecture)

    def _queue(
        self,
        layers: range,
        inputs: PassInputs,
        batch: Batch,
        *,
        with_head: bool = False,
        unrounded: bool = False,
    ) -> QueuedPass:
        """Queues a pass, which is recorded on its first use."""
        key = layers.start, layers.stop, batch.context, with_head, unrounded
        if not (recorded := self._passes.get(key)):
            recorded = self._passes[key] = self._backend.record(
                self._forward_pass(layers, batch.context, with_head=with_head, unrounded=unrounded)
            )
        if self._queueing:
            return cast("QueueingPass", recorded).queue(inputs, batch)
        rows, seconds, non_finite_rows = recorded(_packed(inputs, batch), batch)
        return QueuedPass(rows, lambda: (seconds, non_finite_rows))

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


def _report_nothing() -> tuple[float, list[int]]:
    return 0.0, []


def _packed(inputs: PassInputs, batch: Batch) -> bytes:
    if inputs is not None:
        return to_host(inputs).tobytes() if isinstance(inputs, Tensor) else inputs
    if batch.tokens is None:
        raise ValueError("a step lacks its tokens")
    return batch.tokens.tobytes()
