"""Holds the user's limits on how many sequences and tokens may run at once."""

from dataclasses import dataclass

from layerline_coordinator.kv_cache.groups.base import GroupManager
from layerline_coordinator.sequence.sequence import Sequence


@dataclass
class BatchLimits:
    """Bounds the running sequences beyond what the sizes of the pools do. None means no limit."""

    groups: list[GroupManager]  # The full group comes first.
    max_sequences: int | None = None
    max_tokens: int | None = None  # It bounds the sum of the lengths that the running sequences may reach.

    def exceeded_by(self, sequences: int, tokens: int) -> bool:
        return sequences > (self.max_sequences or sequences) or tokens > (self.max_tokens or tokens)

    def weigh(self, sequence: Sequence) -> int:
        """Returns the sequence's part of a pool or of a limit, whichever is largest, in full pages."""
        weight, size = self.groups[0].footprint(sequence), self.groups[0].pool.size
        for group in self.groups[1:]:
            weight = max(weight, size * group.footprint(sequence) // group.pool.size)
        if self.max_sequences:
            weight = max(weight, size // self.max_sequences)
        return max(weight, size * sequence.max_length // self.max_tokens) if self.max_tokens else weight
