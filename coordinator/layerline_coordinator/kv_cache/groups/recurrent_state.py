"""Manages the slots of recurrent state: one for each running sequence, and checkpoints in the others.

A state cannot be cut back, so a prefix can be reused only where a checkpoint was left. A checkpoint is a slot
with the prefix hash of the page that ends at its position. Leaving one copies nothing: the next chunk reads
that slot, and writes another.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.pool_sizes import max_running_for
from layerline.protocol.proto.layerline_pb2 import Decodes, SequenceChunk
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.groups.base import Demand, GroupManager, packed
from layerline_coordinator.sequence.sequence import Sequence

# A preempted prompt loses at most about this many tokens, if its latest checkpoint is still there.
_INTERVAL_TOKENS = 512


class _Checkpoint(NamedTuple):
    """Names a slot from which a chunk at `position` can go on."""

    slot: int
    position: int
    covered: int  # Its state covers so many tokens. Those from there to `position` are pending in it.


@dataclass
class _State:
    """Holds one running sequence's slots, and remembers its checkpoints by their positions."""

    slot: int  # The next chunk writes this one, unless it leaves a checkpoint.
    source: int  # The next chunk reads this one, which is `slot` or else a checkpoint that was hit.
    covered: int = 0  # It is for `source`, as in `_Checkpoint`.
    # Chunks read these. Each is held until it has been written, and its reader's step has been made.
    retired: list[_Checkpoint] = field(default_factory=list)
    checkpointed: int = 0  # It is the position of the last checkpoint.
    lasting: list[int] = field(default_factory=list)  # These checkpoints are at resume points.
    latest: int = 0  # Unless it is 0, the sequence left this one at no resume point, and will replace it.


