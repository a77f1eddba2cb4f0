"""Computes lost KV again from token ids, by steps that stop after the last lost layer."""

from layerline.protocol.plan import PAGE_TOKENS
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.sequence.sequence import Sequence


class KVRecompute:
    def __init__(self) -> None:
        self.layers = 0  # how far down the ring stale positions must be run
        self._restored: set[int] = set()  # so that a shared page is computed once

    def begin(self, running: list[Sequence], below: int) -> None:
        unfinished = any(sequence.stale_positions for sequence in running)
        self.layers = max(self.layers, below) if unfinished else below
        self.forget_pages()
        for sequence in running:
            sequence.stale_positions = range(sequence.num_computed_tokens)

    def forget_pages(self) -> None:
        self._restored.clear()

    def fill(self, flight: ScheduledBatch, stale: list[Sequence], room: int) -> None:
        """Adds nothing only if nothing was left to do."""
        restored: list[int] = []
        for sequence in stale:
            while sequence.stale_positions and _next_page(sequence) in self._restored:
                sequence.stale_positions = sequence.stale_positions[
                    PAGE_TOKENS - sequence.stale_positions.start % PAGE_TOKENS :
                ]
            # What another span of this step writes is left to that one.
            if (
                room
                and flight.num_free_rows
                and sequence.stale_positions
                and _next_page(sequence) not in flight.written
            ):
                chunk, sequence.stale_positions = (
                    sequence.stale_positions[:room],
                    sequence.stale_positions[room:],
                )
                flight.add(sequence, chunk)
                flight.step.stop_layer = self.layers
                restored += sequence.pages[chunk.start // PAGE_TOKENS : chunk.stop // PAGE_TOKENS]
                room -= len(chunk)
        self._restored.update(restored)


def _next_page(sequence: Sequence) -> int:
    return sequence.pages[sequence.stale_positions.start // PAGE_TOKENS]
