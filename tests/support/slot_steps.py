"""Writes each step twice: with sequence slots as layerline.proto describes them, and with whole chunks."""

from array import array
from dataclasses import dataclass, field

from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, Step
from layerline.protocol.sequence_slots import stamp_of


@dataclass(eq=False)
class Part:
    """A sequence's chunk in full, and how it travels when slots are in use."""

    whole: SequenceChunk
    tokens: list
    slot: int = 0
    resent: bool = False  # It follows nothing.
    as_decode: bool = False
    samples_again: bool = False
    sent_tokens: list = field(default_factory=list)  # if they differ, as LAST_SAMPLED does


class SlotSteps:
    """Remembers what each slot was sent, and sends no more than what has changed."""

    def __init__(self, context):
        self._context, self._id = context, 0
        self._sent = {}

    def both(self, parts, **fields):
        """Returns the step with slots and the one without. Decodes must come first among `parts`."""
        self._id += 1
        slotted, whole = (Step(id=self._id, context=self._context, **fields) for _ in range(2))
        for part in parts:
            whole.chunks.append(part.whole)
            whole.tokens.extend(part.tokens)
            slotted.tokens.extend(part.sent_tokens or part.tokens)
            if part.as_decode:
                self._add_decode(slotted.decodes, part)
            else:
                slotted.chunks.append(self._chunk(part))
            self._sent[part.slot] = stamp_of(self._id), _tables(part.whole)
        return slotted, whole

    def _add_decode(self, decodes, part):
        chunk = part.whole
        columns = {
            "slots": [part.slot],
            "follows": [self._sent[part.slot][0]],
            "positions": [chunk.position],
            "pages": [chunk.pages[chunk.position // PAGE_TOKENS]],
        }
        if live := chunk.window_pages:
            columns |= {"window_pages": live[-1:], "window_starts": [len(chunk.pages) - len(live)]}
        if chunk.HasField("state"):
            columns["states"] = [chunk.state.source, chunk.state.target, chunk.state.position]
        for name, values in columns.items():
            setattr(decodes, name, getattr(decodes, name) + array("I", values).tobytes())

    def _chunk(self, part):
        chunk = SequenceChunk()
        chunk.CopyFrom(part.whole)
        chunk.slot = part.slot
        if part.resent or not part.slot or part.slot not in self._sent:
            return chunk
        chunk.follows, held = self._sent[part.slot]
        if chunk.window_pages:
            chunk.window_start = len(chunk.pages) - len(chunk.window_pages)
        for pages, old, new in zip((chunk.pages, chunk.window_pages), held, _tables(chunk), strict=True):
            same = [old.get(index) == page for index, page in new.items()]
            del pages[: [*same, False].index(False)]
        if part.samples_again:
            chunk.samples_again = True
            chunk.ClearField("sampling")
            chunk.ClearField("seen")
        return chunk


def _tables(chunk):
    """Returns the chunk's pages and its window pages, by their index in the sequence."""
    first = pages_for(chunk.position + chunk.length) - len(chunk.window_pages)
    return dict(enumerate(chunk.pages)), dict(enumerate(chunk.window_pages, first))
