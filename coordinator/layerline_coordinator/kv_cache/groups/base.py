"""Defines what the `KVCacheManager` asks of each cache group. A slot of recurrent state counts as a page."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar, NamedTuple

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.proto.layerline_pb2 import Decodes, SequenceChunk
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.sequence.sequence import Sequence


def packed(numbers: list[int]) -> bytes:
    """Returns a column of `Decodes`."""
    return array("I", numbers).tobytes()


class Demand(NamedTuple):
    """Says what admitting a sequence would take from a pool."""

    num_free_pages: int
    hits: Collection[int] = ()  # It would share these, so preempting their other users frees none of them.


class GroupManager(ABC):
    """Gives running sequences their pages in one cache group.

    Where a method takes a `hit`, that is the number of whole pages of tokens which the prefix cache spares.
    """

    group: ClassVar[CacheGroup]
    # Admission leaves so many pages for each running sequence, or it would soon force a preemption.
    spare_pages: ClassVar[int] = 1

    def __init__(self) -> None:
        self.pool = PagePool()

    @abstractmethod
    def pages_of(self, sequence: Sequence) -> list[int]:
        """Returns every page that a running sequence holds."""

    @abstractmethod
    def written_pages(self, sequence: Sequence) -> list[int]:
        """Returns those of `pages_of` that hold something once the steps in flight are complete."""

    @abstractmethod
    def pages_at(self, sequence: Sequence, positions: range) -> list[int]:
        """Returns the pages that hold those positions, or none if the sequence has let them go."""

    @abstractmethod
    def footprint(self, sequence: Sequence) -> int:
        """Returns how many pages a sequence needs at once to reach its next token."""

    def owed(self, sequence: Sequence) -> int:
        """Returns how many more pages a running sequence was admitted for, or minus those it will return."""
        return 0

    def room(self, running: Collection[Sequence]) -> int:
        """Returns how many free pages an admission may take."""
        return self.pool.num_free

    @abstractmethod
    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        """Returns the longest hit of at most `limit` pages for which this group has what is needed."""

    @abstractmethod
    def demand(self, sequence: Sequence, hit: int) -> Demand: ...

    @abstractmethod
    def start(self, sequence: Sequence, hit: int) -> None:
        """Gives a sequence that has been admitted its first pages."""

    @abstractmethod
    def adopt(self, sequence: Sequence, hit: int) -> None:
        """Gives a longer hit to a sequence that has had no chunk since `start`."""

    @abstractmethod
    def extend(self, sequence: Sequence, tokens: int, running: Collection[Sequence]) -> int:
        """Allocates for a chunk that ends after `tokens`, as far as pages are free.

        Returns where the chunk may end. It never preempts.
        """

    @abstractmethod
    def add_to_chunk(self, sequence: Sequence, chunk: SequenceChunk, num_kept: int) -> list[int]:
        """Names the sequence's pages in its next chunk, and returns those that the chunk writes.

        It leaves out those at an index below `num_kept`, which the sequence's slot has.
        """

    @abstractmethod
    def add_to_decodes(self, sequences: list[Sequence], positions: list[int], decodes: Decodes) -> list[int]:
        """Names the page that takes each sequence's token at its position, and returns those pages."""

    @abstractmethod
    def commit(self, sequence: Sequence) -> None:
        """Enters in the prefix cache what has been computed, and frees what no further chunk needs."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Takes a running sequence's pages away. Call it before the counts of its tokens are reset."""

    @abstractmethod
    def renumber(self, moves: Mapping[int, int], running: Iterable[Sequence]) -> None:
        """Follows the pool's `resize`, which has given the pages in `moves` new numbers."""
