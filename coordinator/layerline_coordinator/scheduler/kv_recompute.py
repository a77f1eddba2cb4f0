"""Recomputes lost KV from token ids, with steps that stop after the last lost layer."""

from layerline.protocol.plan import PAGE_TOKENS
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.sequence.sequence import Sequence


class KVRecompute:
    """Schedules the chunks that restore the running sequences' KV after a shard is lost."""

    def __init__(self) -> None:
        self.layers = 0  # Stale positions must be run through this many layers.
        self._restored: set[int] = set()  # It lets a shared page be computed only once.

    def begin(self, running: list[Sequence], below: int) -> None:
        """Marks all computed positions as stale in the layers below `below`.

        If an earlier recompute is unfinished, its layers stay stale too.
        """
        unfinished = any(sequence.stale_positions for sequence in running)
        self.layers = max(self.layers, below) if unfinished else below
        self.forget_pages()
        for sequence in running:
            sequence.stale_positions = range(sequence.num_computed_tokens)

    def forget_pages(self) -> None:
        """Forgets which pages are restored. Call it when pages get new numbers."""
        self._restored.clear()

    def fill(self, batch: ScheduledBatch, stale: list[Sequence], room: int) -> None:
        """Adds up to `room` stale tokens to the batch. Given room, it adds none only if none is left."""
        restored: list[int] = []
        for sequence in stale:
            while sequence.stale_positions and _next_page(sequence) in self._restored:
                sequence.stale_positions = sequence.stale_positions[
                    PAGE_TOKENS - sequence.stale_positions.start % PAGE_TOKENS :
                ]
            # A page that another chunk of this step writes is left to that chunk.
            if (
                room
                and batch.num_free_rows
                and sequence.stale_positions
                and _next_page(sequence) not in batch.written
            ):
                chunk = sequence.stale_positions[:room]
                sequence.stale_positions = sequence.stale_positions[room:]
                batch.add(sequence, chunk)
                batch.step.stop_layer = self.layers
                restored += sequence.pages[chunk.start // PAGE_TOKENS : chunk.stop // PAGE_TOKENS]
                room -= len(chunk)
        self._restored.update(restored)


def _next_page(sequence: Sequence) -> int:
    return sequence.pages[sequence.stale_positions.start // PAGE_TOKENS]
