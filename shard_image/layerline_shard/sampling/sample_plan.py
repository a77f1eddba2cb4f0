"""Says what a step wants of each row of its logits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.proto.layerline_pb2 import SequenceChunk
from layerline_shard.sampling.sequence_state import SequenceState


class ChunkPlan(NamedTuple):
    """One chunk's rows of the logits: first those that score its targets, and then those that it samples."""

    chunk: SequenceChunk
    state: SequenceState | None  # present if the chunk samples
    scored: range
    sampled: range  # one row, and one more for each draft token
    # These are read from the chunk once, since each read of a message's field takes a third of a microsecond.
    slot: int
    position: int  # where the token of the first sampled row will stand in its sequence
    draft_tokens: list[int]
    masks: list[bytes]
    targets: list[int] | None  # present if the chunk is scored
    has_history: bool  # whether it brings the draft model's history


class SamplePlan(NamedTuple):
    """A step's decodes, which have one row each and come first, and its chunks."""

    decode_slots: NDArray[np.intp]
    decode_positions: NDArray[np.int64]  # where each decode's new token will stand
    # If any decode is scored, this has how many tokens each wants scored: none, or its own and alternatives.
    decode_scored: NDArray[np.int64] | None
    chunks: list[ChunkPlan]
    tails: list[int]  # for each decode and each chunk, how many of its last rows need logits
    rows: int
    max_rows: int  # the most that any step may have under the present plan

    @property
    def wants_drafts(self) -> bool:
        return any(own.state and own.chunk.draft.count for own in self.chunks)
