"""Builds the message of one step, and remembers which sequence each of its chunks belongs to."""

from collections import defaultdict
from collections.abc import Collection
from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field
from typing import NamedTuple

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import PAGE_TOKENS, Sizing
from layerline.protocol.proto.layerline_pb2 import KvRows, SequenceChunk, Step
from layerline.protocol.sequence_slots import LAST_SAMPLED, stamp_of
from layerline_coordinator.kv_cache.groups.base import GroupManager, packed
from layerline_coordinator.kv_cache.manager import PageMoves
from layerline_coordinator.kv_cache.sequence_slots import SlotPool
from layerline_coordinator.scheduler.step_cost_model import StepCostModel
from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.sequence.slot import SequenceSlot


@dataclass
class ScheduledBatch:
    """Holds a step that is being put together or is in flight."""

    step: Step
    groups: list[GroupManager]
    slots: SlotPool
    max_rows: int  # See `Sizing.step_rows`.
    alone: bool  # No other step was in flight when it was made.
    history: int = 0  # See `CacheLayout.history`.
    # Each chunk has an entry: its sequence, and the `page_generation` that the sequence had then.
    sequences: list[tuple[Sequence, int]] = field(default_factory=list)
    # These three have an entry for each of the step's `decodes`.
    plain: list[Sequence] = field(default_factory=list)
    plain_generations: list[int] = field(default_factory=list)
    plain_positions: list[int] = field(default_factory=list)
    # The step writes to these pages of each group.
    written: defaultdict[CacheGroup, set[int]] = field(default_factory=lambda: defaultdict(set))
    decodes: bool = False
    prefills: bool = False
    ahead: bool = False  # It was made before the tokens of the last step with decoding sequences were back.
    # This says whether the next step may be made ahead of this one's tokens. None means undecided.
    allows_ahead: bool | None = False
    extra_rows: int = 0  # It needs this many rows of logits beyond one for each chunk.

    @property
    def num_free_rows(self) -> int:
        """How many more chunks, draft tokens or scores fit. Each may need a row of logits."""
        return self.max_rows - len(self.plain) - len(self.sequences) - self.extra_rows

    @property
    def members(self) -> list[Sequence]:
        """The sequences that have tokens in the step."""
        return self.plain + [sequence for sequence, _ in self.sequences]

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

    def add_plain(self, sequences: list[Sequence]) -> None:
        """Schedules the next token of sequences that need no chunk for it. Call it before any `add`."""
        step, step_id, stamp = self.step, self.step.id, stamp_of(self.step.id)
        decodes, positions = step.decodes, [sequence.num_scheduled_tokens for sequence in sequences]
        for group in self.groups:
            self.written[group.group].update(group.add_to_decodes(sequences, positions, decodes))
        numbers, follows, tokens = [], [], []
        for sequence in sequences:
            slot = sequence.slot
            assert slot
            numbers.append(slot.number)
            follows.append(slot.stamp)
            tokens.append(LAST_SAMPLED if sequence.num_samples_in_flight else sequence.tokens[-1])
            slot.stamp = stamp
            sequence.last_step_id = step_id
            sequence.num_scheduled_tokens += 1
            sequence.num_samples_in_flight += 1
        decodes.slots, decodes.follows, decodes.positions = map(packed, (numbers, follows, positions))
        if any(scored := [sequence.logprob_state for sequence in sequences]):
            decodes.alternatives = packed([1 + state.alternatives if state else 0 for state in scored])
        step.tokens.extend(tokens)
        self.plain, self.plain_positions = sequences, positions
        self.plain_generations = [sequence.page_generation for sequence in sequences]

    def add(
        self,
        sequence: Sequence,
        positions: range,
        draft_tokens: Tokens[int] = (),
        slot: SequenceSlot | None = None,
    ) -> SequenceChunk:
        """Adds a chunk for those positions and any draft tokens after them, but counts none as scheduled."""
        self.sequences.append((sequence, sequence.page_generation))
        self.step.tokens.extend(sequence.tokens[positions.start : positions.stop] or [LAST_SAMPLED])
        chunk = self.step.chunks.add(position=positions.start, length=len(positions) + len(draft_tokens))
        if self.history:
            chunk.preceding_tokens.extend(
                sequence.tokens[max(0, positions.start - self.history) : positions.start]
            )
        if draft_tokens:
            self.extra_rows += len(draft_tokens)
            self.step.tokens.extend(draft_tokens)
            chunk.draft_tokens.extend(draft_tokens)
        num_kept = self._name_slot(slot, chunk) if slot else 0
        for group in self.groups:
            self.written[group.group].update(group.add_to_chunk(sequence, chunk, num_kept))
        return chunk

    def advance(self, sequence: Sequence, length: int, draft_tokens: Tokens[int] = ()) -> SequenceChunk:
        """Schedules the sequence's next `length` tokens.

        If they are its last, or the one that it is about to get, the chunk samples a new one.
        """
        positions = range(sequence.num_scheduled_tokens, sequence.num_scheduled_tokens + length)
        chunk = self.add(sequence, positions, draft_tokens, self.slots.slot_for(sequence))
        sequence.num_scheduled_tokens += length
        sequence.last_step_id = self.step.id
        if samples := sequence.num_scheduled_tokens >= len(sequence.tokens):
            self._ask_for_sample(sequence, chunk)
        if logprobs := sequence.logprob_state:
            chunk.scoring.alternatives = logprobs.alternatives
            chunk.scoring.SetInParent()
            if targets := logprobs.targets(positions):
                chunk.scoring.targets.extend(sequence.tokens[targets.start : targets.stop])
                self.extra_rows += len(targets) - (not samples)
        return chunk

    def _name_slot(self, slot: SequenceSlot, chunk: SequenceChunk) -> int:
        """Returns how many leading pages the slot has for the chunk, which always brings those it writes."""
        num_kept = chunk.position // PAGE_TOKENS
        if slot.outdated_from is not None:
            num_kept = min(num_kept, slot.outdated_from)
        chunk.slot, chunk.follows = slot.number, slot.stamp
        slot.stamp, slot.outdated_from = stamp_of(self.step.id), None
        return num_kept

    def _ask_for_sample(self, sequence: Sequence, chunk: SequenceChunk) -> None:
        sequence.num_samples_in_flight += 1
        if sequence.grammar_state:
            chunk.masks.extend(sequence.grammar_state.masks[: 1 + len(chunk.draft_tokens)])
        slot = sequence.slot
        if slot and slot.has_sampling:
            chunk.samples_again = True
            return
        chunk.sampling.CopyFrom(sequence.sampling)
        if sequence.penalty_state:
            sequence.penalty_state.write_to(chunk.seen)
        if slot:
            slot.has_sampling = True
            slot.feeds_itself = not (
                self.history or sequence.grammar_state or sequence.sampling.return_logits
            )


class PipelineLoad(NamedTuple):
    """Holds what decides how much the next step may take."""

    in_flight: Collection[ScheduledBatch]
    sizing: Sizing
    costs: StepCostModel
    gentle: bool  # See `Scheduler.gentle`.
