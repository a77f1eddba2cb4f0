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

    @property
    def position(self) -> int:
        """Where the token of the first sampled row will stand in its sequence."""
        return self.chunk.position + self.chunk.length - len(self.sampled) + 1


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
