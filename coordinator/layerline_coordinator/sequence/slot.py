"""Describes what the shards keep of a running sequence, so that its chunks need to bring only changes."""

from dataclasses import dataclass


@dataclass(slots=True)
class SequenceSlot:
    """Says what a sequence slot holds once the steps in flight have run.

    It has the pages of all scheduled tokens, except from `outdated_from` on.
    """

    number: int
    stamp: int = 0  # It is that of the last step that named the slot, or 0 if the next chunk must fill it.
    outdated_from: int | None = 0  # It is an index into the sequence's pages, in any group.
    has_sampling: bool = False  # It has the sampling parameters and the penalty counts.
    has_history: bool = False  # It has the tokens, for the draft model.
    # A chunk may take the token that the slot sampled last, unseen by the host. Unless a page is outdated,
    # that token needs no more than an entry in a step's `decodes`.
    feeds_itself: bool = False
