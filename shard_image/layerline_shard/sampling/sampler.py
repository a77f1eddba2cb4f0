"""The part of a stage's sampler that is the same on every device: its sequence slots and its checks."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerline.protocol.plan import MAX_STEP_ROWS, sequence_slots_for
from layerline.protocol.proto.layerline_pb2 import Decodes, Sample, Sampling, SequenceChunk, StepResult
from layerline_shard.backends.interface import Rows
from layerline_shard.sampling.sample_plan import ChunkPlan, SamplePlan
from layerline_shard.sampling.sequence_state import SequenceState

NUM_SLOTS = sequence_slots_for(MAX_STEP_ROWS)
_FAILED = np.int32(-1).tobytes()  # No two tokens make these bytes between them, since each has a zero.
# This draws a draft token from each row of logits, with those settings and for that position, but with no
# logits processor. It returns each token with its probability, or -1 if a logit is not finite.
DrawDrafts = Callable[[Rows, Sequence[Sampling], Sequence[int]], list[tuple[int, float]]]


class Draws(NamedTuple):
    """What a step has sampled. Where a logit is not finite, a token is -1 and a sample is None."""

    tokens: NDArray[np.int32]  # the decodes'
    scores: NDArray[np.int32] | None  # as `StepResult.decode_scores`
    samples: list[Sample | None]  # the chunks'


class Sampler(ABC):
    """Samples the steps of one stage in one epoch, and keeps each sequence slot's state between them.

    A step goes through `plan`, `queue` and `collect`. The next step may be planned and queued before this
    one is collected, even while another thread collects it. Steps are collected in order.
    """

    def __init__(self, vocabulary: int, non_finite_error: str) -> None:
        self._vocabulary, self._non_finite_error = vocabulary, non_finite_error
        self._states: list[SequenceState | None] = [None] * NUM_SLOTS
        # The position of each slot's last sampled token, or -1 while that is not known.
        self._positions = np.full(NUM_SLOTS, -1, np.int64)
        self._states_lock = threading.RLock()  # for a thread that collects while another plans and queues

    def plan(self, decodes: Decodes, chunks: Sequence[SequenceChunk], max_rows: int) -> SamplePlan:
        """Works out which rows need logits. Raises ValueError if the step does not fit the slots."""
        columns = np.frombuffer(decodes.slots + decodes.positions, "<u4").astype(np.int64)
        rows = len(decodes.slots) // 4
        slots, positions = columns[:rows], columns[rows:]
        if self._positions.take(slots, mode="clip").tobytes() != positions.tobytes():
            raise ValueError("a decode does not go on from the token that its slot sampled last")
        scored = None
        if alternatives := decodes.alternatives:
            scored = np.minimum(np.frombuffer(alternatives, "<u4"), 1 + self._vocabulary, dtype=np.int64)
            if len(scored) != rows:
                raise ValueError(f"a step has {rows} decodes, and alternatives for {len(scored)}")
            scored = scored if scored.any() else None
        tails, planned = [1] * rows, []
        for chunk in chunks:
            planned.append(own := self._plan_chunk(chunk, rows))
            tails.append(own.sampled.stop - rows)
            rows = own.sampled.stop
        if rows > max_rows:
            raise ValueError(f"a step samples {rows} positions")
        return SamplePlan(slots, positions + 1, scored, planned, tails, rows, max_rows)

    def queue(self, plan: SamplePlan, logits: Rows, last_tokens: Tensor) -> Callable[[], Draws]:
        """Queues the step's work without waiting for a device, and returns what `collect` takes.

        That work writes each slot's new token to `last_tokens`. Work that is queued later may overwrite
        `logits`.
        """
        self._positions[plan.decode_slots] = plan.decode_positions
        for own in plan.chunks:
            if own.state and own.slot:
                self._positions[own.slot] = -1 if own.draft_tokens else own.position
        return self._start(plan, logits, last_tokens)

    def collect(self, pending: Callable[[], Draws], errors: Mapping[int, str]) -> StepResult:
        """Returns the step's tokens and samples. The device must have done what `queue` gave it.

        `errors` fails those of the step's decodes and chunks, which are numbered together.
        """
        tokens, scores, samples = pending()
        result = StepResult(decoded=(decoded := tokens.tobytes()))
        if scores is not None:
            result.decode_scores = scores.tobytes()
        if _FAILED in decoded:
            result.decoded = np.maximum(tokens, 0).tobytes()
            for index in np.flatnonzero(tokens < 0).tolist():
                result.decode_errors[index] = self._non_finite_error
        for index, error in errors.items():
            if index < len(tokens):
                result.decode_errors[index] = error
            else:
                samples[index - len(tokens)] = Sample(error=error)
        if samples:
            result.samples.extend([sample or Sample(error=self._non_finite_error) for sample in samples])
        return result

    @abstractmethod
    def _start(self, plan: SamplePlan, logits: Rows, last_tokens: Tensor) -> Callable[[], Draws]:
        """Starts sampling. Each sample must go through `_advance` before its slot's state is next read."""

    def _advance(self, own: ChunkPlan, sample: Sample | None) -> None:
        """Adds what a chunk has yielded to its sequence's state."""
        if (state := own.state) is None or sample is None:
            return
        if own.has_history:
            state.history, state.scope = own.chunk.draft.history[:], own.chunk.draft.scope
        accepted = sample.accepted if own.draft_tokens else 0
        state.extend([*own.draft_tokens[:accepted], sample.token])
        if own.draft_tokens and self._states[own.slot] is state:
            self._positions[own.slot] = own.position + accepted

    def _plan_chunk(self, chunk: SequenceChunk, first_row: int) -> ChunkPlan:
        slot, length, drafted, masks = chunk.slot, chunk.length, chunk.draft_tokens[:], chunk.masks[:]
        state = self._state_for(chunk, slot, only_samples=length == 1 + len(drafted))
        targets = chunk.scoring.targets[:] if chunk.HasField("scoring") else None
        num_scored, num_sampled = len(targets or ()), 1 + len(drafted) if state else 0
        if num_scored + num_sampled > length or len(drafted) >= length:
            raise ValueError(
                f"a chunk of {length} tokens has {len(drafted)} draft tokens and {num_scored} targets"
            )
        # A kernel would read outside its row where the host raises an error.
        if (named := drafted + targets if targets else drafted) and max(named) >= self._vocabulary:
            raise ValueError("a chunk has a target or a draft token outside the vocabulary")
        if masks and len(masks) < num_sampled:
            raise ValueError(f"a chunk samples {num_sampled} positions and has {len(masks)} masks")
        scored = range(first_row, first_row + num_scored)
        sampled, position = (
            range(scored.stop, scored.stop + num_sampled),
            chunk.position + length - len(drafted),
        )
        has_history = chunk.HasField("draft") and bool(chunk.draft.history)
        return ChunkPlan(chunk, state, scored, sampled, slot, position, drafted, masks, targets, has_history)

    def _state_for(self, chunk: SequenceChunk, slot: int, *, only_samples: bool) -> SequenceState | None:
        """Returns the state that a chunk samples with, after replacing its slot's if it starts afresh."""
        if slot >= NUM_SLOTS:
            raise ValueError(f"a chunk names sequence slot {slot}")
        if chunk.samples_again:
            continues = only_samples and self._positions.item(slot) == chunk.position
            if not (continues and chunk.follows) or chunk.HasField("sampling"):
                raise ValueError("a chunk does not go on from the token that its slot sampled last")
            return self._states[slot]
        state = SequenceState(chunk, self._vocabulary) if chunk.HasField("sampling") else None
        if slot:
            with self._states_lock:
                self._states[slot], self._positions[slot] = state, -1
        return state
