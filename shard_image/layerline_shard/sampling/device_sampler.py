"""Samples a step with the Triton kernels. Only ids and scores come back, and logits that were asked for."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.protocol.proto.layerline_pb2 import Sample, Sampling, Score
from layerline_shard.backends.cuda.backend import TritonBackend
from layerline_shard.backends.cuda.kernels import sample_table as column
from layerline_shard.backends.cuda.launcher import Launcher
from layerline_shard.backends.cuda.sampling import SampleBatch, SamplingKernels, settings_row
from layerline_shard.backends.device_copies import start_download, to_host, wait_for
from layerline_shard.backends.interface import Backend, Rows
from layerline_shard.sampling.count_rows import CountRows
from layerline_shard.sampling.sample_plan import ChunkPlan, SamplePlan
from layerline_shard.sampling.sampler import NUM_SLOTS, Draws, Sampler
from layerline_shard.sampling.sequence_state import SequenceState
from layerline_shard.sampling.table_builder import TableBuilder
from layerline_shard.sampling.verification import verify

_NO_RESULTS = np.zeros((0, 1), np.int32)


@dataclass(eq=False)
class _QueuedStep:
    """A step's copies from the device, which may not be read until the device has done its work."""

    plan: SamplePlan
    results: NDArray[np.int32]
    logits: dict[int, NDArray[np.float32]]  # by row
    tracked: list[tuple[int, SequenceState | None]]  # the decodes whose states keep their tokens
    draws: Draws | None = field(default=None, init=False)


class DeviceSampler(Sampler):
    """Keeps a row of the kernels' table for each slot, so that decodes take a few array operations in all.

    The device counts each token for the penalties as it samples it. The host counts it again when the step is
    collected, so that it can refill a row of counts that another sequence has taken.
    """

    def __init__(self, launch: Launcher, vocabulary: int, non_finite_error: str) -> None:
        super().__init__(vocabulary, non_finite_error)
        self._launch = launch
        self._kernels, self._count_rows = SamplingKernels(launch, vocabulary, 0), CountRows(0, NUM_SLOTS)
        # Slot 0 keeps these first settings, which serve the rows that are only scored.
        self._settings = np.tile(settings_row(Sampling()), (NUM_SLOTS, 1))
        # These say which slots have counts, and which have more than their row of settings.
        self._penalized, self._tracked = np.zeros(NUM_SLOTS, np.bool_), np.zeros(NUM_SLOTS, np.bool_)
        self._builder = TableBuilder(vocabulary)
        self._uncollected: deque[_QueuedStep] = deque()

    def _start(self, plan: SamplePlan, logits: Rows, last_tokens: Tensor) -> Callable[[], Draws]:
        if plan.rows and plan.max_rows != self._kernels.max_rows:
            # The old memory goes first, since the device may have no room for both.
            self._kernels = SamplingKernels(self._launch, self._vocabulary, 0)
            self._kernels = SamplingKernels(self._launch, self._vocabulary, plan.max_rows)
            self._count_rows = CountRows(self._kernels.num_count_rows, NUM_SLOTS)
        step = _QueuedStep(plan, _NO_RESULTS, {}, [])
        if plan.rows:
            numbers = self._tracked[plan.decode_slots].nonzero()[0]
            slots = plan.decode_slots[numbers].tolist()
            step.tracked = [
                (number, self._states[slot]) for number, slot in zip(numbers.tolist(), slots, strict=True)
            ]
            on_device = torch.as_tensor(logits, device=self._launch.device)
            step.results = start_download(self._kernels.run(self._batch(step), on_device, last_tokens))
            for own in plan.chunks:
                if own.state and own.state.sampling.return_logits:
                    step.logits |= {row: start_download(on_device[row]) for row in own.sampled}
        self._uncollected.append(step)
        return partial(self._read, step)

    def _batch(self, step: _QueuedStep) -> SampleBatch:
        plan = step.plan
        sampling = [own for own in plan.chunks if own.state]
        rows = self._settings_of(plan, sampling)
        rows[: len(plan.decode_slots), column.POSITION.value] = plan.decode_positions
        if not (plan.chunks or step.tracked) and plan.decode_scored is None:
            return SampleBatch(rows.reshape(-1), plan.rows)
        builder = self._builder
        builder.begin(rows)
        if plan.decode_scored is not None:
            builder.add_decode_scores(plan.decode_scored)
        if plan.chunks:
            builder.add_chunks(plan.chunks)
        if len(biased := rows[:, column.NUM_BIASES.value].nonzero()[0]):
            states = dict(step.tracked) | {row: own.state for own in sampling for row in own.sampled}
            builder.add_biases(biased, [state.biases for row in biased.tolist() if (state := states[row])])
        return builder.build(penalized=self._place_counts(plan, sampling, rows))

    def _settings_of(self, plan: SamplePlan, sampling: list[ChunkPlan]) -> NDArray[np.int32]:
        """Returns the settings of each of the step's rows. A chunk that starts afresh replaces its slot's."""
        if not plan.chunks:
            return self._settings.take(plan.decode_slots, axis=0)
        slots = plan.decode_slots.tolist()
        for own in plan.chunks:
            slots += [0] * len(own.scored) + [own.slot] * len(own.sampled)
        rows: NDArray[np.int32] = self._settings.take(slots, axis=0)
        for own in sampling:
            if not own.chunk.samples_again:
                rows[own.sampled.start : own.sampled.stop] = self._start_afresh(own)
            if own.has_history:
                self._tracked[own.slot] = True
        return rows

    def _start_afresh(self, own: ChunkPlan) -> NDArray[np.int32]:
        """Returns the settings that a chunk brings, and gives them to its slot if it has one."""
        state, slot = own.state, own.slot
        assert state
        row = settings_row(state.sampling)
        row[column.SLOT.value], row[column.NUM_BIASES.value] = slot, len(state.biases)
        if slot:
            self._settings[slot], self._penalized[slot] = row, bool(state.counts)
            self._tracked[slot] = bool(state.counts or len(state.biases))
            self._count_rows.release(slot)
        return row

    def _place_counts(self, plan: SamplePlan, sampling: list[ChunkPlan], rows: NDArray[np.int32]) -> bool:
        """Gives each penalised sequence a row of counts on the device. Returns whether there is any."""
        numbers = self._penalized[plan.decode_slots].nonzero()[0]
        chunks = [own for own in sampling if own.state and own.state.counts]
        if not (len(numbers) or chunks):
            return False
        slots, row_of = plan.decode_slots[numbers], self._count_rows.row_of
        self._count_rows.begin_step(np.concatenate([slots, np.array([own.slot for own in chunks], np.intp)]))
        for slot in slots[row_of[slots] < 0].tolist():
            self._fill_counts(slot, self._states[slot])
        rows[numbers, column.COUNTS.value] = row_of[slots]
        for own in chunks:
            if (row := int(row_of[own.slot])) < 0:
                row = self._fill_counts(own.slot, own.state)
            rows[own.sampled.start : own.sampled.stop, column.COUNTS.value] = row
        return True

    def _fill_counts(self, slot: int, state: SequenceState | None) -> int:
        assert state
        assert state.counts
        with self._states_lock:
            # This is rare, since the row that a sequence loses is the least recently used one.
            if any(_samples_for(step, state) for step in self._uncollected):
                wait_for(self._launch.device)
                self._read(self._uncollected[-1])
            self._kernels.set_counts(row := self._count_rows.take(slot), *state.counts.read())
        return row

    def _read(self, wanted: _QueuedStep) -> Draws:
        """Returns a step's draws, after adding those of every step up to it to their sequences' states."""
        with self._states_lock:
            while wanted.draws is None:
                step = self._uncollected.popleft()
                decoded = step.results[: len(step.plan.decode_slots), 0]
                tokens = decoded.tolist() if step.tracked else []
                for number, state in step.tracked:
                    if state and (token := tokens[number]) >= 0:
                        state.extend((token,))
                step.draws = Draws(
                    decoded, _decode_scores(step), [self._sample(own, step) for own in step.plan.chunks]
                )
            return wanted.draws

    def _sample(self, own: ChunkPlan, step: _QueuedStep) -> Sample | None:
        results = step.results

        def score_of(row: int, _: int) -> Score | None:
            pairs = results[row, : 2 + 2 * own.chunk.scoring.alternatives]
            tokens, logprobs = pairs[::2].tolist(), pairs.view(np.float32)[1::2].tolist()
            if tokens[0] < 0:
                return None
            return Score(logprob=logprobs[0], top_tokens=tokens[1:], top_logprobs=logprobs[1:])

        sample = verify(
            own, lambda row: results.item(row, 0), score_of, lambda row: step.logits[row].tobytes()
        )
        self._advance(own, sample)
        return sample


