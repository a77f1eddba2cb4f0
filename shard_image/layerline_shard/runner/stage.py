"""Runs a step through this shard's stage of the pipeline."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from layerline.protocol.proto.layerline_pb2 import SequenceChunk, Step, StepResult
from layerline_shard.backends.batch import Batch, batch_of
from layerline_shard.backends.device_copies import Moment, start_download
from layerline_shard.backends.interface import Backend, Rows
from layerline_shard.backends.queued_pass import PassInputs, Report
from layerline_shard.device.cpu_throttle import CpuThrottle
from layerline_shard.kv_cache.sequence_slots import SequenceSlots
from layerline_shard.runner.draft.proposer import DraftModelProposer
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.sampling.sampler import Sampler
from layerline_shard.sampling.selection import create_sampler

Outcome = Step | StepResult  # the step itself, updated for the next stage, or its result if it ends here


@dataclass(eq=False)
class QueuedStep:
    """A step whose work the device has been given. `finish` waits for that, and is called once."""

    finish: Callable[[], Outcome]
    outcome: Outcome | Exception | None = None


@dataclass(eq=False)
class Stage:
    """The range of layers that this shard runs under one epoch. The last stage also samples.

    A step is queued, under the step lock, and then collected, which needs no lock and may happen on another
    thread. Meanwhile later steps may be queued, and the device runs them in order.
    """

    name: str
    epoch: int
    model: ModelRunner
    layers: range
    backend: Backend[Any]
    threads: int
    proposer: DraftModelProposer | None = None
    # These are upper bounds on `threads`, for steps with and without a chunk of a prompt.
    prefill_threads: int | None = None
    decode_threads: int | None = None
    throttle: CpuThrottle = field(default_factory=CpuThrottle)
    # This offers the output to the next stage's device. It returns the rows' name there, or None to decline.
    hand_over: Callable[[Rows], bytes | None] | None = None

    def __post_init__(self) -> None:
        self._slots = SequenceSlots(
            self.model.kv, self.layers, self.backend.device, in_place=self.model.queues
        )
        self._uncollected = deque[QueuedStep]()
        self._collecting = threading.Lock()
        self._last_ended = 0.0, 0.0

    @property
    def is_whole(self) -> bool:
        """Whether the stage has every layer, so that it samples the tokens that it goes on to embed."""
        return len(self.layers) == self.model.architecture.layers

    def run(self, step: Step, received: PassInputs = None) -> Outcome:
        return self.collect(self.queue(step, received))

    def queue(self, step: Step, received: PassInputs = None) -> QueuedStep:
        """Applies the step's operations on pages and slots, and queues its rows for this stage's layers.

        `received` has any activations that came by another way. Raises ValueError for a malformed step.
        """
        started, chunks, model = _clocks(), step.chunks[:], self.model
        if (count := len(step.decodes.slots) // 4 + len(chunks)) > model.step_rows:
            raise ValueError(f"a step has {count} chunks")
        if step.next_layer != self.layers.start:
            raise ValueError(
                f"it starts at layer {self.layers.start} and was sent {step.next_layer}; check the addresses"
            )
        step.next_layer = self.layers.stop
        stop_layer = step.stop_layer or model.architecture.layers
        if stop_layer > model.architecture.layers:
            raise ValueError(f"a step stops at layer {stop_layer}, past the model's end")
        model.kv.free_and_move(self.layers, step)
        if step.HasField("rows") and step.rows.layer in self.layers:
            model.kv.write_rows(step.rows, model.architecture.rank)
            step.rows.ClearField("data")  # The last stage's MTP head must still learn of the pages.
        if not count:
            return self._enqueue(lambda: step if self.layers.stop < stop_layer else StepResult(id=step.id))

        # The count is set at every step, also because torch keeps a separate one for each calling thread.
        self._use_threads(chunks)
        batch = self._batch_for(step, chunks)
        inputs = (step.activations if received is None else received) if self.layers.start else None
        try:
            if self.layers.stop < stop_layer:
                return self._queue_for_next_stage(step, inputs, batch, started)
            layers = range(self.layers.start, stop_layer)
            return self._queue_to_samples(step, chunks, layers, inputs, batch, started)
        except BaseException:
            self._slots.forget(batch)
            raise

    def collect(self, queued: QueuedStep) -> Outcome:
        """Waits until the device has run a step, whose rows are then in the KV, and returns its outcome."""
        with self._collecting:
            while queued.outcome is None:
                oldest = self._uncollected.popleft()
                try:
                    oldest.outcome = oldest.finish()
                except Exception as error:
                    oldest.outcome = error
        if isinstance(queued.outcome, Exception):
            raise queued.outcome
        return queued.outcome

    @cached_property
    def _sampler(self) -> Sampler:
        vocabulary = self.model.architecture.vocabulary
        return create_sampler(self.backend, vocabulary, self._non_finite_error("logits"))

    def _enqueue(self, finish: Callable[[], Outcome]) -> QueuedStep:
        """Returns a step that is collected by one wait for the device, and then a call of `finish`."""
        done = Moment(self.backend.device)

        def wait_and_finish() -> Outcome:
            done.wait()
            return finish()

        self._uncollected.append(queued := QueuedStep(wait_and_finish))
        return queued

    def _use_threads(self, chunks: Sequence[SequenceChunk]) -> None:
        confinement = self.model.confinement
        prefilling = any(chunk.length > 1 + len(chunk.draft_tokens) for chunk in chunks)
        limit = self.prefill_threads if prefilling else self.decode_threads
        self.model.experts.limit_threads(limit)
        wanted = min(self.threads, limit or self.threads)
        self.backend.use_threads(min(wanted, len(confinement.cpus)) if confinement else wanted)

    def _batch_for(self, step: Step, chunks: Sequence[SequenceChunk]) -> Batch:
        model = self.model
        if not (step.decodes.slots or any(chunk.slot for chunk in chunks)):
            return batch_of(chunks, step.context, step.tokens[:], model.step_rows)
        if step.stop_layer:
            raise ValueError("a step that stops short of the head names no slot")
        batch = self._slots.batch_for(
            step, chunks, step.context or model.architecture.context, model.step_rows
        )
        if self.is_whole:
            # The MTP head reads the tokens again after the step has sampled its next ones.
            self._slots.feed_tokens(batch, chunks, on_host=model.host_needs_tokens or bool(model.mtp))
        return batch

    def _queue_for_next_stage(
        self, step: Step, inputs: PassInputs, batch: Batch, started: tuple[float, float]
    ) -> QueuedStep:
        output, report = self.model.queue(self.layers, inputs, batch)
        name = self.hand_over(output) if self.hand_over else None
        rows = None if name else start_download(output)

        def finish() -> Step:
            step.activations, step.activations_buffer = b"" if rows is None else rows.tobytes(), name or b""
            num_decodes = len(batch.chunks) - len(step.chunks)
            for index, error in self._report(step, batch, report, self.layers).items():
                if index < num_decodes:
                    step.decodes.errors[index] = error
                else:
                    step.chunks[index - num_decodes].error = error
            self._record_stage_time(step, started)
            return step

        return self._enqueue(finish)

    def _queue_to_samples(
        self,
        step: Step,
        chunks: Sequence[SequenceChunk],
        layers: range,
        inputs: PassInputs,
        batch: Batch,
        started: tuple[float, float],
    ) -> QueuedStep:
        model, sampler = self.model, self._sampler
        plan = sampler.plan(step.decodes, chunks, model.step_rows)
        has_head = layers.stop == model.architecture.layers
        if plan.rows and not has_head:
            raise ValueError("a step that stops short of the head samples nothing")
        mtp = model.mtp if has_head and model.mtp and model.mtp.working else None
        follow: Callable[[StepResult], None] | None = None
        if mtp:
            (logits, report), stream = model.queue_keeping_stream(layers, inputs, batch, plan.tails)
            follow = partial(mtp.follow_step, plan, batch=batch, stream=stream)
        else:
            logits, report = model.queue_to_logits(layers, inputs, batch, plan.tails)
        pending = sampler.queue(plan, logits, self._slots.last_tokens)
        proposer = self.proposer if self.proposer and plan.wants_drafts else None

        def finish() -> StepResult:
            result = sampler.collect(pending, self._report(step, batch, report, layers))
            if follow:
                follow(result)
            self._record_stage_time(step, started)
            if proposer:
                proposer.add_drafts(plan, result)
            elif mtp:
                mtp.propose()
            result.id = step.id
            result.layer_seconds.extend(step.layer_seconds)
            result.stage_seconds.extend(step.stage_seconds)
            return result

        queued = self._enqueue(finish)
        if mtp or proposer:
            self.collect(queued)  # They run passes of their own, which need the step lock.
        return queued

    def _report(self, step: Step, batch: Batch, report: Report, layers: range) -> dict[int, str]:
        """Appends the time per layer to the step, and returns its errors so far, by the batch's chunks."""
        seconds, non_finite_rows = report()
        step.layer_seconds.append(seconds / len(layers))
        chunks = step.chunks
        num_decodes, errors = len(batch.chunks) - len(chunks), {}
        if non_finite_rows:
            non_finite = set(non_finite_rows)
            drafted = [0] * num_decodes + [len(chunk.draft_tokens) for chunk in chunks]
            for index, (row, length, *_) in enumerate(batch.chunks.tolist()):
                # A draft token's row matters only if it is accepted, and its logits then show the fault.
                if not non_finite.isdisjoint(range(row, row + length - drafted[index])):
                    errors[index] = self._non_finite_error("activations")
        if layers.start:
            errors.update(
                (index, error) for index, error in step.decodes.errors.items() if index < num_decodes
            )
            errors.update((index, own.error) for index, own in enumerate(chunks, num_decodes) if own.error)
        return errors

    def _record_stage_time(self, step: Step, started: tuple[float, float]) -> None:
        """Appends the stage's time to the step, and corrects its layer time for any CPU limit.

        The time that the step spent behind an earlier one belongs to that one.
        """
        (wall, cpu), self._last_ended = max(started, self._last_ended), _clocks()
        seconds = self._last_ended[0] - wall
        step.stage_seconds.append(seconds)
        step.layer_seconds[-1] *= self.throttle.stretch(seconds, self._last_ended[1] - cpu)

    def _non_finite_error(self, what: str) -> str:
        return f"shard {self.name} produced {what} that are not finite"


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()
