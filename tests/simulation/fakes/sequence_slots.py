"""How a fake stage keeps sequence slots. It turns every chunk back into a whole one, as layerline.proto says.

A wrong change is refused, or else names a wrong page or count, which changes a token.
"""

from array import array
from dataclasses import dataclass, field

from layerline.protocol.plan import PAGE_TOKENS, pages_for, sequence_slots_for
from layerline.protocol.proto.layerline_pb2 import Sampling, SequenceChunk
from layerline.protocol.sequence_slots import LAST_SAMPLED, stamp_of


@dataclass
class _Slot:
    """What a stage has of one sequence."""

    stamp: int = 0
    pages: list = field(default_factory=list)
    window_pages: dict = field(default_factory=dict)  # The keys are indices into `pages`.
    sampling: Sampling | None = None
    seen: set = field(default_factory=set)
    history: list | None = None
    sampled: tuple = ()  # It has the position and the id of the last token sampled.
    drafted: bool = False  # The last chunk had draft tokens.


class SequenceSlots:
    """The slots of one rank of one stage, which a new epoch empties."""

    def __init__(self, keeps_slots=True, overlaps=False):
        self.keeps_slots, self.overlaps = keeps_slots, overlaps
        self.num_tokens_ahead = 0
        self._slots = {}

    def clear(self):
        """Begins a new epoch."""
        self._slots.clear()

    def whole_chunks(self, step, step_rows, *, samples):
        """Returns the step's decodes and chunks with all their pages, and if it `samples` with all else."""
        assert self.keeps_slots or not step.HasField("decodes"), "a shard of an earlier release gets decodes"
        chunks = [
            *_chunks_of(step.decodes),
            *(SequenceChunk.FromString(c.SerializeToString()) for c in step.chunks),
        ]
        numbers, row = [chunk.slot for chunk in chunks if chunk.slot], 0
        assert len(set(numbers)) == len(numbers), "a step names a slot twice"
        for chunk in chunks:
            if chunk.slot:
                assert self.keeps_slots and not step.stop_layer, "a step must not name a slot"
                assert chunk.slot < sequence_slots_for(step_rows), "a slot is outside the plan"
                self._apply(step, chunk)
                if samples:
                    self._recall(step, row, chunk, self._slots[chunk.slot])
            else:
                assert not (chunk.follows or chunk.samples_again), (
                    "a chunk without a slot brings only changes"
                )
            row += chunk.length
        assert LAST_SAMPLED not in step.tokens, "a token is scheduled ahead of no sample"
        return chunks

    def note(self, chunk, sample):
        """Adds what a chunk has yielded to its slot."""
        if chunk.slot and chunk.HasField("sampling"):
            slot, new = self._slots[chunk.slot], [*chunk.draft_tokens[: sample.accepted], sample.token]
            slot.seen.update(new)
            slot.history = slot.history and slot.history + new
            slot.sampled = (
                chunk.position + chunk.length - len(chunk.draft_tokens) + sample.accepted,
                sample.token,
            )
            slot.drafted = bool(chunk.draft_tokens)

    def _apply(self, step, chunk):
        if not chunk.follows:
            self._slots[chunk.slot] = _Slot()
        slot = self._slots.get(chunk.slot)
        assert slot and slot.stamp == chunk.follows, "a chunk follows a step that its slot has not seen"
        slot.stamp, end = stamp_of(step.id), pages_for(chunk.position + chunk.length)
        num_kept = end - len(chunk.pages)
        assert 0 <= num_kept <= len(slot.pages), "a chunk keeps pages that its slot lacks"
        slot.pages[num_kept:] = chunk.pages
        chunk.pages[:] = slot.pages
        first = end - len(chunk.window_pages)
        kept = range(chunk.window_start if chunk.HasField("window_start") else first, first)
        assert all(index in slot.window_pages for index in kept), "a chunk keeps pages that its slot lacks"
        chunk.window_pages[:] = [*map(slot.window_pages.get, kept), *chunk.window_pages]
        slot.window_pages = dict(enumerate(chunk.window_pages, kept.start))

    def _recall(self, step, row, chunk, slot):
        if chunk.HasField("sampling"):
            assert not chunk.samples_again, "a chunk both brings and reuses its sampling"
            slot.sampling, slot.seen, slot.history = chunk.sampling, set(array("I", chunk.seen.tokens)), None
        elif chunk.samples_again:
            assert slot.sampling is not None, "a slot has nothing to sample with"
            if step.tokens[row] == LAST_SAMPLED:
                waits = slot.drafted or chunk.masks or chunk.length > 1 or chunk.HasField("draft")
                assert self.overlaps and not waits, "a token must not be scheduled ahead"
                step.tokens[row] = slot.sampled[1]
                self.num_tokens_ahead += 1
            assert (chunk.position, step.tokens[row]) == slot.sampled, "a chunk is not its slot's next"
            assert chunk.length == 1 + len(chunk.draft_tokens), "a chunk is not its slot's next"
            chunk.sampling.CopyFrom(slot.sampling)
            chunk.seen.tokens = array("I", slot.seen).tobytes()
        if chunk.draft.history:
            slot.history = list(chunk.draft.history)
        elif chunk.HasField("draft"):
            chunk.draft.history.extend(slot.history or ())


def _chunks_of(decodes):
    def column(name):
        return array("I", getattr(decodes, name))

    chunks = [
        SequenceChunk(
            slot=slot, follows=follows, position=position, length=1, pages=[page], samples_again=True
        )
        for slot, follows, position, page in zip(
            *map(column, ("slots", "follows", "positions", "pages")), strict=True
        )
    ]
    assert all(chunk.slot and chunk.follows for chunk in chunks), "a decode follows no step"
    if decodes.window_pages:
        for chunk, page, start in zip(chunks, column("window_pages"), column("window_starts"), strict=True):
            assert start <= chunk.position // PAGE_TOKENS, "a window starts after its token"
            chunk.window_pages.append(page)
            chunk.window_start = start
    for chunk, count in zip(chunks, column("alternatives"), strict=False):
        if count:
            chunk.scoring.alternatives = count - 1
    if states := column("states"):
        for chunk, *slots in zip(chunks, states[::3], states[1::3], states[2::3], strict=True):
            chunk.state.source, chunk.state.target, chunk.state.position = slots
    return chunks
