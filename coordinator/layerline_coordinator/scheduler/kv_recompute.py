"""Recomputes lost KV from token ids.

With only the full group, that is done in place, by steps that stop after the last lost layer. A window has
freed its earlier pages, and a state cannot be cut back, so with either the streams are prefilled anew.
"""

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import PAGE_TOKENS
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.sequence.sequence import Sequence


class KVRecompute:
    """Schedules the chunks that restore the running sequences' KV after a shard is lost."""

    def __init__(self) -> None:
        self.layers = 0  # Stale positions must be run through this many layers.
        self._restored: set[int] = set()  # It lets a shared page be computed only once.
        self._due = False  # It spares each step the search for stale positions.

    def begin(self, running: list[Sequence], below: int) -> None:
        """Marks all computed positions as stale in the layers below `below`.

        If an earlier recompute is unfinished, its layers stay stale too.
        """
        unfinished = any(sequence.stale_positions for sequence in running)
        self.layers = max(self.layers, below) if unfinished else below
        self._due = True
        self.forget_pages()
        for sequence in running:
            sequence.stale_positions = range(sequence.num_computed_tokens)

    def stale_among(self, running: list[Sequence]) -> list[Sequence]:
        """Returns the running sequences that have stale positions."""
        stale = [sequence for sequence in running if sequence.stale_positions] if self._due else []
        self._due = bool(stale)
        return stale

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
                and _next_page(sequence) not in batch.written[CacheGroup.FULL]
            ):
                chunk = sequence.stale_positions[:room]
                sequence.stale_positions = sequence.stale_positions[room:]
                batch.add(sequence, chunk)
                batch.step.stop_layer = self.layers
                restored += sequence.pages[chunk.start // PAGE_TOKENS : chunk.stop // PAGE_TOKENS]
                room -= len(chunk)
        self._restored.update(restored)


class RestartedStreams:
    """Puts the streams that a loss has preempted before all other prompts, until they have caught up."""

    def __init__(self) -> None:
        self._behind: set[Sequence] = set()

    def __bool__(self) -> bool:
        return bool(self._behind)

    def add(self, preempted: list[Sequence]) -> None:
        self._behind.update(sequence for sequence in preempted if sequence.begun and not sequence.parked)

    def update(self) -> None:
        """Call it after admitting the sequences that have begun. Those that find no room hold up nothing."""
        self._behind = {s for s in self._behind if not s.done and s.num_computed_tokens < len(s.tokens) - 1}
        if not any(sequence.pages for sequence in self._behind):
            self._behind.clear()

    def first_of(self, prompts: list[Sequence]) -> list[Sequence]:
        """Returns the streams among the prompts, or all if there is none."""
        return [sequence for sequence in prompts if sequence in self._behind] or prompts


def _next_page(sequence: Sequence) -> int:
    return sequence.pages[sequence.stale_positions.start // PAGE_TOKENS]
