"""A step that is being put together or is on its way, and whose spans it carries."""

from collections.abc import Sequence as Tokens
from dataclasses import dataclass, field

from layerline.protocol.plan import MAX_STEP_CHUNKS, PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import KvRows, SequenceChunk, Step
from layerline_coordinator.sequence.sequence import Sequence


@dataclass
class ScheduledBatch:
    step: Step
    alone: bool  # no other was ahead of it
    sequences: list[tuple[Sequence, int]] = field(default_factory=list)  # each span's, and its lease
    written: set[int] = field(default_factory=set)
    decodes: bool = False
    prefills: bool = False
    extra_rows: int = 0  # of logits, beyond one for each span

    @property
    def num_free_rows(self) -> int:
        """For more spans, guesses or scores. Each may need a row of logits."""
        return MAX_STEP_CHUNKS - len(self.sequences) - self.extra_rows

    def move(self, pages: dict[int, int]) -> None:
        self.step.moved_pages.update(pages)
        self.written.update(pages.values())

    def import_rows(self, sequence: Sequence, layer: int, positions: range, data: bytes) -> None:
        pages = sequence.pages[positions.start // PAGE_TOKENS : pages_for(positions.stop)]
        self.step.rows.CopyFrom(KvRows(layer=layer, pages=pages, tokens=len(positions), data=data))
        self.written.update(pages)

    def add(self, sequence: Sequence, positions: range, guesses: Tokens[int] = ()) -> SequenceChunk:
        pages = sequence.pages[: pages_for(positions.stop + len(guesses))]
        self.sequences.append((sequence, sequence.page_generation))
        self.written.update(pages[positions.start // PAGE_TOKENS :])
        self.step.tokens.extend(sequence.tokens[positions.start : positions.stop])
        span = self.step.chunks.add(
            position=positions.start, length=len(positions) + len(guesses), pages=pages
        )
        if guesses:
            self.extra_rows += len(guesses)
            self.step.tokens.extend(guesses)
            span.draft_tokens.extend(guesses)
        return span

    def advance(self, sequence: Sequence, length: int, guesses: Tokens[int] = ()) -> SequenceChunk:
        """Adds the sequence's next tokens, and after its last asks for a new one."""
        positions = range(sequence.num_scheduled_tokens, sequence.num_scheduled_tokens + length)
        span = self.add(sequence, positions, guesses)
        sequence.num_scheduled_tokens += length
        sequence.last_step_id = self.step.id
        if sequence.num_scheduled_tokens == len(sequence.tokens):
            span.sampling.CopyFrom(sequence.sampling)
            sequence.sampling_in_flight = True
            if sequence.penalty_state:
                sequence.penalty_state.write_to(span.seen)
            if sequence.grammar_state:
                span.masks.extend(sequence.grammar_state.masks[: 1 + len(guesses)])
        if card := sequence.logprob_state:
            span.scoring.alternatives = card.alternatives
            span.scoring.SetInParent()
            if targets := card.targets(positions):
                span.scoring.targets.extend(sequence.tokens[targets.start : targets.stop])
                self.extra_rows += len(targets) - (not sequence.sampling_in_flight)
        return span
