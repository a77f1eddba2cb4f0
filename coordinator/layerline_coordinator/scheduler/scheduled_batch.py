"""Builds the message of one step, and remembers which sequence each of its chunks belongs to."""

from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field

from layerline.protocol.plan import MAX_STEP_CHUNKS, PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import KvRows, SequenceChunk, Step
from layerline_coordinator.sequence.sequence import Sequence


@dataclass
class ScheduledBatch:
    """Holds a step that is being put together or is in flight."""

    step: Step
    alone: bool  # No other step was in flight when it was made.
    # Each chunk has an entry: its sequence, and the `page_generation` that the sequence had then.
    sequences: list[tuple[Sequence, int]] = field(default_factory=list)
    written: set[int] = field(default_factory=set)  # The step writes to these pages.
    decodes: bool = False
    prefills: bool = False
    extra_rows: int = 0  # It needs this many rows of logits beyond one for each chunk.

    @property
    def num_free_rows(self) -> int:
        """How many more chunks, draft tokens or scores fit. Each may need a row of logits."""
        return MAX_STEP_CHUNKS - len(self.sequences) - self.extra_rows

    def move(self, pages: dict[int, int]) -> None:
        """Makes the shards copy pages, from each key to its value, before they run the chunks."""
        self.step.moved_pages.update(pages)
        self.written.update(pages.values())

    def import_rows(self, sequence: Sequence, layer: int, positions: range, data: bytes) -> None:
        """Makes the shards store one layer's imported KV in the sequence's pages."""
        pages = sequence.pages[positions.start // PAGE_TOKENS : pages_for(positions.stop)]
        self.step.rows.CopyFrom(KvRows(layer=layer, pages=pages, tokens=len(positions), data=data))
        self.written.update(pages)

    def add(self, sequence: Sequence, positions: range, draft_tokens: Tokens[int] = ()) -> SequenceChunk:
        """Adds a chunk for those positions and any draft tokens after them. The sequence does not change."""
        pages = sequence.pages[: pages_for(positions.stop + len(draft_tokens))]
        self.sequences.append((sequence, sequence.page_generation))
        self.written.update(pages[positions.start // PAGE_TOKENS :])
        self.step.tokens.extend(sequence.tokens[positions.start : positions.stop])
        chunk = self.step.chunks.add(
            position=positions.start, length=len(positions) + len(draft_tokens), pages=pages
        )
        if draft_tokens:
            self.extra_rows += len(draft_tokens)
            self.step.tokens.extend(draft_tokens)
            chunk.draft_tokens.extend(draft_tokens)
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