class RecurrentStateManager(GroupManager):
    """Gives each running sequence a slot, and leaves checkpoints wherever a slot can be spared.

    They are left at the sequence's resume points, at intervals in a prompt, and at each page of the output.
    """

    group = CacheGroup.STATE
    spare_pages = 0

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[Sequence, _State] = {}
        self._retiring: dict[Sequence, None] = {}  # These have something in `retired`.
        self._covered: dict[int, int] = {}  # It has the `covered` of each slot that is a checkpoint.

    def pages_of(self, sequence: Sequence) -> list[int]:
        held = self._held[sequence]
        return [*{held.slot, held.source}, *(checkpoint.slot for checkpoint in held.retired)]

    def written_pages(self, sequence: Sequence) -> list[int]:
        held = self._held[sequence]
        retired = [checkpoint.slot for checkpoint in held.retired]
        return [held.source, *retired] if sequence.num_scheduled_tokens else []

    def pages_at(self, sequence: Sequence, positions: range) -> list[int]:
        return [self._held[sequence].source]

    def footprint(self, sequence: Sequence) -> int:
        return 1

    def room(self, running: Collection[Sequence]) -> int:
        return min(self.pool.num_free, max_running_for(self.pool.size) - len(running))

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        floor = sequence.num_scheduled_tokens // PAGE_TOKENS
        for hit in range(limit, floor, -1):
            if (slot := self._find(sequence, hit * PAGE_TOKENS)) is not None:
                # An export must end with no pending token, which a chunk of its own would see to.
                is_end = sequence.parked and hit * PAGE_TOKENS == len(sequence.tokens) - 1
                if not is_end or self._covered[slot] == hit * PAGE_TOKENS:
                    return hit
        return floor

    def demand(self, sequence: Sequence, hit: int) -> Demand:
        return Demand(1)

    def start(self, sequence: Sequence, hit: int) -> None:
        checkpoint = self._find(sequence, hit * PAGE_TOKENS)
        wanted, shared = self._wanted()
        own = set() if checkpoint is None else {checkpoint}
        slot = self._allocate(own | wanted, own | shared, own)
        if slot is None:  # The checkpoint is the only free slot, so it is updated in place.
            (slot,) = self.pool.allocate(1)
        if checkpoint is None:
            covered = len(sequence.tokens) - 1 if sequence.parked == "importing" else 0
            self._held[sequence] = _State(slot, slot, covered)
            return
        if checkpoint != slot:
            self.pool.share([checkpoint])
        position = hit * PAGE_TOKENS
        self._held[sequence] = _State(slot, checkpoint, self._covered[checkpoint], [], position, [position])

    def adopt(self, sequence: Sequence, hit: int) -> None:
        held, position = self._held[sequence], hit * PAGE_TOKENS
        checkpoint = self._find(sequence, position)
        assert checkpoint is not None
        self.pool.share([checkpoint])
        if held.source != held.slot:
            self.pool.free([held.source])
        self._held[sequence] = _State(
            held.slot, checkpoint, self._covered[checkpoint], [], position, [position]
        )

    def extend(self, sequence: Sequence, tokens: int, running: Collection[Sequence]) -> int:
        """Ends a prompt's chunk where a checkpoint is due, since one can be left only between two chunks."""
        start = sequence.num_scheduled_tokens
        if start >= len(sequence.tokens) - 1 or not (sequence.uses_prefix_cache and self.pool.num_free):
            return tokens
        end = min((point for point in sequence.resume_points if start < point < tokens), default=tokens)
        boundary, last = end - end % PAGE_TOKENS, self._held[sequence].checkpointed
        if self._is_due(sequence, start):
            last = start
        # The last chunk is left whole, so that an interval costs no step of its own.
        is_due = boundary > start and boundary - last >= _INTERVAL_TOKENS and end < len(sequence.tokens) - 1
        return boundary if is_due else end

    def add_to_chunk(self, sequence: Sequence, chunk: SequenceChunk, num_kept: int) -> list[int]:
        end, state = chunk.position + chunk.length - len(chunk.draft_tokens), chunk.state
        state.source, state.target, state.position = self._advance(sequence, chunk.position, end)
        return [state.target]

    def add_to_decodes(self, sequences: list[Sequence], positions: list[int], decodes: Decodes) -> list[int]:
        states: list[int] = []
        for sequence, position in zip(sequences, positions, strict=True):
            states += self._advance(sequence, position, position + 1)
        decodes.states = packed(states)
        return states[1::3]

    def end_step(self) -> None:
        """Frees the checkpoints that the step just made reads, which no other of its chunks may write."""
        for sequence in list(self._retiring):
            self.commit(sequence)

    def commit(self, sequence: Sequence) -> None:
        held = self._held[sequence]
        if sequence.parked == "importing":
            self._publish(sequence, _Checkpoint(held.slot, held.covered, held.covered))
        while held.retired and held.retired[0].position <= sequence.num_computed_tokens:
            self._publish(sequence, checkpoint := held.retired.pop(0))
            self.pool.free([checkpoint.slot])
            # A next turn can always go on from the last resume point, so the others give way to that.
            others = {checkpoint.position, *held.lasting}.difference(held.lasting[-1:])
            for slot in self._checkpoints_at(sequence, others):
                self.pool.demote(slot)
        if not held.retired:
            self._retiring.pop(sequence, None)

    def free(self, sequence: Sequence) -> None:
        held, computed = self._held[sequence], sequence.num_computed_tokens
        boundary = computed - computed % PAGE_TOKENS
        for checkpoint in held.retired:
            if checkpoint.position <= computed:
                self._publish(sequence, checkpoint)
        # A chunk in flight changes the slot, or may have failed half way.
        if sequence.num_scheduled_tokens == computed and boundary >= max(1, held.covered):
            if boundary > held.checkpointed:
                self._drop_latest(sequence)
            self._publish(sequence, _Checkpoint(held.source, boundary, held.covered))
        self.pool.free(self.pages_of(sequence))
        # The prompt's checkpoints are to outlast the output's, which a template may render differently.
        for slot in self._checkpoints_of(sequence):
            self.pool.touch(slot)
        del self._held[sequence]
        self._retiring.pop(sequence, None)

    def renumber(self, moves: Mapping[int, int], running: Iterable[Sequence]) -> None:
        self._covered.update({new: self._covered[old] for old, new in moves.items() if old in self._covered})
        for held in self._held.values():
            held.slot, held.source = moves.get(held.slot, held.slot), moves.get(held.source, held.source)
            held.retired = [each._replace(slot=moves.get(each.slot, each.slot)) for each in held.retired]

    def _advance(self, sequence: Sequence, position: int, end: int) -> tuple[int, int, int]:
        """Returns the `StateSlots` of the sequence's next chunk, whose draft tokens start at `end`."""
        held = self._held[sequence]
        boundary = position - position % PAGE_TOKENS
        if held.source == held.slot and boundary >= held.covered and self._is_due(sequence, boundary):
            self._make_checkpoint(sequence, boundary)
        if held.source != held.slot:
            held.retired.append(_Checkpoint(held.source, boundary, held.covered))
            self._retiring[sequence] = None
        slots = held.source, held.slot, held.covered
        held.source, held.covered = held.slot, end
        return slots

    def _is_due(self, sequence: Sequence, position: int) -> bool:
        """Returns whether the sequence wants a checkpoint at a position that it has just reached."""
        since = position - self._held[sequence].checkpointed
        if not sequence.uses_prefix_cache or since <= 0 or position % PAGE_TOKENS:
            return False
        decodes = sequence.num_scheduled_tokens >= max(len(sequence.tokens) - 1, sequence.num_prompt_tokens)
        return decodes or position in sequence.resume_points or since >= _INTERVAL_TOKENS

    def _make_checkpoint(self, sequence: Sequence, position: int) -> None:
        """Gives the sequence another slot to write, unless the checkpoint exists or no slot can be had."""
        held, lasts = self._held[sequence], position in sequence.resume_points
        self._drop_latest(sequence)
        held.checkpointed = position
        if lasts:
            held.lasting.append(position)
        if self._find(sequence, position) is None:
            wanted, shared = self._wanted()
            if (slot := self._allocate(wanted, shared if lasts else wanted)) is not None:
                held.slot, held.latest = slot, 0 if lasts else position

    def _allocate(self, *spared: Container[int]) -> int | None:
        """Returns a slot, sparing the first of those sets of checkpoints that leaves one."""
        return next((slot for slot in map(self.pool.allocate_sparing, spared) if slot is not None), None)

    def _wanted(self) -> tuple[set[int], set[int]]:
        """Returns the checkpoints that running sequences have hit or left, and those that several have.

        They only serve to choose a victim, so the search is spared while a slot is empty.
        """
        if self.pool.num_empty:
            return set(), set()
        users = Counter(slot for sequence in self._held for slot in set(self._checkpoints_of(sequence)))
        return set(users), {slot for slot, count in users.items() if count > 1}

    def _drop_latest(self, sequence: Sequence) -> None:
        """Gives up the sequence's latest checkpoint. One in the prompt stays until its slot is needed."""
        held = self._held[sequence]
        if (slot := self._find(sequence, held.latest)) is not None:
            (self.pool.discard if held.latest >= sequence.num_prompt_tokens else self.pool.demote)(slot)
        held.latest = 0

    def _publish(self, sequence: Sequence, checkpoint: _Checkpoint) -> None:
        if sequence.uses_prefix_cache:
            index = checkpoint.position // PAGE_TOKENS - 1
            self.pool.set_hash(checkpoint.slot, prefix_cache.page_hash(sequence, index))
            self._covered[checkpoint.slot] = checkpoint.covered

    def _checkpoints_of(self, sequence: Sequence) -> list[int]:
        held = self._held[sequence]
        return self._checkpoints_at(sequence, (held.latest, *held.lasting))

    def _checkpoints_at(self, sequence: Sequence, positions: Iterable[int]) -> list[int]:
        found = (self._find(sequence, position) for position in positions)
        return [slot for slot in found if slot is not None]

    def _find(self, sequence: Sequence, position: int) -> int | None:
        return prefix_cache.find_page(self.pool, sequence, position // PAGE_TOKENS - 1) if position else None
