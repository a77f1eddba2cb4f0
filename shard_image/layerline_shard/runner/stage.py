"""This shard's place in the ring under one epoch: what it does to a step."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from layerline.protocol.plan import MAX_STEP_CHUNKS
from layerline.protocol.proto.layerline_pb2 import Sample, SequenceChunk, Step, StepResult
from layerline_shard.backends.batch import Batch, batch_of
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.interface import Backend, PassOutput, Rows, SampleRequest
from layerline_shard.device.cpu_throttle import CpuThrottle
from layerline_shard.model.forward_pass import pack_tokens
from layerline_shard.runner.draft.proposer import DraftModelProposer
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.sampling.sample_and_verify import num_logit_rows, sample_chunk


@dataclass(frozen=True)
class Stage:
    name: str
    epoch: int
    model: ModelRunner
    layers: range
    backend: Backend[Any]
    threads: int
    proposer: DraftModelProposer | None = None
    # Upper bounds on `threads`, for steps with and without a chunk of a prompt.
    prefill_threads: int | None = None
    decode_threads: int | None = None
    throttle: CpuThrottle = field(default_factory=CpuThrottle)

    def run(self, step: Step) -> Step | StepResult:
        """Returns the step for the next stage, or its result if it ends here."""
        started, cpu_started, spans = time.perf_counter(), time.process_time(), step.chunks[:]
        if len(spans) > MAX_STEP_CHUNKS:
            raise ValueError(f"a step has {len(spans)} spans")
        if step.next_layer != self.layers.start:
            raise ValueError(
                f"it starts at layer {self.layers.start} and was sent {step.next_layer}; check the addresses"
            )
        step.next_layer = self.layers.stop
        final = step.stop_layer or self.model.architecture.layers
        if final > self.model.architecture.layers:
            raise ValueError(f"a step stops at layer {final}, past the model's end")
        if step.free_pages:
            self.model.kv.free(step.free_pages)
        if step.moved_pages:
            self.model.kv.copy(self.layers, step.moved_pages)
        if step.HasField("rows") and step.rows.layer in self.layers:
            self.model.kv.write_rows(step.rows, self.model.architecture.rank)
            step.ClearField("rows")
        if not spans:
            return step if self.layers.stop < final else StepResult(id=step.id)

        # At every step, also because torch keeps a count for each thread.
        self.backend.use_threads(self._threads_for(spans))
        batch = batch_of(spans, step.context)
        given = step.activations if self.layers.start else pack_tokens(step.tokens[:])
        if self.layers.stop < final:
            outcome = self.model.forward(self.layers, given, batch)
            self._note(step, outcome, self.layers)
            step.ClearField("tokens")
            step.activations = to_host(outcome.rows).tobytes()
            self._stamp(step, started, cpu_started)
            return step
        samples = self._run_last_stage(step, spans, range(self.layers.start, final), given, batch)
        self._stamp(step, started, cpu_started)
        if self.proposer:
            self.proposer.propose(spans, samples)
        return StepResult(
            id=step.id, samples=samples, layer_seconds=step.layer_seconds, stage_seconds=step.stage_seconds
        )

    def _stamp(self, step: Step, started: float, cpu_started: float) -> None:
        seconds = time.perf_counter() - started
        step.stage_seconds.append(seconds)
        step.layer_seconds[-1] *= self.throttle.stretch(seconds, time.process_time() - cpu_started)

    def _threads_for(self, spans: Sequence[SequenceChunk]) -> int:
        confinement = self.model.confinement
        prefilling = any(span.length > 1 + len(span.draft_tokens) for span in spans)
        wanted = (self.prefill_threads if prefilling else self.decode_threads) or self.threads
        return min(self.threads, wanted, len(confinement.cpus) if confinement else wanted)

    def _run_last_stage(
        self, step: Step, spans: Sequence[SequenceChunk], layers: range, given: bytes, batch: Batch
    ) -> list[Sample]:
        tails = list(map(num_logit_rows, spans))
        if sum(tails) > MAX_STEP_CHUNKS:
            raise ValueError(f"a step samples {sum(tails)} positions")
        if layers.stop < self.model.architecture.layers and any(tails):
            raise ValueError("a step that stops short of the head samples nothing")
        outcome = self.model.forward_to_logits(layers, given, batch, tails)
        self._note(step, outcome, layers)
        draws = [
            SampleRequest(span.sampling, span.position + span.length - count + 1 + index)
            for span, count in zip(spans, tails, strict=True)
            for index in range(count)
        ]
        token_of = self.backend.sample(outcome.rows, draws)
        return [
            self._sample(span, range(end - count, end), token_of, outcome.rows)
            for span, count, end in zip(spans, tails, accumulate(tails), strict=True)
        ]

    def _note(self, step: Step, outcome: PassOutput, layers: range) -> None:
        step.layer_seconds.append(outcome.seconds / len(layers))
        if not outcome.broken:
            return
        broken, first = set(outcome.broken), 0
        for span in step.chunks:
            # A broken guess counts only if it is accepted, and its logits then tell.
            if not (
                span.error or broken.isdisjoint(range(first, first + span.length - len(span.draft_tokens)))
            ):
                span.error = self._non_finite_error("activations")
            first += span.length

    def _sample(
        self, span: SequenceChunk, rows: range, token_of: Callable[[int], int], logits: Rows
    ) -> Sample:
        if span.error or not rows:
            return Sample(error=span.error)
        try:
            return sample_chunk(span, rows, token_of, logits)
        except FloatingPointError:
            return Sample(error=self._non_finite_error("logits"))

    def _non_finite_error(self, what: str) -> str:
        return f"shard {self.name} produced {what} that are not finite"