def draw_drafts(
    launch: Launcher, logits: Rows, settings: Sequence[Sampling], positions: Sequence[int]
) -> list[tuple[int, float]]:
    """Implements `DrawDrafts`, and waits for the device."""
    rows = np.stack(list(map(settings_row, settings)))
    rows[:, column.POSITION.value] = positions
    rows[:, [column.TYPICAL_P.value, column.ALTERNATIVES.value]] = 0
    kernels = SamplingKernels(launch, logits.shape[1], len(rows))
    batch = SampleBatch(rows.reshape(-1), len(rows), alternatives=0)
    results = to_host(kernels.run(batch, torch.as_tensor(logits, device=launch.device), launch.no_integers))
    logprobs = results.view(np.float32)[:, 1].tolist()
    return [
        (token, math.exp(logprob) if token >= 0 else 0.0)
        for token, logprob in zip(results[:, 0].tolist(), logprobs, strict=True)
    ]


def launcher_of(backend: Backend[Any]) -> Launcher:
    assert isinstance(backend, TritonBackend)
    return backend.launch


def _decode_scores(step: _QueuedStep) -> NDArray[np.int32] | None:
    """Returns the decodes' scores, with zeros for the words that the kernels have not written."""
    if (scored := step.plan.decode_scored) is None:
        return None
    words = step.results[: len(scored), : 2 * scored.max()]
    written = np.where(words[:, 0] < 0, 0, 2 * scored)
    return np.where(np.arange(words.shape[1]) < written[:, None], words, 0)


def _samples_for(step: _QueuedStep, state: SequenceState) -> bool:
    return any(other is state for _, other in step.tracked) or any(
        own.state is state for own in step.plan.chunks
    )
