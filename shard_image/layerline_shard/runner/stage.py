"""Runs a step through this shard's stage of the pipeline."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from layerline.protocol.proto.layerline_pb2 import Sample, SequenceChunk, Step, StepResult
from layerline_shard.backends.batch import Batch, batch_of
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.interface import Backend, PassOutput, Rows, SampleRequest
from layerline_shard.device.cpu_throttle import CpuThrottle
from layerline_shard.model.forward_pass import pack_tokens
from layerline_shard.runner.draft.proposer import DraftModelProposer
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.runner.mtp_proposer import MtpProposer
from layerline_shard.sampling.sample_and_verify import num_logit_rows, sample_chunk


@dataclass(frozen=True)
class Stage:
    """The range of layers that this shard runs under one epoch. The last stage also samples."""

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

    def run(self, step: Step) -> Step | StepResult:
        """Applies the step's operations on pages and slots, and runs its chunks through this stage's layers.

        It returns `step` itself, updated for the next stage, or the step's result if it ends here. Raises
        ValueError for a malformed step.
        """
        started, cpu_started, chunks = time.perf_counter(), time.process_time(), step.chunks[:]
        if len(chunks) > self.model.step_rows:
            raise ValueError(f"a step has {len(chunks)} chunks")
        if step.next_layer != self.layers.start:
            raise ValueError(
                f"it starts at layer {self.layers.start} and was sent {step.next_layer}; check the addresses"
            )
        step.next_layer = self.layers.stop
        stop_layer = step.stop_layer or self.model.architecture.layers
        if stop_layer > self.model.architecture.layers:
            raise ValueError(f"a step stops at layer {stop_layer}, past the model's end")
        self.model.kv.free_and_move(self.layers, step)
        if step.HasField("rows") and step.rows.layer in self.layers:
            self.model.kv.write_rows(step.rows, self.model.architecture.rank)
            step.rows.ClearField("data")  # The last stage's MTP head must still learn of the pages.
        if not chunks:
            return step if self.layers.stop < stop_layer else StepResult(id=step.id)

        # The count is set at every step, also because torch keeps a separate one for each calling thread.
        self.backend.use_threads(self._threads_for(chunks))
        tokens = step.tokens[:]
        batch = batch_of(chunks, step.context, tokens)
        inputs = step.activations if self.layers.start else pack_tokens(tokens)
        if self.layers.stop < stop_layer:
            output = self.model.forward(self.layers, inputs, batch)
            self._record_output(step, output, self.layers)
            step.activations = to_host(output.rows).tobytes()
            self._record_stage_time(step, started, cpu_started)
            return step
        mtp = self.model.mtp if stop_layer == self.model.architecture.layers else None
        mtp = mtp if mtp and mtp.working else None
        samples = self._run_last_stage(step, chunks, range(self.layers.start, stop_layer), inputs, batch, mtp)
        self._record_stage_time(step, started, cpu_started)
        if self.proposer:
            self.proposer.propose(chunks, samples)
        elif mtp:
            mtp.propose()
        return StepResult(
            id=step.id, samples=samples, layer_seconds=step.layer_seconds, stage_seconds=step.stage_seconds
        )

    def _record_stage_time(self, step: Step, started: float, cpu_started: float) -> None:
        """Appends the stage's time to the step, and corrects its layer time for any CPU limit."""
        seconds = time.perf_counter() - started
        step.stage_seconds.append(seconds)
        step.layer_seconds[-1] *= self.throttle.stretch(seconds, time.process_time() - cpu_started)

    def _threads_for(self, chunks: Sequence[SequenceChunk]) -> int:
        confinement = self.model.confinement
        prefilling = any(chunk.length > 1 + len(chunk.draft_tokens) for chunk in chunks)
        wanted = (self.prefill_threads if prefilling else self.decode_threads) or self.threads
        self.model.experts.limit_threads(self.prefill_threads if prefilling else self.decode_threads)
        return min(self.threads, wanted, len(confinement.cpus) if confinement else wanted)

    def _run_last_stage(
        self,
        step: Step,
        chunks: Sequence[SequenceChunk],
        layers: range,
        inputs: bytes,
        batch: Batch,
        mtp: MtpProposer | None,
    ) -> list[Sample]:
        """Computes the logits that the chunks need, and returns a sample for each chunk."""
        tails = list(map(num_logit_rows, chunks))
        if sum(tails) > self.model.step_rows:
            raise ValueError(f"a step samples {sum(tails)} positions")
        if layers.stop < self.model.architecture.layers and any(tails):
            raise ValueError("a step that stops short of the head samples nothing")
        if mtp:
            output, stream = self.model.forward_keeping_stream(layers, inputs, batch, tails)
        else:
            output = self.model.forward_to_logits(layers, inputs, batch, tails)
        self._record_output(step, output, layers)
        draws = [
            SampleRequest(chunk.sampling, chunk.position + chunk.length - count + 1 + index)
            for chunk, count in zip(chunks, tails, strict=True)
            for index in range(count)
        ]
        token_of = self.backend.sample(output.rows, draws)
        samples = [
            self._sample(chunk, range(end - count, end), token_of, output.rows)
            for chunk, count, end in zip(chunks, tails, accumulate(tails), strict=True)
        ]
        if mtp:
            mtp.follow(chunks, samples, batch, stream)
        return samples

    def _record_output(self, step: Step, output: PassOutput, layers: range) -> None:
        """Appends the time per layer to the step, and fails each chunk whose activations are not finite."""
        step.layer_seconds.append(output.seconds / len(layers))
        if not output.non_finite_rows:
            return
        non_finite, first = set(output.non_finite_rows), 0
        for chunk in step.chunks:
            # A draft token's row matters only if the token is accepted, and its logits then show the fault.
            rows = range(first, first + chunk.length - len(chunk.draft_tokens))
            if not (chunk.error or non_finite.isdisjoint(rows)):
                chunk.error = self._non_finite_error("activations")
            first += chunk.length

    def _sample(
        self, chunk: SequenceChunk, rows: range, token_of: Callable[[int], int], logits: Rows
    ) -> Sample:
        if chunk.error or not rows:
            return Sample(error=chunk.error)
        try:
            return sample_chunk(chunk, rows, token_of, logits)
        except FloatingPointError:
            return Sample(error=self._non_finite_error("logits"))

    def _non_finite_error(self, what: str) -> str:
        return f"shard {self.name} produced {what} that are not finite"
