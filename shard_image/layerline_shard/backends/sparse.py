"""The arguments of the ops that compress rows, select among them and attend to the selection."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Pooling:
    """Says how each group of `ratio` tokens becomes one row.

    A token's recent row holds its values and then, if `gated`, a gate for each value. Each column of the
    result weighs the group's values by the softmax of their gates, or equally if there are none.
    """

    ratio: int
    gated: bool = False
    bias: Tensor | None = None  # [place in the group, gate], which is added to the gates
    # If this is set, values and gates are twice as wide as the result. A token's second half counts in its
    # own group, and its first half in the next.
    overlap: bool = False

    @property
    def window(self) -> int:
        """How many recent rows a group's last token reads, its own included."""
        return self.ratio * (1 + self.overlap)

    def pooled_size(self, row_size: int) -> int:
        """Returns the width of the result for recent rows of `row_size` columns."""
        return row_size // (1 + self.gated) // (1 + self.overlap)


@dataclass(frozen=True, eq=False)
class Selection:
    """The blocks of a cache's rows that each token may see. Block b has the rows from b * `block` on.

    A token never sees a row that is later than itself, even in a selected block.
    """

    # This is a [token, list, budget] view of float32, whose last axis is contiguous. A list has ascending
    # block numbers and then -1s. Heads are divided evenly among the lists, in order.
    blocks: Tensor
    block: int = 1
    tail: bool = False  # if set, the rows after the token's last whole block are seen too


@dataclass(frozen=True)
class Ranking:
    """Says how an indexer ranks a cache's rows.

    A row's score in a list is the sum, over the list's heads, of weight * relu(query @ row). Blocks are
    ranked by their best visible row, and ties go to the lower number. A score that is NaN ranks last.
    """

    rectified: bool = True  # if this is not set, there is no ReLU
    block: int = 1
    pinned: int = 0  # so many of the newest blocks with a visible row rank first


class IndexerShape(NamedTuple):
    """The sizes of one call of `select`, whose keys have the KV type."""

    heads: int
    size: int
    budget: int
    lists: int = 1
