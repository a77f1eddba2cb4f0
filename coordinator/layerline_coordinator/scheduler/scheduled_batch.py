"""Builds the message of one step, and remembers which sequence each of its chunks belongs to."""

from collections import defaultdict
from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import MAX_STEP_CHUNKS
from layerline.protocol.proto.layerline_pb2 import KvRows, SequenceChunk, Step
from layerline_coordinator.kv_cache.groups.base import GroupManager
from layerline_coordinator.kv_cache.manager import PageMoves
from layerline_coordinator.sequence.sequence import Sequence


@dataclass
class ScheduledBatch:
    """Holds a step that is being put together or is in flight."""

    step: Step
    groups: list[GroupManager]
    alone: bool  # No other step was in flight when it was made.
    history: int = 0  # See `CacheLayout.history`.
    # Each chunk has an entry: its sequence, and the `page_generation` that the sequence had then.
    sequences: list[tuple[Sequence, int]] = field(default_factory=list)
    # The step writes to these pages of each group.
    written: defaultdict[CacheGroup, set[int]] = field(default_factory=lambda: defaultdict(set))
    decodes: bool = False
    prefills: bool = False
    extra_rows: int = 0  # It needs this many rows of logits beyond one for each chunk.

    @property
    def num_free_rows(self) -> int:
        """How many more chunks, draft tokens or scores fit. Each may need a row of logits."""
        return MAX_STEP_CHUNKS - len(self.sequences) - self.extra_rows

    @property
    def moves_pages(self) -> bool:
        return bool(self.step.moved_pages or self.step.moved_window_pages or self.step.moved_state_slots)

    def move(self, moves: PageMoves) -> None:
        """Makes the shards copy pages before they run the chunks."""
        step = self.step
        for group, pages in moves.items():
            (step.moved_pages, step.moved_window_pages, step.moved_state_slots)[group].update(pages)
            self.written[group].update(pages.values())

    def release_empty_pages(self) -> bool:
        """Makes the shards give back the memory of empty pages. Returns whether any has some."""
        fields = self.step.free_pages, self.step.free_window_pages, self.step.free_state_slots
        for group in self.groups:
            fields[group.group].extend(group.pool.take_dirty_free_pages())
        return any(fields)

    def import_rows(self, group: CacheGroup, rows: KvRows) -> None:
        """Makes the shards store a part of one imported cache, whose pages are of that group."""
        self.step.rows.CopyFrom(rows)
        self.written[group].update(rows.pages)

    def add(self, sequence: Sequence, positions: range, draft_tokens: Tokens[int] = ()) -> SequenceChunk:
        """Adds a chunk for those positions and any draft tokens after them, but counts none as scheduled."""
        self.sequences.append((sequence, sequence.page_generation))
        self.step.tokens.extend(sequence.tokens[positions.start : positions.stop])
        chunk = self.step.chunks.add(position=positions.start, length=len(positions) + len(draft_tokens))
        if self.history:
            chunk.preceding_tokens.extend(
                sequence.tokens[max(0, positions.start - self.history) : positions.start]
            )
        if draft_tokens:
            self.extra_rows += len(draft_tokens)
            self.step.tokens.extend(draft_tokens)
            chunk.draft_tokens.extend(draft_tokens)
        for group in self.groups:
            self.written[group.group].update(group.add_to_chunk(sequence, chunk))
        return chunk

    def advance(self, sequence: Sequence, length: int, draft_tokens: Tokens[int] = ()) -> SequenceChunk:
        """Schedules the sequence's next `length` tokens.

        If they are its last, the chunk samples a new one.
        """
        positions = range(sequence.num_scheduled_tokens, sequence.num_scheduled_tokens + length)
        chunk = self.add(sequence, positions, draft_tokens)
        sequence.num_scheduled_tokens += length
        sequence.last_step_id = self.step.id
        if sequence.num_scheduled_tokens == len(sequence.tokens):
            chunk.sampling.CopyFrom(sequence.sampling)
            sequence.sampling_in_flight = True
            if sequence.penalty_state:
                sequence.penalty_state.write_to(chunk.seen)
            if sequence.grammar_state:
                chunk.masks.extend(sequence.grammar_state.masks[: 1 + len(draft_tokens)])
        if logprobs := sequence.logprob_state:
            chunk.scoring.alternatives = logprobs.alternatives
            chunk.scoring.SetInParent()
            if targets := logprobs.targets(positions):
                chunk.scoring.targets.extend(sequence.tokens[targets.start : targets.stop])
                self.extra_rows += len(targets) - (not sequence.sampling_in_flight)
        return chunk
