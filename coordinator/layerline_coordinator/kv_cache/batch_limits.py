"""Holds the user's limits on how many sequences and tokens may run at once."""

from dataclasses import dataclass

from layerline.protocol.plan import pages_for
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.sequence.sequence import Sequence


@dataclass
class BatchLimits:
    """Bounds the running sequences beyond what the size of the KV pool does. None means no limit."""

    pool: PagePool
    max_sequences: int | None = None
    max_tokens: int | None = None  # It bounds the sum of the lengths that the running sequences may reach.

    def exceeded_by(self, sequences: int, tokens: int) -> bool:
        return sequences > (self.max_sequences or sequences) or tokens > (self.max_tokens or tokens)

    def weigh(self, sequence: Sequence) -> int:
        """Returns the sequence's part of the pool or of a limit, whichever is largest, counted in pages."""
        weight, size = pages_for(len(sequence.tokens)), self.pool.size
        if self.max_sequences:
            weight = max(weight, size // self.max_sequences)
        return max(weight, size * sequence.max_length // self.max_tokens) if self.max_tokens else weight
