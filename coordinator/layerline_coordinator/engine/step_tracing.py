"""Credits a step to the traces of the requests that it carries."""

import time
from collections import Counter
from collections.abc import Sequence as Items

from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.telemetry.request_trace import Phase, RequestTrace


class TracedStep:
    """Remembers how many tokens of each traced request a step carries. Make it as the step is sent."""

    def __init__(self, batch: ScheduledBatch) -> None:
        self._tokens: Counter[tuple[RequestTrace, Phase]] = Counter()
        for trace in [sequence.trace for sequence in batch.plain if sequence.trace]:
            self._tokens[trace, "decode"] += 1
        for (sequence, _), chunk in zip(batch.sequences, batch.step.chunks, strict=True):
            if sequence.trace:
                sequence.trace.dequeue()
                self._tokens[sequence.trace, _phase(sequence, chunk.position)] += chunk.length
        self._epoch, self._sent = batch.step.epoch, time.perf_counter()

    def complete(self, stage_seconds: Items[float]) -> None:
        """Adds the step and its time on each stage to those requests' traces."""
        for (trace, phase), tokens in self._tokens.items():
            trace.add_step(self._epoch, phase, tokens, self._sent, stage_seconds)


def _phase(sequence: Sequence, position: int) -> Phase:
    if position < sequence.max_computed_tokens:
        return "rebuild"
    newest = position >= len(sequence.tokens) - 1
    return "decode" if newest and position >= sequence.num_prompt_tokens else "prefill"
