"""Gives running sequences the slots in which the shards keep their page tables and what they sample with."""

import heapq
from collections.abc import Iterable

from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.sequence.slot import SequenceSlot


class SlotPool:
    """Hands out the lowest free slot. A sequence that finds none runs without, and sends whole chunks.

    Stages run steps in the order sent, so a slot may be given away while an earlier step still names it.
    """

    def __init__(self) -> None:
        self._free: list[int] = []

    def resize(self, size: int, running: Iterable[Sequence]) -> None:
        """Allows the numbers below `size`, and takes the others from the running sequences."""
        taken = set()
        for sequence in running:
            if sequence.slot and sequence.slot.number < size:
                taken.add(sequence.slot.number)
            else:
                sequence.slot = None
        self._free = [number for number in range(1, size) if number not in taken]

    def slot_for(self, sequence: Sequence) -> SequenceSlot | None:
        """Returns the sequence's slot, after giving it one if it has none and one is free."""
        if sequence.slot is None and self._free:
            sequence.slot = SequenceSlot(heapq.heappop(self._free))
        return sequence.slot

    def free(self, sequence: Sequence) -> None:
        if sequence.slot:
            heapq.heappush(self._free, sequence.slot.number)
            sequence.slot = None
